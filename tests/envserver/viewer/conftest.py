import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.envserver.viewer import duel, errands
from tests.envserver.viewer.runs import training_lines, viewing, write_run
from tests.support.engine import StandIn
from tests.support.server import Command, Serve


@pytest.fixture(scope="session")
def evaluated(tmp_path_factory):
    """The folder of a real evaluation: 3 rollouts of each errand."""
    folder = tmp_path_factory.mktemp("errands")
    flags = "-r 3 --workers 1 --sampling.seed 0 --sampling.max-tokens 300 --harness compact --harness.after-tokens 300"
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3])}
    with (
        StandIn(errands.reply) as engine,
        Command("eval", errands.__file__, "--inference-url", engine.url, "-o", folder, *flags.split(), env=env) as run,
    ):
        assert run.wait() == 0, run.log
    return folder


@pytest.fixture(scope="session")
def viewer(evaluated):
    with viewing(evaluated) as running:
        yield running


@pytest.fixture(scope="session")
def duel_server():
    flags = ("--harness", f"{duel.__file__}:Table")
    with StandIn(duel.reply) as engine, Serve(duel.__file__, *flags, "--inference-url", engine.url) as server:
        yield server


@pytest.fixture(scope="session")
def duels(duel_server, tmp_path_factory):
    """The folder of an evaluation of two agents and a judge, and what it printed."""
    folder = tmp_path_factory.mktemp("duels")
    words = ("eval", "--server", duel_server.address, "-r", "4", "--sampling.seed", "0", "-o", folder)
    done = subprocess.run([sys.executable, "-m", "envserver", *words], capture_output=True, text=True, check=True)
    return folder, done.stdout


@pytest.fixture(scope="session")
def duel_viewer(duels):
    with viewing(duels[0]) as running:
        yield running


@pytest.fixture(scope="session")
def training(tmp_path_factory):
    """A viewer of `runs.training_lines`, against a run of the first version alone."""
    lines = training_lines()
    ours = write_run(tmp_path_factory.mktemp("ours"), lines, kind="recorded")
    first = [line for line in lines if b'"policy_version":0' in line and b'"task":"sums"' in line]
    with viewing(ours, "--against", write_run(tmp_path_factory.mktemp("theirs"), first)) as running:
        yield running
