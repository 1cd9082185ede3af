"""What happens to a worker's processes never makes a right rollout score 0, and a policy cannot pretend that it did."""

import contextlib
import signal
import time

import psutil
import pytest

from envserver import Client
from tests.support import shell_task
from tests.support.engine import StandIn
from tests.support.server import Serve, wait_for
from tests.support.shell_engine import run_the_prompt


@pytest.fixture
def served():
    flags = ("--taskset", shell_task.__file__, "--timeout.rollout", "6", "--harness.command-timeout", "6")
    with (
        StandIn(run_the_prompt) as engine,
        Serve(*flags, "--inference-url", engine.url) as server,
        Client(server.address) as client,
    ):
        yield server, client


def start_commands(server, client, meanwhile, folder, first=":"):
    """Returns the outputs' future and the worker with its descendants, once four commands wait for the file `go`."""
    [worker] = server.workers()
    command = f"{first}; touch {folder}/$$; until test -e {folder}/go; do sleep 0.1; done; echo done"
    reader = meanwhile(client.rollouts([{"prompt": command}], n=4))
    wait_for(lambda: len(list(folder.iterdir())) == 4)
    return reader, [worker, *worker.children(recursive=True)]


def send(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@pytest.mark.parametrize(("order", "first"), [(1, "trap 'exit 0' TERM"), (-1, ":")], ids=["rising", "falling"])
def test_sigterm_to_every_process_makes_rollouts_run_again(served, meanwhile, tmp_path, order, first):
    reader, processes = start_commands(*served, meanwhile, tmp_path, first)
    send(processes[::order], signal.SIGTERM)
    (tmp_path / "go").touch()
    assert [(output.reward, output.attempt > 1) for output in reader.result()] == [(1.0, True)] * 4


def test_a_frozen_worker_uses_none_of_the_policys_time(served, meanwhile, tmp_path):
    reader, processes = start_commands(*served, meanwhile, tmp_path)
    send(processes, signal.SIGSTOP)
    time.sleep(7)
    (tmp_path / "go").touch()
    send(processes, signal.SIGCONT)
    assert [(output.reward, output.attempt) for output in reader.result()] == [(1.0, 1)] * 4


def test_a_policy_that_signals_itself_or_its_worker_is_scored(served):
    commands = ["exit 143", "kill -TERM $$", "kill -KILL $$", "kill -TERM $PPID; sleep 0.2; kill -TERM $$"]
    outputs = list(served[1].rollouts({"prompt": command} for command in commands))
    assert [(output.reward, output.attempt) for output in outputs] == [(0.0, 1)] * 4
