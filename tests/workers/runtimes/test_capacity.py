"""A provider with no room makes starts wait, and never deadlocks rollouts that want two sandboxes."""

import asyncio

import pytest

from envserver.workers.errors import SandboxError
from envserver.workers.retries import RetryPolicy
from envserver.workers.runtimes import capacity
from envserver.workers.runtimes.base import NoCapacity, Sandbox
from envserver.workers.runtimes.pool import RuntimePool
from tests.support.recorded_runtime import Provider, RecordedRuntime
from tests.support.rollouts import name_of

QUOTA = 4


@pytest.fixture
async def make_pool(monkeypatch):
    for name, seconds in (("_TURN", 0.001), ("_PAUSE", 0.005), ("_DEADLOCK", 0.3)):
        monkeypatch.setattr(capacity, name, seconds)

    class Rationed(RecordedRuntime):
        provider = Provider()

        async def start(self):
            if len(self.provider.live) >= QUOTA:
                raise NoCapacity("exceeded quota")
            await super().start()

    pools = []

    def make(**options):
        pools.append(RuntimePool(name_of(Rationed), options, RetryPolicy(max_retries=0)))
        return pools[-1]

    yield make
    for pool in pools:
        await pool.close()


async def test_every_start_gets_its_turn_and_uses_no_retry(make_pool):
    pool = make_pool()

    async def rollout():
        runtime = await pool.acquire(Sandbox())
        await asyncio.sleep(0.01)
        await pool.release(runtime)
        return runtime

    assert len(set(await asyncio.gather(*(rollout() for _ in range(30))))) == 30


async def test_the_wait_has_an_end(make_pool):
    pool = make_pool(capacity_wait=0.05)
    for _ in range(QUOTA):
        await pool.acquire(Sandbox())
    with pytest.raises(SandboxError, match=r"no room for a sandbox in 0.05 s: exceeded quota"):
        await pool.acquire(Sandbox())


async def test_graders_that_hold_all_the_room_cost_one_rollout_once(make_pool):
    pool = make_pool()

    async def rollout():
        first = await pool.acquire(Sandbox())
        try:
            await asyncio.sleep(0.01)
            await pool.release(await pool.acquire(Sandbox(), is_second=True))
        finally:
            await pool.release(first)

    outcomes = await asyncio.gather(*(rollout() for _ in range(30)), return_exceptions=True)
    [error] = filter(None, outcomes)
    assert error.retryable
    assert "second sandbox" in str(error)
