"""Whatever befalls a grader or the worker's loop, each call ends with its own answer or its own error."""

import asyncio
import itertools
import os
import random
import resource
import sys
import time
from collections import Counter

import psutil
import pytest
import uvloop

from envserver import Rollout
from envserver.workers.errors import ScoringError
from envserver.workers.scoring.grader_pool import Graders

HUNG = 60


class Unreadable:
    def __reduce__(self):
        return int, ("unreadable",)


def crash_beside_a_child():
    template = psutil.Process(os.getppid())
    if os.fork() == 0:
        outlives_patience(template)
    os._exit(1)


def act(task, rollout):
    kind, number = task
    match kind:
        case "nap":
            time.sleep(0.06)
        case "wait":
            time.sleep(number)
        case "spin":
            while True:
                pass
        case "crash":
            os._exit(1)
        case "raise":
            raise ValueError(number)
        case "unreadable":
            return Unreadable()
        case "large":
            rollout.info["large"] = bytes(8 << 20)
        case "fork":
            if (child := os.fork()) == 0:
                return "the child's answer" if number == 0 else sys.exit(number) if number > 1 else 1 / 0
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        case "crash beside a child":
            crash_beside_a_child()
    return number() if kind == "call" else number


class Grade:
    def __init__(self, most):
        self.pool = Graders([act], most)

    def __call__(self, kind, number=0, timeout=600, reply=""):
        return asyncio.create_task(self.pool.call(act, (kind, number), Rollout(reply=reply), timeout))


