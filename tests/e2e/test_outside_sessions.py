"""Teardowns, judges and played users, through a real server."""

import asyncio
import time

import pytest

from envserver import Client
from tests.e2e import outside_sessions
from tests.support.engine import Fail, StandIn
from tests.support.server import Serve, wait_for


async def script(body):
    first = body["messages"][0]["content"]
    await asyncio.sleep(600 if first == "hang" else 0.02)
    return Fail(422) if first == "fail" else "Verdict: yes"


@pytest.fixture
def served(tmp_path):
    flags = ("--taskset", outside_sessions.__file__, "--taskset.folder", tmp_path)
    with StandIn(script) as engine, Serve(*flags, "--inference-url", engine.url) as server:
        yield engine, server


def test_teardowns_equal_setups_through_deadlines_faults_and_a_closed_client(served, tmp_path):
    def count(suffix):
        return len(list(tmp_path.glob(f"*.{suffix}")))

    with Client(served[1].address) as client:
        assert [out.reward for out in client.rollouts([0], n=4)] == [1.0] * 4
        assert {out.error.type for out in client.rollouts([2], n=4)} == {"InferenceError"}
        assert {out.error.type for out in client.rollouts([1], n=4, timeout=1)} == {"DeadlineExceeded"}
        opened, abandoned = count("opened"), client.rollouts([0, 1], n=4)
        next(abandoned)
        wait_for(lambda: count("opened") >= opened + 8)
    wait_for(lambda: count("closed") == count("opened") >= 16)


def test_no_call_of_any_kind_reaches_the_engine_in_a_pause(served, meanwhile):
    engine, server = served
    with Client(server.address) as client:
        reader = meanwhile(client.rollouts([0] * 48, max_in_flight=8))
        for seconds in (0.1, 0.1, 5.5, 0.1, 0.1):  # the long one outlasts the reward's own time-out
            before = len(engine.calls)
            wait_for(lambda before=before: len(engine.calls) > before + 20 or reader.done())
            client.pause()
            made = len(engine.calls)
            time.sleep(seconds)
            assert len(engine.calls) == made
            client.resume()
        assert [out.reward for out in reader.result()] == [1.0] * 48
    assert len(engine.calls) == 48 * 4  # two turns, the user between them, and the judge
    assert all("cache_salt" in call.body for call in engine.calls[-8:])
