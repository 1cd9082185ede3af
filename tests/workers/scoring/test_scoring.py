import asyncio
import contextlib
import decimal
import math
import os
import signal
import subprocess
import sys
import threading
import time

import numpy
import psutil
import pytest

from envserver import ConfigError, Task, Taskset, TasksetConfig, group_reward, metric, reward
from tests.support.engine import Fail, StandIn
from tests.support.rollouts import rollout, worker
from tests.support.server import alive, wait_for


@pytest.fixture(scope="module")
def url():
    with StandIn(lambda body: Fail(400) if body.get("seed", 0) >= 100 else f"seed {body.get('seed')}") as engine:
        yield engine.url


class Base(Taskset[Task, TasksetConfig]):
    def load_tasks(self):
        return [Task(prompt=str(number), info={"given": 1}) for number in range(4)]


def scored_by(function, plain=False, **options):
    async def awaited(self, task, rollout):
        return function()

    return type("Scored", (Base,), {"check": reward(**options)((lambda self, t, r: function()) if plain else awaited)})


async def test_rewards_are_weighted_metrics_are_not_and_all_run_at_once(url):
    class Mixed(Base):
        meeting = asyncio.Barrier(2)

        @reward(weight=0.25)
        async def first(self, task, rollout):
            await self.meeting.wait()
            return 2

        @reward(-1)
        async def second(self, task, rollout):
            await self.meeting.wait()
            return True

        @reward
        def third(self, task, rollout):
            rollout.info["added"] = rollout.reply
            return numpy.float32(4)

        @metric
        def counts(self, task, rollout):
            return {"turns": rollout.turns, "exact": decimal.Decimal("0.5")}

        @metric
        async def broken(self, task, rollout):
            raise KeyError

    output = await rollout(Mixed, url)
    assert (output.reward, output.error, output.is_completed) == (3.5, None, True)
    assert (
        output.metrics.items()
        >= {"first": 2, "second": 1, "third": 4, "turns": 1, "exact": 0.5, "broken_failed": 1}.items()
    )
    assert output.info == {"given": 1, "added": "seed None"}


def throw(error):
    raise error


@pytest.mark.parametrize("plain", [False, True], ids=["async", "plain"])
@pytest.mark.parametrize(
    ("function", "said"),
    [
        (lambda: math.nan, "gave nan"),
        (lambda: -math.inf, "gave -inf"),
        (lambda: None, "gave None"),
        (lambda: "1", "gave '1'"),
        (lambda: 10**400, "not a finite number"),
        (lambda: 1 / 0, "ZeroDivisionError: division by zero (test_scoring.py:"),
        (lambda: sys.exit(0), "SystemExit"),
        (lambda: throw(asyncio.CancelledError()), "CancelledError"),
        (lambda: throw(TimeoutError("its own")), "its own"),
    ],
    ids=range(9),
)
async def test_a_broken_reward_is_an_error_and_never_a_zero(url, plain, function, said):
    output = await rollout(scored_by(function, plain, on_timeout=0.0), url)
    assert (output.reward, output.error.type, output.error.stage) == (None, "ScoringError", "score")
    assert said in output.error.message
    assert output.branches and not output.is_completed


async def test_a_reward_cannot_turn_its_time_out_into_a_zero(url):
    class Careless(Taskset[Task]):
        load_tasks = Base.load_tasks

        @reward(timeout=0.05)
        async def check(self, task, rollout):
            with contextlib.suppress(BaseException):
                await asyncio.sleep(600)
            return 0

    assert (await rollout(Careless, url)).error.message == "check did not finish in 0.05 s"


async def test_a_grader_that_finished_while_the_worker_stood_still_was_not_late(url):
    def freeze_the_worker():
        time.sleep(0.1)
        os.kill(worker_pid, signal.SIGUSR1)
        time.sleep(0.1)
        return 1

    worker_pid, previous = os.getpid(), signal.signal(signal.SIGUSR1, lambda *_: time.sleep(2))
    try:
        assert (await rollout(scored_by(freeze_the_worker, plain=True, timeout=1.5, on_timeout=0.0), url)).reward == 1
    finally:
        signal.signal(signal.SIGUSR1, previous)


async def test_a_sum_that_overflows_is_an_error(url):
    assert (await rollout(scored_by(lambda: 1e308, weight=10), url)).reward is None


