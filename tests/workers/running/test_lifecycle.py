"""Stages, time-outs and retries: whose fault it was decides whether there is a reward."""

import asyncio
import email.utils
import itertools
import threading
import time

import pytest

from envserver import ConfigError, Harness, Sandbox, Task, Taskset, TasksetConfig, reward
from tests.support.engine import Fail, HalfBody, Say, StandIn
from tests.support.recorded_runtime import Provider, RecordedRuntime
from tests.support.rollouts import name_of, rollout, worker
from tests.support.server import free_address, wait_for


class One(Taskset[Task, TasksetConfig]):
    def load_tasks(self):
        yield Task(prompt="Hi")

    @reward
    async def turns(self, task, rollout):
        return rollout.turns


def harness(run):
    return name_of(type("Scripted", (Harness,), {"run": lambda self, episode: run(episode)}))


def in_turn(*answers):
    """An engine that gives these answers, and then the last for ever. A number is a delay before a good answer."""
    upcoming = itertools.chain(answers, itertools.repeat(answers[-1]))

    async def script(body):
        answer = next(upcoming)
        return await asyncio.sleep(answer, "ok") if isinstance(answer, int | float) else answer

    return StandIn(script)


def retrying(**model):
    return {"model": {"first_wait": 0.01, **model}}


async def test_stages_run_in_order_plain_or_async():
    class Staged(One):
        def setup(self, task, rollout):
            rollout.info["seen"] = [("setup", rollout.turns, threading.current_thread() is threading.main_thread())]

        async def finalize(self, task, rollout):
            rollout.info["seen"].append(("finalize", rollout.turns))

    with in_turn("ok") as engine:
        output = await rollout(Staged, engine.url)
    assert output.info["seen"] == [["setup", 0, False], ["finalize", 1]]
    assert (output.reward, output.stop_condition, output.is_truncated) == (1, "completed", False)
    assert 0 < output.timing.model <= output.timing.run < output.timing.total


@pytest.mark.parametrize("stage", ["setup", "finalize"])
async def test_a_stage_that_spins_is_really_stopped(stage):
    threads = []

    def spin(self, task, rollout):
        threads.append(threading.current_thread())
        while True:
            pass

    with in_turn("ok") as engine:
        output = await rollout(type("Spinning", (One,), {stage: spin}), engine.url, timeout={stage: 0.2})
    assert (output.reward, output.error.type, output.error.stage) == (None, "TasksetError", stage)
    wait_for(lambda: not threads[0].is_alive())


async def test_a_policy_that_overruns_is_stopped_and_still_scored():
    async def dawdle(episode):
        await episode.session.complete(episode.messages)
        await asyncio.sleep(600)

    with in_turn("ok") as engine:
        output = await rollout(One, engine.url, harness=harness(dawdle), timeout={"rollout": 2})
    assert (output.reward, output.stop_condition, output.is_truncated, output.error) == (1, "timeout", True, None)


async def test_a_generation_that_is_merely_late_is_scored():
    with in_turn(1.2) as engine:
        assert (await rollout(One, engine.url, timeout={"rollout": 1})).reward == 1


async def test_an_engine_that_hangs_is_not_the_policys_doing_even_in_a_later_turn():
    async def two_turns(episode):
        for _ in range(2):
            await episode.session.complete(episode.messages)

    settings = {
        "harness": harness(two_turns),
        "timeout": {"rollout": 1.5, "model": 2},
        "retries": retrying(max_retries=1),
    }
    with in_turn("ok", 600) as engine:
        hung = await rollout(One, engine.url, **settings)
    assert (hung.reward, hung.error.type, hung.error.stage) == (None, "InferenceError", "run")
    with in_turn(600, "ok") as engine:
        recovered = await rollout(One, engine.url, **settings)
    assert (recovered.reward, recovered.stop_condition) == (2, "completed")


async def test_a_harness_cannot_hide_a_fault_or_skip_the_model():
    async def swallow(episode):
        while True:
            try:
                await episode.session.complete(episode.messages)
            except Exception:
                continue

    async def idle(episode):
        pass

    async def crash(episode):
        raise ExceptionGroup("in a task group", [TimeoutError("its own")])

    with in_turn("ok", Fail(400)) as engine:
        outputs = [await rollout(One, engine.url, harness=harness(run)) for run in (swallow, idle, crash)]
    assert [output.error.type for output in outputs] == ["InferenceError", "HarnessError", "HarnessError"]
    assert [output.reward for output in outputs] == [None] * 3
    assert "its own" in outputs[2].error.message


async def test_odd_values_in_messages_still_give_a_result():
    async def odd(episode):
        await episode.session.complete([{"role": "user", "content": "half \ud83d"}])

    with in_turn("ok") as engine:
        output = await rollout(One, engine.url, harness=harness(odd))
    assert (output.reward, output.prompt[0]["content"]) == (1, "half \\ud83d")


