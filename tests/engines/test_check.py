"""Start-up learns the truth about an engine, and `envserver check` reports it."""

import subprocess
import sys

import pytest

from tests.engines.talking import largest_gap, talk


def check(*words):
    """Return the exit status, and each line's detail by its verdict and subject."""
    done = subprocess.run([sys.executable, "-m", "envserver", "check", *words], capture_output=True, text=True)
    print(done.stdout, done.stderr)
    rows = [[cell.strip() for cell in line.split("  ") if cell] for line in done.stdout.splitlines()[:-2]]
    return done.returncode, {f"{verdict} {subject}": detail for verdict, subject, detail in rows}


@pytest.mark.needs("weights")
def test_a_healthy_engine_is_fit(engine):
    status, found = check("--inference-url", engine.url)
    assert (status, "ok prefix" in found, "ok client" in found) == (0, True, True)
    has_versions = engine.has("versions") and engine.name != "vllm-scale-out"  # its chat route has none
    assert ["ok seeds" in found, "ok versions" in found] == [engine.has("seeds"), has_versions]
    assert "warn prompts" not in found


@pytest.mark.needs("no-ids")
def test_an_engine_without_ids_is_unfit(engine):
    status, found = check("--inference-url", engine.url)
    assert (status, "FAIL token ids" in found) == (1, True)


@pytest.mark.needs("weights")
async def test_a_result_says_what_its_logprobs_mean(engine, client):
    output = await talk(engine, client, "Count.", temperature=0.5, max_tokens=20)
    temperature = {"raw": 1, "processed": 0.5}[output.logprobs_mode]
    assert largest_gap(engine.folder, output.branches[0], temperature=temperature) < 1e-3
