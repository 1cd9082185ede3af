"""Whatever `setup` opened, `teardown` gets to close."""

import asyncio

import pytest

from envserver import ConfigError, Task, Taskset, TasksetConfig, Toolset, User, reward
from tests.support.engine import Fail, Say, StandIn
from tests.support.rollouts import rollout, worker


def opening(events, **attributes):
    class Tools(Toolset):
        def setup_task(self, task, rollout):
            events.append("open tools")

        async def teardown(self, task, rollout):
            """Hang up."""
            events.append("close tools")

        def look(self) -> str:
            """Look."""

    class Person(User):
        def respond(self, rollout):
            return None

        def teardown(self, task, rollout):
            events.append("close user")

    class Opens(Taskset[Task, TasksetConfig]):
        toolsets, user = (Tools,), Person

        def load_tasks(self):
            return [Task(prompt="Hi")]

        async def setup(self, task, rollout):
            events.append("open")

        async def teardown(self, task, rollout):
            await asyncio.sleep(0.01)
            events.append("close")

        @reward
        async def one(self, task, rollout):
            events.append("score")
            return 1.0

    return type("Opens", (Opens,), attributes)


OPENED, CLOSED = ["open", "open tools"], ["close user", "close tools", "close"]


@pytest.mark.parametrize(("answer", "between"), [("Hello.", ["score"]), (Fail(403), [])])
async def test_teardowns_run_last_and_in_reverse(answer, between):
    events = []
    with StandIn(lambda body: answer) as engine:
        output = await rollout(opening(events), engine.url)
    assert events == [*OPENED, *between, *CLOSED]
    assert [tool["function"]["name"] for tool in output.oai_tools] == ["look"]


async def test_a_setup_that_fails_half_way_is_torn_down():
    events = []
    with StandIn() as engine:
        output = await rollout(opening(events, setup=lambda self, task, rollout: 1 / 0), engine.url)
    assert (output.error.stage, events) == ("setup", ["close"])


async def test_cancelling_again_and_again_does_not_cut_a_teardown_short():
    events = []
    with StandIn(lambda body: asyncio.sleep(60)) as engine:
        async with worker(opening(events), engine.url) as run:
            running = asyncio.create_task(run())
            while not engine.calls:
                await asyncio.sleep(0.01)
            while running.cancel():
                await asyncio.sleep(0)
    assert events == [*OPENED, *CLOSED]


async def hang(self, task, rollout):
    await asyncio.sleep(60)


@pytest.mark.parametrize("teardown", [hang, lambda self, task, rollout: 1 / 0])
async def test_a_teardown_that_hangs_or_raises_leaves_the_reward(teardown):
    with StandIn() as engine:
        output = await rollout(opening([], teardown=teardown), engine.url, timeout={"teardown": 0.2})
    assert (output.reward, output.error) == (1.0, None)


async def test_teardown_still_has_the_sandbox():
    async def setup(self, task, rollout):
        await (await rollout.runtime()).write("session", "7")

    async def teardown(self, task, rollout):
        rollout.info["closed"] = (await (await rollout.runtime()).read("session")).decode()

    with StandIn() as engine:
        assert (await rollout(opening([], setup=setup, teardown=teardown), engine.url)).info == {"closed": "7"}


async def test_a_tool_or_a_helper_that_is_only_named_teardown_keeps_working():
    class Builder(Toolset):
        def teardown(self, house: str, rollout_plan: str = "") -> str:
            """Tear a house down."""
            return f"{house} is gone"

    def helper(self):
        raise AssertionError

    def script(body):
        return Say(tool_calls=[("teardown", {"house": "hut"})]) if len(body["messages"]) == 1 else "Done."

    with StandIn(script) as engine:
        output = await rollout(opening([], toolsets=(Builder,), teardown=helper), engine.url)
    assert output.completion[1]["content"] == "hut is gone"


async def test_a_shared_toolset_cannot_have_one():
    class Shared(Toolset):
        placement = "shared"

        def teardown(self, task, rollout): ...

    with pytest.raises(ConfigError, match="Shared has a teardown"):
        await rollout(opening([], toolsets=(Shared,)), "http://127.0.0.1:1")
