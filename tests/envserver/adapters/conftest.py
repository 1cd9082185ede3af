from pathlib import Path

import pytest

from tests.support.engine import Say, StandIn
from tests.support.server import Serve

TALKS = Path(__file__).with_name("talks.py")


def _reply(body):
    """Example 2 forks: its first reply is sampled as ids that its text does not render to."""
    first = body["messages"][0]["content"]
    if len(body["messages"]) > 1:
        return "second"
    if first == "t5 t12":
        return Say("a long first reply", edit=lambda response: response["choices"][0]["message"].update(content="?"))
    return "first"


@pytest.fixture(scope="package")
def running():
    tasksets = ["--tasksets.talks", f"{TALKS}:Talks", "--tasksets.ranked", f"{TALKS}:Ranked"]
    tasksets += ["--tasksets.duel", Path(__file__).parents[3] / "examples/solver_verifier.py"]
    with StandIn(_reply) as engine, Serve(*tasksets, "--inference-url", engine.url) as server:
        yield engine, server


@pytest.fixture
def engine(running):
    running[0].calls.clear()
    return running[0]


@pytest.fixture
def address(running):
    return running[1].address


@pytest.fixture
def talks_file():
    return TALKS
