"""Small environments of our own, served by the real OpenEnv."""

import asyncio
import contextlib
import json
import socket
import subprocess
import time

import pytest

from envserver import ConfigError
from tests.envserver.published.scripts import SAMPLES, call, heard, player
from tests.support import peers
from tests.support.engine import Fail, Say
from tests.support.network import Relay
from tests.support.rollouts import worker

SERVER = SAMPLES / "counter_server.py"


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    env = peers.environment(tmp_path_factory.mktemp("openenv")) | {"PORT": str(port)}
    with subprocess.Popen([peers.games_python(), SERVER], env=env) as server:
        try:
            while True:
                assert server.poll() is None
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


@contextlib.asynccontextmanager
async def openenv(engine, **options):
    async with worker("openenv", engine.url, options) as run:
        yield player(engine, run)


def add(amount):
    return call("act", amount=amount)


async def test_the_action_is_a_tool_and_step_rewards_are_credit(engine, url):
    async with openenv(engine, url=url, hidden=["secret"]) as play:
        output = await play(add(1), Say(tool_calls=[("act", {"amount": 2})] * 3), example_id=2)
    [tool] = output.oai_tools
    assert tool["function"]["description"] == "Add to the total."
    assert list(tool["function"]["parameters"]["properties"]) == ["amount"]
    assert [json.loads(text) for text in heard(output, "user") + heard(output, "tool")] == [
        {"total": 0, "target": 5},
        {"total": 1, "target": 5},
    ]
    assert [turn.credit for turn in output.trajectory] == [-0.25, 0.75]
    assert (output.reward, len(output.branches)) == (0.5, 1)


async def test_bad_actions_are_answered_and_scored(engine, url):
    bad = [add("many"), add(0), call("act", "{broken"), call("act", '{"amount": NaN}'), call("reset")]
    async with openenv(engine, url=url, unfinished_reward=-1) as play:
        output, quitter, unlucky = await play(*bad, add(3)), await play(add(1), "I stop."), await play(add(1), add(13))
    expected = ["amount: Input should be a valid integer", "by zero", "not JSON", "not JSON", "unknown tool"]
    assert all(words in text for words, text in zip(expected, heard(output, "tool"), strict=True))
    assert (output.reward, quitter.reward, unlucky.reward) == (1, -1.25, -1.25)


async def test_an_mcp_environments_tools_are_offered_as_they_are(engine, url):
    async with openenv(engine, url=f"{url}/tools/") as play:
        output = await play(call("shout", text="hey"), call("shout", loud=1), "Done.")
    assert [tool["function"]["name"] for tool in output.oai_tools] == ["shout"]
    assert heard(output, "tool")[0] == "HEY"
    assert heard(output, "tool")[1].startswith("Error: ")
    assert output.reward == 0


async def test_rollouts_wait_for_the_one_session_however_others_end(engine, url):
    started = asyncio.Event()
    loop = asyncio.get_running_loop()

    async def hang(body):
        loop.call_soon_threadsafe(started.set)
        await asyncio.Event().wait()

    async with openenv(engine, url=url) as play, openenv(engine, url=url, session_wait=0.05) as impatient:
        hung = asyncio.create_task(play(hang))
        await started.wait()
        assert "no free session" in (await impatient(add(3))).error.message
        waiting = [asyncio.create_task(play(*replies)) for replies in ([add(3)], [add(1), Fail(403)]) * 4]
        broken = asyncio.create_task(play(add(3), task={"reset": {"fail": True}}))
        await asyncio.sleep(0.05)
        waiting.pop().cancel()
        await asyncio.sleep(3)  # longer than the server waits for an answer to its ping
        assert not any(rollout.done() for rollout in waiting)
        hung.cancel()
        assert [output.reward for output in await asyncio.gather(*waiting)] == [1, None] * 3 + [1]
        assert (await broken).error.message == "the environment's reset failed: asked to"


async def test_a_lost_connection_is_a_fault(engine, url):
    with Relay(url) as relay:
        async with openenv(engine, url=relay.url) as play:
            output = await play(add(1), lambda body: relay.cut() or add(2))
    assert (output.reward, output.error.type) == (None, "ToolServerError")


async def test_a_rollout_can_have_its_own_server_and_is_scored_if_it_kills_it(engine):
    async with openenv(engine, command=f"{peers.games_python()} {SERVER}") as play:
        output = await play(add(1), add(99))
    assert (output.reward, output.stop_condition) == (-0.25, "environment_crash")
    async with openenv(engine, command="echo no such app; exit 3") as play:
        output = await play(add(1))
    assert (output.error.type, output.error.message) == ("ToolServerError", "the server ended with code 3: no such app")


async def test_what_cannot_work_is_refused_at_start_up(engine):
    for options, words in [
        ({}, "either a url"),
        ({"url": "localhost:8000"}, "not an http"),
        ({"url": engine.url}, "cannot read .*/schema: HTTP Error 404"),
        ({"url": engine.url, "token_var": "NOT_SET_ANYWHERE"}, "is not set"),
    ]:
        with pytest.raises(ConfigError, match=words):
            async with openenv(engine, **options):
                pass
