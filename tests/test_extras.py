"""Each extra works with nothing else installed. The other tests' venv has them all, which hides what one forgets."""

import json
import subprocess

import pytest

from benchmarks.processes import clean_environment
from tests.engines.cued_model import write_cued_model
from tests.support.alone import PROJECT, python_with
from tests.support.token_engine import TokenEngine

SMALL = "-n 1 --workers 1 --inference-url $URL --model base"
USES = {
    "": f"-m envserver eval alphabet-sort {SMALL}",
    "agents": "-m uv --version",
    "docker": "-m envserver.workers.runtimes.docker.runtime",
    "kubernetes": "-m envserver.workers.runtimes.kubernetes.runtime",
    "math": "-m envserver validate math --taskset.data halves.jsonl",
    "mcp": "-c 'import envserver.workers.tools.remote, envserver.workers.tools.mcp_route'",
    "modal": "-m envserver.workers.runtimes.remote.modal",
    "prime": "-m envserver.workers.runtimes.remote.prime",
    "reasoning-gym": f"-m envserver eval reasoning-gym {SMALL}",
    "renderers": f"-m envserver eval alphabet-sort {SMALL} --inference.client tokens --inference.renderer qwen3",
    "textarena": f"-m envserver eval textarena {SMALL} --limits.max-turns 1",
    "trl": "-c 'from envserver import TRLAdapter; from trl import GRPOConfig, GRPOTrainer'",
    "verl": "-c 'from envserver import VerlAgentLoop; import verl.experimental.agent_loop.agent_loop'",
}
"""Arguments for Python that fail unless the extra works. A remote service's extra is only imported."""
HEAVY = ("trl", "verl")


def run(python, arguments, folder, **variables):
    environment = clean_environment(folder) | variables
    del environment["PYTHONPATH"]
    command = ["sh", "-c", f'"$0" {arguments}', python]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    "extra",
    [pytest.param(extra, id=extra or "none", marks=[pytest.mark.trainers] * (extra in HEAVY)) for extra in USES],
)
def test_an_extra_works_alone(extra, tmp_path):
    if extra == "reasoning-gym":
        pytest.importorskip("reasoning_gym")
    (tmp_path / "halves.jsonl").write_text(json.dumps({"problem": "Halve 1.", "answer": r"\frac{1}{2}"}))
    with TokenEngine(write_cued_model(tmp_path / "model")) as engine:
        done = run(python_with(extra, tmp_path / "venv"), USES[extra], tmp_path, URL=engine.url)
    assert done.returncode == 0, done.stdout + done.stderr
    assert bool(engine.calls) == ("$URL" in USES[extra])


def test_without_its_extra_a_feature_says_what_to_install(tmp_path):
    done = run(python_with("", tmp_path / "venv"), USES["docker"], tmp_path)
    assert "(cannot import docker): pip install 'envserver[docker]'" in done.stderr


def test_every_extra_is_tested():
    """tests/envserver/bridge runs on a real installation of the verifiers extra alone."""
    assert PROJECT["optional-dependencies"].keys() - USES.keys() == {"dev", "verifiers"}
