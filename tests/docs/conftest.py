import json
import os
import sysconfig

import pytest

from tests.docs.manual import example
from tests.docs.reader import add_up, save
from tests.support.engine import StandIn


@pytest.fixture(autouse=True)
def _a_readers_terminal(tmp_path, monkeypatch):
    """An empty folder, with the virtual environment active and no hub."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture
def engine(monkeypatch):
    """It adds up the numbers in the prompt, and takes the embedded model's place in a command that names no engine."""
    with StandIn(add_up) as engine:
        monkeypatch.setenv("ENVSERVER_INFERENCE_URL", engine.url)
        monkeypatch.setenv("ENVSERVER_WORKERS", "1")
        yield engine


@pytest.fixture(scope="package")
def gsm8k_file(tmp_path_factory):
    """Sums, in the format and the number of GSM8K's test split."""
    rows = [{"question": f"What is {number} plus 1?", "answer": f"#### {number + 1}"} for number in range(1319)]
    path = tmp_path_factory.mktemp("gsm8k") / "test.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.fixture
def sums_file():
    return save("sums.py", example("writing-a-taskset.md", "class Sums("))
