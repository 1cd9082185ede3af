"""Rollouts that hang can be told apart while they run, and come back with their turns at a deadline."""

import asyncio
import json
import signal
import subprocess
import sys

import pytest

from envserver import Client
from tests.e2e import hanging
from tests.support.engine import Say, StandIn
from tests.support.server import Serve, wait_for

WHERE = {
    0: ("setup", 0, "the method setup"),
    1: ("run", 1, "the model"),
    2: ("run", 1, "tool look"),
    3: ("score", 2, "reward slow"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("hanging")


@pytest.fixture(scope="module")
def server(folder):
    async def script(body):
        place = body["messages"][0]["content"]
        if len(body["messages"]) == 1:
            return Say(tool_calls=[("look", {"place": place})])
        while place == "model" and (folder / "hold").exists():
            await asyncio.sleep(0.05)
        return Say("done", reasoning="I have looked.")

    flags = ("--taskset", hanging.__file__, "--worker.concurrency", 4)
    with StandIn(script) as engine, Serve(*flags, "--inference-url", engine.url, cwd=folder) as server:
        yield server


@pytest.fixture
def client(server, folder):
    (folder / "hold").touch()
    with Client(server.address) as client:
        yield client


def ps(server, *words):
    argv = [sys.executable, "-m", "envserver", "ps", "--server", server.address, *words]
    return subprocess.Popen(argv, stdout=subprocess.PIPE, text=True)


def test_ps_tells_four_hung_rollouts_apart_and_follows_one(server, client, folder, meanwhile):
    outputs = meanwhile(client.rollouts(range(4)))
    wait_for(lambda: client.status().diagnosis.endswith("1 in setup, 1 in model, 1 in harness, 1 in score"))
    assert client.status().bottleneck == "environment"
    rows = [json.loads(line) for line in ps(server, "--json").communicate()[0].splitlines()]
    assert {row["example_id"]: (row["stage"], row["turns"], row["waits_for"]) for row in rows} == WHERE
    assert [row["age"] for row in rows] == sorted((row["age"] for row in rows), reverse=True)

    with ps(server, next(row["id"] for row in rows if row["example_id"] == 3), "--follow") as following:
        said = "".join(iter(following.stdout.readline, "-- in score, with 2 turns, waiting for reward slow\n"))
        assert said.endswith("tool:\n  saw \\x1b[2Jreward\nassistant:\n  I have looked.\n  done\n")
        (folder / "hold").unlink()
        assert following.stdout.read().endswith("-- it is no longer running\n")
    assert [output.reward for output in outputs.result()] == [2.0] * 4


def test_a_deadline_says_where_each_was_and_its_turns_can_be_finished(client, folder):
    late = {output.example_id: output for output in client.rollouts(range(4), timeout=4)}
    for example, (stage, turns, waits_for) in WHERE.items():
        output = late[example]
        assert (output.error.type, output.error.stage, output.reward) == ("DeadlineExceeded", stage, None)
        assert output.error.message.endswith(f"in {stage}, with {turns} turns, waiting for {waits_for}")
        assert len(output.trajectory) == turns
        wait_for((folder / f"torn-down-{output.rollout_id}").exists)

    (folder / "hold").unlink()
    finished = {output.example_id: output for output in client.rollouts([each.prefix() for each in late.values()])}
    assert [output.reward for output in finished.values()] == [2.0] * 4
    for example in (1, 2):
        [before], [after] = late[example].branches, finished[example].branches
        assert after.token_ids[: len(before)] == before.token_ids
        assert any(before.loss_mask) and not any(after.loss_mask[: len(before)]) and any(after.loss_mask)


def test_a_deadline_holds_in_the_queue_and_on_a_worker_that_does_not_answer(server, client):
    [worker] = server.workers()
    worker.send_signal(signal.SIGSTOP)
    try:
        messages = [output.error.message for output in client.rollouts([0] * 5, timeout=0.5)]
    finally:
        worker.send_signal(signal.SIGCONT)
    assert messages[0] == "no result within 0.5 s; it was queued, waiting for a worker"
    assert messages[1:] == ["no result within 0.5 s; its worker did not answer"] * 4
