"""The training scripts, as their docstrings run them, for two steps. docs/benchmarks.md has a whole run."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.embedded import embedded_server
from tests.support.server import Serve

ROOT = Path(__file__).parents[2]

pytestmark = [pytest.mark.trainers, pytest.mark.timeout(900)]


def run(script):
    with (
        embedded_server() as url,
        Serve("--config", "examples/animals.toml", "--inference-url", url, cwd=ROOT) as server,
    ):
        command = [sys.executable, script, "--steps", "2", "--server", server.address, "--model-url", url]
        return subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_the_plain_loops_logprobs_match_before_and_after_an_update():
    printed = run("examples/grpo.py")
    assert [float(gap) < 1e-3 for gap in re.findall(r"logprob gap (\S+)", printed)] == [True, True]
    assert "step   2  held-out reward" in printed


def test_trl_takes_steps():
    printed = run("examples/trl_grpo.py")
    assert [float(norm) > 0 for norm in re.findall(r"'grad_norm': '?([\d.e+-]+)", printed)] == [True, True]
    assert "step   2  held-out reward" in printed
