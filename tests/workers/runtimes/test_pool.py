"""The pool, over a runtime that records what is done to it."""

import asyncio
import time

import pytest

from envserver.workers.errors import ConfigError, SandboxError
from envserver.workers.retries import RetryPolicy
from envserver.workers.runtimes import warm as warm_module
from envserver.workers.runtimes.base import Sandbox
from envserver.workers.runtimes.pool import RuntimePool
from tests.support.recorded_runtime import Provider, RecordedRuntime
from tests.support.runtimes import eventually

ANY = Sandbox()


@pytest.fixture
def provider(monkeypatch):
    monkeypatch.setattr(RecordedRuntime, "provider", Provider())
    return RecordedRuntime.provider


@pytest.fixture
async def make_pool(provider):
    pools = []

    def make(**options):
        pools.append(RuntimePool("tests.support.recorded_runtime", options, RetryPolicy(max_retries=2, first_wait=0)))
        return pools[-1]

    yield make
    provider.may_start.set()
    for pool in pools:
        await pool.close()
    assert not provider.live


async def until(condition):
    async def holds():
        return condition()

    await eventually(holds)


def test_a_misspelt_runtime_or_option_is_refused():
    with pytest.raises(ConfigError, match="did you mean 'subprocess'"):
        RuntimePool("subproces", {}, RetryPolicy())
    with pytest.raises(ConfigError, match=r"runtime: .*did you mean 'warm'"):
        RuntimePool("subprocess", {"worm": 1}, RetryPolicy())


async def test_a_task_overrides_the_defaults_that_it_names(make_pool):
    runtime = await make_pool(memory="1GiB", cpus=2).acquire(Sandbox(cpus=4))
    assert runtime.sandbox == Sandbox(memory=1 << 30, cpus=4)


async def test_each_failed_start_is_destroyed_and_retries_end(make_pool, provider):
    pool = make_pool()
    provider.failing_starts = 2
    runtime = await pool.acquire(ANY)
    assert (len(provider.made), provider.live) == (3, {runtime})
    provider.failing_starts = 99
    with pytest.raises(SandboxError, match="no capacity"):
        await pool.acquire(ANY)
    assert (len(provider.made), provider.live) == (6, {runtime})


async def test_a_task_that_cannot_work_is_not_tried(make_pool, provider):
    with pytest.raises(SandboxError, match="no such image") as raised:
        await make_pool().acquire(Sandbox(image="missing"))
    assert not raised.value.retryable
    assert not provider.made


async def test_a_start_that_hangs_is_timed_out(make_pool, provider):
    provider.may_start.clear()
    with pytest.raises(SandboxError, match="did not start in"):
        await make_pool(start_timeout=0.01).acquire(ANY)


@pytest.mark.parametrize("warm", [0, 1])
@pytest.mark.parametrize("steps", range(12))
async def test_cancelling_an_acquire_at_any_step_leaks_nothing(make_pool, provider, steps, warm):
    pool = make_pool(warm=warm)
    pool.check(ANY)
    await pool.start(ANY)
    acquiring = asyncio.create_task(pool.acquire(ANY))
    for _ in range(steps):
        await asyncio.sleep(0)
    if not acquiring.cancel():
        await pool.release(acquiring.result())
    for _ in range(50):
        await asyncio.sleep(0)
    assert len(provider.live) == warm


async def test_a_cancelled_start_is_finished_then_destroyed_without_holding_up_the_caller(make_pool, provider):
    provider.may_start.clear()
    acquiring = asyncio.create_task(make_pool().acquire(ANY))
    await until(lambda: provider.made)
    acquiring.cancel()
    with pytest.raises(asyncio.CancelledError):
        await acquiring
    provider.may_start.set()
    await until(lambda: provider.stopped == provider.made and not provider.live)


async def test_a_cancelled_release_still_destroys(make_pool, provider):
    pool = make_pool()
    releasing = asyncio.create_task(pool.release(await pool.acquire(ANY)))
    await asyncio.sleep(0)
    releasing.cancel()
    await until(lambda: not provider.live)


async def test_a_sandbox_that_would_not_stop_is_tried_again_later(make_pool, provider):
    pool = make_pool(reap_interval=0.01)
    runtime = await pool.acquire(ANY)
    provider.failing_stops = 7
    await pool.release(runtime)
    assert provider.live == {runtime}
    await until(lambda: not provider.live)


async def test_warm_sandboxes_are_used_once_and_replaced(make_pool, provider):
    pool = make_pool(warm=2)
    await pool.start(ANY)
    await until(lambda: len(provider.live) == 2)
    warm = set(provider.live)
    assert await pool.acquire(Sandbox(cpus=1)) not in warm
    taken = {await pool.acquire(ANY) for _ in range(3)}
    assert len(taken) == 3
    assert warm < taken
    await until(lambda: len(provider.live) == 6)


