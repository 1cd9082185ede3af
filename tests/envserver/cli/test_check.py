import json
import subprocess
import sys

import pytest

from tests.support.embedded import embedded_server, embedded_url, write_tiny_model  # noqa: F401
from tests.support.engine import StandIn
from tests.support.token_engine import CHATML, DROPS_THINKING, Sample, TokenEngine, write_tokenizer


def envserver(*words):
    return subprocess.run([sys.executable, "-m", "envserver", *map(str, words)], capture_output=True, text=True)


def check(url, *words):
    """The exit status, and each finding's verdict and detail by its subject."""
    done = envserver("check", "--inference-url", url, *words)
    rows = [[cell.strip() for cell in line.split("  ") if cell] for line in done.stdout.splitlines()[:-2]]
    assert rows, done.stderr
    return done.returncode, {subject: f"{verdict} {detail}" for verdict, subject, detail in rows}


def evaluate(url, folder, *words, max_tokens=6):
    flags = ["-n", 2, "--workers", 1, "--sampling.max-tokens", max_tokens, "--output", folder, *words]
    done = envserver("eval", "reverse-text", "--inference-url", url, *flags)
    assert done.returncode == 0, done.stderr


def test_the_embedded_model_is_fit_and_reproduces_its_run(embedded_url, tmp_path):  # noqa: F811
    evaluate(embedded_url, tmp_path, "--sampling.temperature", 0.7)
    status, found = check(embedded_url, tmp_path, "--tolerance", 1e-3)
    assert status == 0
    assert {subject for subject in found if found[subject].startswith("warn")} == {"client", "prompts", "training"}
    assert "drops tools" in found["prompts"]
    assert (found["context"], found["logprobs"][:6]) == ("ok 8,192 tokens", "ok raw")
    assert "in 2 branches" in found["saved run"]


def test_processed_logprobs_are_told_from_raw(tmp_path):
    with embedded_server("--model", write_tiny_model(tmp_path), "--logprobs-mode", "processed_logprobs") as url:
        assert check(url)[1]["logprobs"].startswith("ok processed")


def test_an_endpoint_without_ids_is_unfit():
    with StandIn(token_ids=False) as engine:
        status, found = check(engine.url)
    assert (status, found["token ids"][:4], found["context"][:4]) == (1, "FAIL", "warn")


def test_an_endpoint_that_loses_logprobs_is_unfit(tmp_path):
    sample = Sample("🦜", edit=lambda response: response["choices"][0]["logprobs"]["content"].pop())
    with TokenEngine(write_tokenizer(tmp_path), lambda prompt: sample) as engine:
        status, found = check(engine.url, "--model", "base", "--inference.client", "chat")
    assert status == 1
    assert "5 token ids and 4 logprobs" in found["model call"]


@pytest.mark.parametrize(("template", "verdict"), [(CHATML, "ok"), (DROPS_THINKING, "warn")], ids=["keeps", "drops"])
@pytest.mark.parametrize("client", ["chat", "tokens"])
def test_a_template_that_rewrites_history_is_warned_of(tmp_path, template, verdict, client):
    with TokenEngine(write_tokenizer(tmp_path, template), lambda prompt: "<think>hm</think>Paris") as engine:
        status, found = check(engine.url, "--model", "base", "--inference.client", client)
    assert (status, found["prefix"].split()[0]) == (0, verdict)


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_a_changed_token_in_a_saved_run_is_found(tmp_path, kind):
    run = tmp_path / "run"
    with TokenEngine(write_tokenizer(tmp_path), kind=kind) as engine:
        evaluate(engine.url, run, "--model", "adapter")
        assert "ok 12 tokens in 2 branches: mean gap 0.0e+00" in check(engine.url, run)[1]["saved run"]
        rows = [json.loads(line) for line in (run / "results.jsonl").read_text().splitlines()]
        rows[1]["branches"][0]["token_ids"][-8] += 1
        (run / "results.jsonl").write_text("\n".join(map(json.dumps, rows)) + '\n{"rollout_id": "cut sho')
        status, found = check(engine.url, run / "results.jsonl")
    assert status == 1
    assert found["saved run"].endswith(f"in rollout {rows[1]['rollout_id']}; damaged lines left out: 1")
    assert "--inference-url" in envserver("check", run).stderr


def test_tempered_logprobs_are_not_compared_with_a_prompt_s(tmp_path):
    with TokenEngine(write_tokenizer(tmp_path), kind="sglang", processed=True) as engine:
        evaluate(engine.url, tmp_path / "run", "--model", "base", "--sampling.temperature", 0.5)
        status, found = check(engine.url, tmp_path / "run")
    assert (status, found["logprobs"][:12]) == (0, "ok processed")
    assert found["saved run"].startswith("warn not compared: its logprobs are from after temperature")


def test_a_branch_that_filled_the_context_is_scored(tmp_path):
    with TokenEngine(write_tokenizer(tmp_path), lambda prompt: "x" * 500, "sglang", max_model_len=400) as engine:
        evaluate(engine.url, tmp_path / "run", "--model", "base", max_tokens=400)
        assert {len(call.prompt_ids + call.token_ids) for call in engine.calls} == {398}  # SGLang stops short
        engine.script = lambda prompt: "Paris"
        assert check(engine.url, tmp_path / "run")[1]["saved run"].startswith("ok ")


def test_a_folder_without_a_run_is_refused(tmp_path):
    done = envserver("check", tmp_path)
    assert (done.returncode, "holds no run" in done.stderr) == (1, True)