@pytest.mark.parametrize(
    "fault", [Fail(429), Fail(500), Fail(503), HalfBody(), Say("cut", finish_reason="abort")], ids=range(5)
)
async def test_a_passing_fault_is_retried_and_only_the_good_turn_is_recorded(fault):
    with in_turn(fault, "ok") as engine:
        output = await rollout(One, engine.url)
    assert (output.reward, output.errors, len(engine.calls)) == (1, [], 2)
    assert output.branches[0].token_ids.tolist() == engine.calls[1].prompt_ids + engine.calls[1].token_ids


@pytest.mark.parametrize(
    ("fault", "policy", "calls"),
    [
        (Fail(500), {}, 4),
        (Fail(500), {"max_retries": 0}, 1),
        (Fail(400), {}, 1),
        (Fail(401), {}, 1),
        (Fail(404), {}, 1),
        (Fail(500), {"exclude": ["InferenceError"]}, 1),
        (Fail(500), {"include": ["TokenError"]}, 1),
        (Fail(500), {"include": ["InferenceError"], "max_retries": 1}, 2),
    ],
    ids=range(8),
)
async def test_retries_end(fault, policy, calls):
    with in_turn(fault) as engine:
        output = await rollout(One, engine.url, retries=retrying(**policy))
    assert (output.reward, output.error.type, len(engine.calls)) == (None, "InferenceError", calls)


async def test_a_misspelt_error_type_is_refused():
    with pytest.raises(ConfigError, match="did you mean 'SandboxError'"):
        await rollout(One, "http://127.0.0.1:1/v1", retries=retrying(include="SandboxErorr"))


@pytest.mark.parametrize("as_date", [False, True])
async def test_retry_after_is_obeyed(as_date):
    not_before = int(time.time()) + 2
    wait = email.utils.formatdate(not_before, usegmt=True) if as_date else not_before - time.time()
    with in_turn(Fail(429, retry_after=wait), "ok") as engine:
        assert (await rollout(One, engine.url)).reward == 1
    assert time.time() >= not_before - 0.01


async def test_a_rollout_retry_starts_afresh_and_says_so():
    class Counted(One):
        async def setup(self, task, rollout):
            rollout.info["setups"] = rollout.info.get("setups", 0) + 1

    retries = retrying(max_retries=0) | {"rollout": {"max_retries": 1, "first_wait": 0}}
    with in_turn(Fail(500), "ok", Fail(500)) as engine:
        second, never = [await rollout(Counted, engine.url, retries=retries) for _ in range(2)]
    assert (second.reward, second.attempt, second.info, second.errors) == (1, 2, {"setups": 1}, [])
    assert (never.reward, never.attempt, len(never.errors)) == (None, 2, 2)


async def test_a_retry_in_a_group_gets_a_new_sandbox_and_every_one_is_destroyed(monkeypatch):
    class Boxed(One):
        async def setup(self, task, rollout):
            await rollout.runtime()

    monkeypatch.setattr(RecordedRuntime, "provider", provider := Provider())
    retries = retrying(max_retries=0) | {"rollout": {"max_retries": 1, "first_wait": 0}}
    with in_turn(Fail(500), "ok") as engine:
        async with worker(Boxed, engine.url, retries=retries, runtime=name_of(RecordedRuntime)) as run:
            assert sorted((output.reward, output.attempt) for output in await run(n=2)) == [(1, 1), (1, 2)]
            assert (len(provider.made), len(provider.stopped), provider.live) == (3, 3, set())


async def test_a_task_cannot_waive_isolation_and_a_rollout_cannot_change_its_task():
    class Guarded(One):
        sandbox = Sandbox(isolated=True)

        def load_tasks(self):
            yield Task(prompt="Hi", sandbox=Sandbox(workdir="/elsewhere"))

    class Noting(One):
        def load_tasks(self):
            yield Task(prompt="Hi", info={"notes": []})

        async def setup(self, task, rollout):
            rollout.info["notes"].append("mine")

    with in_turn("ok") as engine:
        with pytest.raises(ConfigError, match="does not isolate"):
            await rollout(Guarded, engine.url)
        async with worker(Noting, engine.url) as run:
            assert [output.info for output in await run(n=2)] == [{"notes": ["mine"]}] * 2


async def test_an_agent_that_could_not_reach_the_model_is_refused_at_start_up():
    agent, runtime = {"name": "command", "command": "true"}, {"name": "sandbox", "network": "none"}
    with pytest.raises(ConfigError, match="cannot reach the model"):
        await rollout(One, "http://127.0.0.1:1/v1", harness=agent, runtime=runtime)


async def test_an_outage_is_waited_out_on_nobodys_time_but_not_for_ever():
    with in_turn("ok") as engine:
        async with worker(One, engine.url, timeout={"rollout": 1}, inference={"outage_wait": 4}) as run:
            engine.stop()
            asyncio.get_running_loop().call_later(1.5, engine.start)
            assert [(output.reward, output.is_truncated) for output in await run(n=2)] == [(1, False)] * 2
            engine.stop()
            assert [output.error.type for output in await run(n=2)] == ["InferenceError"] * 2


async def test_an_absent_engine_is_named_at_start_up():
    url = free_address().replace("tcp", "http") + "/v1"
    with pytest.raises(ConfigError, match=f"--inference-url.*{url}"):
        await rollout(One, url, inference={"startup_wait": 0})