@pytest.fixture(params=[asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def play(request, monkeypatch):
    """Runs a scenario, and checks that it leaves no process and no descriptor."""
    monkeypatch.setattr("envserver.workers.scoring.grader_pool._QUICK", 60)  # however busy the machine is
    this = psutil.Process()

    def play(scenario, most=4):
        async def main():
            descriptors, children = this.num_fds(), set(this.children())
            grade = Grade(most)
            [template] = set(this.children()) - children
            try:
                done, _ = await asyncio.wait([asyncio.create_task(scenario(grade))], timeout=HUNG)
                assert done, "a call hangs"
                done.pop().result()
            finally:
                graders = template.children()
                grade.pool.close()
            assert not (await asyncio.to_thread(psutil.wait_procs, [template], HUNG))[1]
            assert not any(map(outlives_patience, graders))
            assert this.num_fds() <= descriptors + (request.param is uvloop.run)  # libuv keeps a spare one

        request.param(main())

    return play


def outlives_patience(process):
    for _ in range(HUNG * 100):
        try:
            if process.status() == psutil.STATUS_ZOMBIE:
                return False
        except psutil.NoSuchProcess:
            return False
        time.sleep(0.01)
    return True


async def outcomes(*calls):
    results = await asyncio.gather(*calls, return_exceptions=True)
    return [type(result) if isinstance(result, BaseException) else result for result in results]


@pytest.mark.parametrize(("seed", "most"), [(0, 1), (1, 2), (2, 8)])
def test_a_storm_of_mixed_calls(play, seed, most, monkeypatch):
    faults = {"spin": TimeoutError, "crash": ScoringError, "raise": ScoringError, "unreadable": ScoringError}
    kinds = Counter(quick=300, nap=4, **dict.fromkeys(faults, 2))
    chance = random.Random(seed)

    async def scenario(grade):
        calls, expected = [], []
        for number, kind in enumerate(chance.choices([*kinds], [*kinds.values()], k=1000)):
            reply = "x" * 300_000 * (chance.random() < 0.02)
            calls.append(grade(kind, number, 0.02 if kind == "spin" else 600, reply))
            expected.append({faults.get(kind, number)})
            if chance.random() < 0.1:
                await asyncio.sleep(chance.choice([0, 0, 0.001, 0.02]))
            if chance.random() < 0.05:
                calls[victim := max(0, number - chance.randrange(40))].cancel()
                expected[victim].add(asyncio.CancelledError)
            if chance.random() < 0.003:
                time.sleep(0.1)
        results = await outcomes(*calls)
        assert [(got, right) for got, right in zip(results, expected, strict=True) if got not in right] == []

    play(scenario, most)


def test_a_spin_that_was_behind_a_crash_is_still_timed(play):
    async def scenario(grade):
        stuck = grade("spin")
        while len(grade.pool._idle) < 2:
            await asyncio.gather(*(grade("nap") for _ in range(8)))
        stuck.cancel()
        await asyncio.sleep(0.1)
        assert await outcomes(grade("crash"), grade("spin", timeout=0.05)) == [ScoringError, TimeoutError]

    play(scenario)


@pytest.mark.parametrize(("kind", "size"), [("nap", 0), ("quick", 8 << 20), ("large", 0)])
def test_time_that_the_worker_s_loop_loses_is_not_the_reward_s(play, kind, size):
    async def scenario(grade):
        await grade("quick")
        call = grade(kind, 7, timeout=0.5, reply="x" * size)
        await asyncio.sleep(0)
        await asyncio.sleep(0)
        time.sleep(0.6)
        while not call.done():
            await asyncio.sleep(0)
            time.sleep(0.015)
        assert await call == 7

    play(scenario)


def test_a_reward_that_was_waiting_while_the_host_stood_still_is_not_late(play):
    async def scenario(grade):
        await grade("quick")
        call = grade("wait", 2.2, timeout=1.5)
        await asyncio.sleep(0)
        await asyncio.sleep(0)
        time.sleep(2)
        assert await call == 2.2

    play(scenario)


def test_a_reward_s_forked_child_never_answers_and_keeps_its_exit_code(play):
    async def scenario(grade):
        await grade("quick")
        assert await outcomes(*(grade(kind, n) for n in range(4) for kind in ("fork", "quick"))) == [
            n for n in range(4) for _ in range(2)
        ]

    play(scenario)


def test_a_crash_is_no_time_out_though_a_forked_child_lives_on(play):
    async def scenario(grade):
        assert await outcomes(grade("crash beside a child", timeout=10)) == [ScoringError]

    play(scenario)


def test_a_grader_that_died_while_idle_costs_no_call(play):
    async def scenario(grade):
        await grade("quick")
        [grader] = grade.pool._idle
        grader._process.kill()
        while grade.pool._idle:
            await asyncio.sleep(0.01)
        assert await outcomes(grade("quick", 1), grade("quick", 2)) == [1, 2]

    play(scenario, most=1)  # a slow start would bring a second grader


def test_graders_that_die_as_they_start_fail_the_calls(play, monkeypatch):
    monkeypatch.setattr("envserver.workers.scoring.grader_process._run_grader", lambda *_: os._exit(1))

    async def scenario(grade):
        assert await outcomes(grade("quick"), grade("quick")) == [ScoringError] * 2

    play(scenario)


def test_a_worker_with_no_descriptor_left_still_ends_its_calls(play):
    async def scenario(grade):
        await grade("quick")
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        try:
            late = await asyncio.wait_for(outcomes(grade("spin", timeout=0.05)), 10)
            await asyncio.sleep(0.05)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        assert late == [TimeoutError]
        assert await grade("quick", 7) == 7

    play(scenario, most=1)


@pytest.mark.parametrize("turns", [1, 2, 3, 50])
def test_closing_fails_the_calls_that_wait_and_those_that_follow(play, turns):
    async def scenario(grade):
        calls = [grade("spin") for _ in range(3)]
        for _ in range(turns):
            await asyncio.sleep(0 if turns < 50 else 0.001)
        grade.pool.close()
        assert await outcomes(*calls) == [ScoringError] * 3
        assert await outcomes(grade("quick")) == [ScoringError]

    play(scenario, most=1)


def span():
    began = time.monotonic()
    time.sleep(0.1)
    return began, time.monotonic()


def test_a_lowered_limit_holds_at_once_and_idle_graders_above_it_end(play):
    async def scenario(grade):
        template = max(psutil.Process().children(), key=psutil.Process.create_time)
        while len(template.children()) < 8:
            await outcomes(*(grade("wait", 0.6) for _ in range(8)))
        grade.pool.resize(1)
        spans = sorted(await outcomes(*(grade("call", span) for _ in range(4))))
        assert all(earlier[1] <= later[0] for earlier, later in itertools.pairwise(spans))
        grade.pool.resize(1)
        while len(template.children()) > 1:
            await asyncio.sleep(0.01)
        assert await grade("quick", 7) == 7

    play(scenario, most=8)


def compute():
    until = time.process_time() + 0.3
    while time.process_time() < until:
        pass


def compute_in_a_child():
    if os.fork() == 0:
        compute()
        os._exit(0)
    os.wait()


@pytest.mark.parametrize("call", [("call", compute), ("call", compute_in_a_child), ("spin", 0, 0.3)])
def test_the_cpu_of_graders_is_counted_with_their_children_and_when_they_are_killed(play, call):
    async def scenario(grade):
        await outcomes(grade(*call))
        await grade("quick")
        assert grade.pool.cpu_seconds > 0.25

    play(scenario, most=1)
