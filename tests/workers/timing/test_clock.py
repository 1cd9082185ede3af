"""The policy is charged its own time and no more, however calls, pauses, outages and retries overlap."""

import asyncio
import json
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envserver import Rollout
from envserver.protocol.catalog import Endpoint
from envserver.protocol.policy import PolicyState
from envserver.protocol.request import Sampling
from envserver.workers.config import RolloutConfig
from envserver.workers.inference.client import Inference
from envserver.workers.inference.http import HttpFailure
from envserver.workers.session.outcome import Outcome
from envserver.workers.session.session import CallSettings, Session
from envserver.workers.session.trace import Trace
from envserver.workers.timing.clock import Clock
from tests.support.virtual_time import run_in_virtual_time

TICK = 1 / 16
spans = st.tuples(st.integers(0, 40), st.integers(0, 40)).map(sorted)


@given(st.integers(0, 10), st.lists(spans, max_size=12), st.lists(st.integers(0, 40), max_size=3).map(sorted))
def test_the_count_is_the_settled_time_that_no_excuse_covers(start, excuses, holds):
    clock = Clock()
    clock.start(start)
    for held_at in holds:
        clock.hold(held_at)
    for since, until in excuses:
        clock.excuse(since, until)
    while True:
        ticks = range(start, holds[0] if holds else 40)
        assert clock.charged(40) == sum(not any(since <= tick < until for since, until in excuses) for tick in ticks)
        if not holds:
            break
        clock.release(holds.pop(len(holds) // 2))


class World:
    """An engine that fails and freezes as told, in place of the connection pool, and a trainer that pauses it."""

    def __init__(self, outages):
        self.began = time.monotonic()
        self.outages = [(self.began + since * TICK, self.began + until * TICK) for since, until in outages]
        self.failures = {}
        self.gate = None

    async def send(self, url, body, headers, timeout):
        now = time.monotonic()
        if any(since <= now < until for since, until in self.outages):
            raise HttpFailure("connection refused")
        if "X-Envserver-Probe" not in headers:
            assert not self.gate.policy.paused, "a call reached the engine in a pause"
            await self.generate(*json.loads(body["messages"][0]["content"]))
        return json.dumps({"choices": [{"message": {"content": "ok"}, "finish_reason": "stop"}]}).encode()

    async def generate(self, name, ticks):
        if self.failures[name]:
            await asyncio.sleep(self.failures[name].pop() * TICK)
            raise HttpFailure("try again", 503)
        for _ in range(ticks):
            await asyncio.sleep(TICK)
            await self.gate.resumed()

    async def pause(self, pauses):
        for revision, (after, ticks) in enumerate(pauses):
            await asyncio.sleep(after * TICK)
            self.gate.obey(PolicyState(2 * revision + 1, paused=True))
            await asyncio.sleep(ticks * TICK)
            self.gate.obey(PolicyState(2 * revision + 2))


class Owner:
    stop_reason = prompt = replay = None
    turns = 0

    def __init__(self, seconds):
        self.rollout = Rollout()
        self.outcome = Outcome(self.rollout, seconds)

    def show_messages(self, trace):
        pass

    def show_turn(self, *turn, is_main):
        self.rollout.turns += 1


async def play(threads, pauses, outages, seconds):
    """Each thread thinks and then calls the model, step by step. Returns how the rollout ended."""
    config = RolloutConfig.parse({"inference_url": "http://127.0.0.1:1", "retries": {"model": {"max_retries": 50}}})
    world, owner = World(outages), Owner(seconds)
    inference = Inference(config, world)
    world.gate = inference.gates.of("model")
    await inference.connect(Endpoint("model", token_ids=False))
    session = Session(inference, CallSettings("model", Sampling(), "0", config.limits), owner, Trace())

    async def thread(number, steps):
        for step, (thinks, generates, failures) in enumerate(steps):
            await asyncio.sleep(thinks * TICK)
            name = f"{number}.{step}"
            world.failures[name] = list(failures)
            await session.complete([{"role": "user", "content": json.dumps([name, generates])}])

    async def harness():
        await asyncio.gather(*map(thread, range(len(threads)), threads))
        await session.complete([{"role": "user", "content": json.dumps(["last", 0])}])

    world.failures["last"] = []
    trainer = asyncio.create_task(world.pause(pauses))
    await owner.outcome.run(harness())
    trainer.cancel()
    inference.replicas.close()
    owner.rollout.turns += 1  # a rollout that is stopped before its first turn is another test's matter
    owner.outcome.conclude()
    return owner.rollout.stop_condition


def own_ticks(steps):
    return sum(thinks + generates for thinks, generates, _ in steps)


step = st.tuples(st.integers(0, 30), st.integers(0, 8), st.lists(st.integers(0, 60), max_size=2))
thread = st.lists(step, min_size=1, max_size=3)
pauses = st.lists(st.tuples(st.integers(0, 30), st.integers(1, 200)), max_size=3)
outages = st.lists(st.tuples(st.integers(1, 100), st.integers(1, 300)).map(sorted), max_size=2)


@settings(max_examples=150)
@given(st.lists(thread, min_size=1, max_size=4), pauses, outages)
def test_a_rollout_that_fits_its_limit_on_a_sound_engine_fits_it_through_any_trouble(threads, pauses, outages):
    seconds = (max(map(own_ticks, threads)) + 0.5) * TICK
    assert run_in_virtual_time(lambda: play(threads, pauses, outages, seconds)) == "completed"


@settings(max_examples=100)
@given(thread, st.lists(st.tuples(st.integers(0, 30), st.integers(1, 200)), max_size=1), outages)
def test_a_rollout_that_is_too_slow_is_stopped_through_any_trouble(steps, pauses, outages):
    steps = [*steps, (2, 0, [])]
    seconds = (own_ticks(steps) - 1.5) * TICK  # this engine sees a pause up to a tick late
    assert run_in_virtual_time(lambda: play([steps], pauses, outages, seconds)) == "timeout"


@pytest.mark.parametrize(("limit", "pause", "after", "first_call"), [(32, 80, 56, 0), (80, 64, 69, 8)])
def test_a_pause_with_two_calls_open_is_not_the_policys_time(limit, pause, after, first_call):
    threads = [[(1, first_call, [])], [(after, 0, [])]]
    assert run_in_virtual_time(lambda: play(threads, [(0, pause)], [], limit * TICK)) == "completed"