async def test_a_plain_reward_has_a_main_thread_for_its_alarms(url):
    def with_alarm():
        signal.signal(signal.SIGALRM, lambda *_: None)
        return subprocess.run(["false"]).returncode

    assert (await rollout(scored_by(with_alarm, plain=True), url)).reward == 1


async def test_stuck_graders_are_killed_with_their_children_and_the_easy_answer_does_not_wait(url, tmp_path):
    class Stuck(Base):
        @reward(timeout=2, on_timeout=0.0)
        def check(self, task, rollout):
            if task.prompt != "3":
                (tmp_path / str(os.getpid())).touch()
                (tmp_path / str(subprocess.Popen(["sleep", "600"]).pid)).touch()
                time.sleep(600)
            return 1

    async with worker(Stuck, url) as run:
        stuck = [asyncio.create_task(run(number)) for number in range(3)]
        while len(list(tmp_path.iterdir())) < 6:
            await asyncio.sleep(0.01)
        processes = [psutil.Process(int(path.name)) for path in tmp_path.iterdir()]
        [easy] = await run(3)
        assert easy.reward == 1
        assert not all(task.done() for task in stuck)
        for [output] in await asyncio.gather(*stuck):
            assert (output.reward, output.metrics["check_timed_out"]) == (0, 1)
        wait_for(lambda: not any(map(alive, processes)))


async def test_graders_that_share_a_core_each_get_their_full_time(url):
    def compute():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        end = time.process_time() + 0.3
        while time.process_time() < end:
            pass
        return 1

    async with worker(scored_by(compute, plain=True, timeout=0.5, on_timeout=0.0), url) as run:
        assert [output.reward for output in await run(n=5)] == [1] * 5


async def test_a_burst_of_quick_calls_does_not_fork_a_grader_each(url):
    async with worker(scored_by(os.getpid, plain=True), url, worker={"graders": 1000}) as run:
        assert len({output.reward for output in await run(n=200)}) < 50


async def test_cancelled_calls_give_their_graders_back(url):
    class Slow(Base):
        @reward
        def check(self, task, rollout):
            time.sleep(600 * (task.prompt == "0"))
            return 1

    async with worker(Slow, url, worker={"graders": 1}) as run:
        for delay in (0.01, 0.05, 0.3):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(run(0, n=3), delay)
        assert [output.reward for output in await run(1, n=3)] == [1] * 3


async def test_state_that_cannot_reach_a_grader_is_a_scoring_error(url):
    class Locked(scored_by(lambda: 1, plain=True)):
        async def setup(self, task, rollout):
            rollout.state["lock"] = threading.Lock()

    error = (await rollout(Locked, url)).error
    assert error.type == "ScoringError"
    assert "async" in error.message


class Ranked(Base):
    @reward
    async def own(self, task, rollout):
        return 100

    @group_reward(weight=2)
    def rank(self, task, rollouts):
        return [] if task.prompt == "1" else [int(rollout.reply.split()[1]) for rollout in rollouts]


@pytest.mark.parametrize(
    ("example", "seed", "rewards", "errors"),
    [
        (0, 0, [100, 102, 104], [None] * 3),
        (0, 98, [296, 298, None], [None, None, "InferenceError"]),
        (0, 99, [None] * 3, ["ScoringError", "InferenceError", "InferenceError"]),
        (0, 100, [None] * 3, ["InferenceError"] * 3),
        (1, 0, [None] * 3, ["ScoringError"] * 3),
    ],
    ids=["whole", "one failed", "one left", "none left", "wrong length"],
)
async def test_group_rewards(url, example, seed, rewards, errors):
    async with worker(Ranked, url) as run:
        outputs = await run(example, n=3, sampling={"seed": seed})
    assert [output.reward for output in outputs] == rewards
    assert [output.error and output.error.type for output in outputs] == errors


async def test_an_override_stays_a_reward_and_none_removes_one(url):
    class Changed(Ranked):
        rank = None

        async def own(self, task, rollout):
            return 7

    assert (await rollout(Changed, url)).reward == 7


async def test_tasksets_that_cannot_score_are_refused_at_start_up(url):
    class Misdeclared(Base):
        @reward
        def check(self, completion):
            return 1

    for taskset, said in ((Base, "no @reward method"), (Misdeclared, r"must take \(self, task, rollout\)")):
        with pytest.raises(ConfigError, match=said):
            await rollout(taskset, url)