async def settle():
    for _ in range(200):
        await asyncio.sleep(0)


async def batch(pool, size):
    for runtime in await asyncio.gather(*(pool.acquire(ANY) for _ in range(size))):
        await pool.release(runtime)
    await settle()


@pytest.mark.parametrize(("most", "size", "kept"), [(8, 3, 3), (8, 20, 8), (0, 3, 0)])
async def test_as_many_are_kept_warm_as_had_to_wait_once_demand_recurs(make_pool, provider, most, size, kept):
    pool = make_pool(most_warm=most)
    pool.check(ANY)
    await pool.start(ANY)
    await batch(pool, size)
    assert not provider.live
    for _ in range(3):
        await batch(pool, size)
        assert len(provider.live) == kept
    assert len(provider.made) == 4 * size + kept
    provider.may_start.clear()
    assert len({await pool.acquire(ANY) for _ in range(kept)}) == kept


async def test_warm_sandboxes_that_nobody_takes_are_destroyed_down_to_the_least(make_pool, provider, monkeypatch):
    monkeypatch.setattr(warm_module, "_LONGEST_IDLE", 0.2)
    pool = make_pool(warm=1, most_warm=8)
    pool.check(ANY)
    await pool.start(ANY)
    for _ in range(2):
        await batch(pool, 5)
    assert len(provider.made) == 15
    await until(lambda: len(provider.live) == 1)
    await batch(pool, 1)
    assert len(provider.live) == 1


async def test_failing_starts_end_the_warming(make_pool, provider):
    pool = make_pool(most_warm=8)
    pool.check(ANY)
    await pool.start(ANY)
    await batch(pool, 1)
    provider.failing_starts = 10**6
    for _ in range(20):
        with pytest.raises(SandboxError):
            await pool.acquire(ANY)
        await settle()
    assert len(provider.made) <= 1 + 2 * 20 * 3


async def test_a_warm_sandbox_with_too_little_lease_left_is_replaced(make_pool, provider):
    pool = make_pool(warm=1, lease=0.1)
    await pool.start(ANY)
    await until(lambda: provider.live)
    await asyncio.sleep(0.02)
    assert await pool.acquire(ANY) is not provider.made[0]
    await until(lambda: provider.made[0] not in provider.live)


async def test_starts_are_limited_in_number_and_rate(make_pool, provider):
    provider.may_start.clear()
    pool = make_pool(concurrent_starts=2, starts_per_second=50)
    acquiring = asyncio.gather(*(pool.acquire(ANY) for _ in range(8)))
    await until(lambda: len(provider.made) == 2)
    await asyncio.sleep(0.1)
    assert len(provider.made) == 2
    began = time.monotonic()
    provider.may_start.set()
    await acquiring
    assert time.monotonic() - began > 0.09  # six more starts have five gaps


async def test_closing_destroys_all_and_fails_those_who_wait(make_pool, provider):
    pool = make_pool(warm=1, concurrent_starts=1)
    await pool.acquire(ANY)
    provider.may_start.clear()
    await pool.start(ANY)
    waiting = asyncio.gather(*(pool.acquire(ANY) for _ in range(3)), return_exceptions=True)
    await until(lambda: len(provider.made) == 2)
    asyncio.get_running_loop().call_later(0.02, provider.may_start.set)
    await pool.close()
    assert not provider.live
    assert [type(outcome) for outcome in await waiting] == [SandboxError] * 3
    with pytest.raises(SandboxError, match="shutting down"):
        await pool.acquire(ANY)


async def test_pools_of_one_runtime_share_the_limit_on_concurrent_starts(make_pool, provider):
    provider.may_start.clear()
    pools = [make_pool(concurrent_starts=20), make_pool(concurrent_starts=30), make_pool()]  # the default is 16
    for pool in pools:
        pool.check(ANY)
    acquiring = asyncio.gather(*(pool.acquire(ANY) for pool in pools for _ in range(15)))
    await until(lambda: len(provider.made) >= 20)
    for _ in range(200):
        await asyncio.sleep(0)
    assert len(provider.made) == 20
    provider.may_start.set()
    assert len(set(await acquiring)) == 45


async def test_pools_of_one_runtime_share_the_start_rate(make_pool):
    pools = [make_pool(starts_per_second=20) for _ in range(5)]
    began = time.monotonic()
    await asyncio.gather(*(pool.acquire(ANY) for pool in pools))
    assert time.monotonic() - began >= 0.19
