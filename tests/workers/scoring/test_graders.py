"""Quick calls share a grader, and what goes wrong in one of them costs that one alone."""

import asyncio
import os
import resource
import time

import pytest

from envserver import Rollout
from envserver.workers.errors import ScoringError
from envserver.workers.scoring.grader_pool import Graders


@pytest.fixture
async def grade(request, tmp_path, monkeypatch):
    """`grade.started()` lists the tasks that were started, each as often as it was."""
    monkeypatch.setattr("envserver.workers.scoring.grader_pool._QUICK", 60)  # however busy the machine is
    log = tmp_path / "started"

    def check(task, rollout):
        with log.open("a") as file:
            print(task, file=file)
        if task == "crash":
            os._exit(1)
        while task == "stuck":
            time.sleep(1)
        rollout.info["echo"] = rollout.reply
        return task, os.getpid()

    pool = Graders([check], getattr(request, "param", 4))

    def grade(task, timeout=600, rollout=None):
        return asyncio.create_task(pool.call(check, task, rollout or Rollout(), timeout))

    await grade("first")
    log.write_text("")
    grade.started = lambda: sorted(log.read_text().split())
    yield grade
    pool.close()


NAMES = [f"{number:03}" for number in range(100)]


async def test_each_call_of_a_burst_runs_once_and_gets_its_own_answer(grade):
    rollouts = [Rollout(reply=name * 30_000) for name in NAMES]  # more than a socket holds, both ways
    answers = await asyncio.gather(*(grade(name, rollout=each) for name, each in zip(NAMES, rollouts, strict=True)))
    assert [name for name, _ in answers] == grade.started() == NAMES
    assert all(rollout.info["echo"] == rollout.reply for rollout in rollouts)


@pytest.mark.parametrize("place", [0, 5, 31, 32, 100])
@pytest.mark.parametrize(("task", "error"), [("crash", ScoringError), ("stuck", TimeoutError)])
async def test_a_crash_or_an_overrun_in_a_batch_costs_that_call_alone(grade, task, error, place):
    before, bad, after = [*map(grade, NAMES[:place])], grade(task, timeout=0.3), [*map(grade, NAMES[place:])]
    assert [name for name, _ in await asyncio.gather(*before, *after)] == NAMES
    with pytest.raises(error):
        await bad
    assert grade.started() == [*NAMES, task]


async def test_calls_behind_a_stuck_one_do_not_wait_for_it(grade):
    before, stuck, after = map(grade, ["before", "stuck", "after"])
    assert (await before)[1] != (await after)[1]
    assert not stuck.done()
    stuck.cancel()


async def test_a_call_that_is_cancelled_in_a_batch_disturbs_no_other(grade):
    calls = [*map(grade, NAMES)]
    await asyncio.sleep(0)
    await asyncio.sleep(0)
    for call in calls[::3]:
        call.cancel()
    answers = await asyncio.gather(*calls, return_exceptions=True)
    assert all(answers[number][0] == name for number, name in enumerate(NAMES) if number % 3)


@pytest.mark.parametrize("grade", [1], indirect=True, ids=["one grader"])
async def test_a_worker_with_no_descriptor_left_fails_the_call_and_recovers(grade):
    with pytest.raises(ScoringError):
        await grade("crash")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        with pytest.raises(ScoringError, match="cannot be started"):
            await grade("refused")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert (await grade("later"))[0] == "later"
