import asyncio
import time

import pytest
from pydantic import BaseModel, Field, computed_field, model_validator

from envserver import ConfigError, Rollout, State, Toolset, User, reward, stop
from envserver.workers.authoring.state import InvalidState, StateGuard
from tests.support.engine import StandIn
from tests.support.rollouts import worker
from tests.support.tools import play, results, taskset


class Item(BaseModel):
    price: int = Field(ge=0)


class Shop(State):
    count: int = 0
    low: int = 0
    high: int = 0
    items: list[Item] = Field(default_factory=lambda: [Item(price=1)])
    log: list[str] = Field(default_factory=list)

    @model_validator(mode="after")
    def _ordered(self):
        assert self.low <= self.high
        return self

    @computed_field
    def total(self) -> int:
        return sum(item.price for item in self.items)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda rollout: setattr(rollout.state, "count", "many"),
        lambda rollout: rollout.state.log.append(3),
        lambda rollout: rollout.state.items.append("a pear"),
        lambda rollout: setattr(rollout.state.items[0], "price", -1),
        lambda rollout: setattr(rollout.state, "low", 5),
        lambda rollout: setattr(rollout, "state", None),
    ],
)
async def test_an_invalid_update_is_refused_whole(spoil):
    rollout = Rollout(state=(state := Shop(count=7)))
    with pytest.raises(InvalidState):
        async with StateGuard(rollout).update():
            state.log.append("valid by itself")
            spoil(rollout)
    assert rollout.state is state
    assert state.model_dump() == Shop(count=7).model_dump()


async def test_an_update_may_pass_through_an_invalid_state():
    rollout = Rollout(state=Shop())
    async with StateGuard(rollout).update():
        rollout.state.low = 5
        rollout.state.high = 6
    assert (rollout.state.low, rollout.state.high) == (5, 6)


async def test_an_update_keeps_the_objects_that_the_state_holds():
    class Gift(Item):
        wrapped: bool = True

    rollout = Rollout(state=Shop())
    guard, log, gift = StateGuard(rollout), rollout.state.log, Gift(price=2)
    async with guard.update():
        rollout.state.items.append(gift)
    with pytest.raises(InvalidState):
        async with guard.update():
            rollout.state.count = "many"
    async with guard.update():
        log.append("through a name that setup_task kept")
    assert rollout.state.log == ["through a name that setup_task kept"]
    assert rollout.state.items[-1] is gift


@pytest.mark.parametrize(
    "change", [lambda items: items.append({"price": 1}), lambda items: items.append(Item.model_construct(price="1"))]
)
async def test_a_value_is_brought_to_its_field_s_type(change):
    rollout = Rollout(state=Shop())
    async with StateGuard(rollout).update():
        change(rollout.state.items)
    assert rollout.state.items == [Item(price=1)] * 2


class Till(Toolset):
    timeout = 60

    async def slow_async(self, rollout):
        """Reads, waits and writes."""
        count = rollout.state.count
        await asyncio.sleep(0.002)
        rollout.state.count = count + 1
        return count

    def slow_plain(self, rollout):
        """Reads, waits and writes, in a thread."""
        count = rollout.state.count
        time.sleep(0.002)
        rollout.state.count = count + 1
        return count

    def spoil(self, rollout):
        """Leaves the state invalid."""
        rollout.state.count += 100
        rollout.state.log.append(None)

    def fail(self, rollout):
        """Counts the attempt, then raises."""
        rollout.state.count += 1
        raise KeyError("no such thing")

    def hang(self, rollout):
        """Changes the state for ever."""
        while True:
            rollout.state.count += 1


async def test_parallel_calls_and_threads_lose_no_update():
    calls = [("slow_async", {}), ("slow_plain", {})] * 20
    output = await play(taskset(state=Shop, toolsets=(Till,)), calls, columns=["count"])
    assert output.state == {"count": 40}
    assert results(output) == [str(number) for number in range(40)]


async def test_a_tools_invalid_update_is_told_to_the_model_and_scored():
    output = await play(taskset(state=Shop, toolsets=(Till,)), [("spoil", {}), ("fail", {})], columns=["count", "log"])
    assert "the state refused this update (log.0: Input should be a valid string)" in results(output)[0]
    assert output.state == {"count": 1, "log": []}  # raising does not let a policy dodge a counter
    assert output.reward == 1


async def test_a_call_that_times_out_changes_nothing():
    options = {"tools": {"till": {"timeout": 0.1}}}
    output = await play(
        taskset(state=Shop, toolsets=(Till,)), [("hang", {})], columns=["count"], taskset_options=options
    )
    assert results(output) == ["Error: hang did not finish in 0.1 s"]
    assert output.state == {"count": 0}


async def test_every_part_shares_one_state_and_no_two_rollouts_do():
    class Noter(Toolset):
        def note(self, rollout):
            """Notes."""
            rollout.state.log.append("tool")

    class Talker(User):
        def respond(self, rollout):
            rollout.state.log.append("user")

    @reward
    def score(self, task, rollout):
        return len(rollout.state.log)

    @stop
    def never(self, task, rollout):
        rollout.state.log.append("stop")

    def step(name):
        return lambda self, task, rollout: rollout.state.log.append(name)

    parts = {"setup": step("setup"), "finalize": step("finalize"), "score": score, "never": never}
    cls = taskset(state=Shop, toolsets=(Noter,), user=Talker, **parts)
    for _ in range(2):
        output = await play(cls, [("note", {})], columns=["log", "total"])
        assert output.state == {"log": ["setup", "tool", "stop", "user", "finalize"], "total": 1}
        assert output.reward == 5


async def test_an_invalid_update_by_setup_is_a_fault():
    cls = taskset(state=Shop, setup=lambda self, task, rollout: rollout.state.log.append(1))
    output = await play(cls, columns=["log"])
    assert (output.reward, output.error.type, output.error.stage) == (None, "TasksetError", "setup")
    assert "log.0" in output.error.message
    assert output.state == {"log": []}


async def test_a_column_that_the_state_lacks_is_refused_before_any_sampling():
    with StandIn() as engine:
        async with worker(taskset(state=Shop), engine.url) as run:
            [output] = await run(state_columns=["cuont"])
    assert (output.error.stage, output.error.message) == (
        "request",
        "Shop has no column 'cuont'; did you mean 'count'?",
    )
    assert not engine.calls


async def test_a_state_needs_defaults():
    class Needy(State):
        goal: str

    with pytest.raises(ConfigError, match=r"Needy needs a valid default \(goal"):
        await play(taskset(state=Needy))
    with pytest.raises(ConfigError, match="must be a State class"):
        await play(taskset(state=Shop()))
