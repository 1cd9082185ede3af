"""A group's rollouts and their fresh graders all start from one run of `setup_sandbox`."""

import pytest

from envserver import Sandbox, Task, Taskset, reward
from tests.support.engine import StandIn
from tests.support.rollouts import worker


def taskset(runs, script="echo $WORD > built"):
    class Built(Taskset):
        runtime, sandbox = "sandbox", Sandbox(isolated=True)

        def load_tasks(self):
            return [Task(prompt="a"), Task(prompt="b")]

        async def setup_sandbox(self, task, runtime):
            runs.append(task.prompt)
            assert (await runtime.run(script, env={"WORD": task.prompt})).exit_code == 0

        @reward
        async def files(self, task, rollout):
            look = "cat built; ls; echo mine >> built; touch mine"
            rollout.info["own"] = (await (await rollout.runtime()).run(look)).stdout
            for name, sandbox in (("fresh", None), ("other", Sandbox(memory="1GiB"))):
                async with rollout.fresh_sandbox(sandbox) as runtime:
                    rollout.info[name] = (await runtime.run(look)).stdout
            return 1.0

    return Built


@pytest.mark.parametrize(("space", "runs_for_each_task"), [("1GiB", 1), (0, 6)])
async def test_the_step_runs_once_for_a_task_or_else_each_time(space, runs_for_each_task):
    runs = []
    with StandIn(lambda body: "Done.") as engine:
        async with worker(taskset(runs), engine.url, runtime={"snapshot_space": space}) as run:
            for example, word in enumerate("ab"):
                seen = {"own": f"{word}\nbuilt\n", "fresh": f"{word}\nbuilt\n", "other": ""}
                assert [output.info for output in await run(example, n=3)] == [seen] * 3
    assert runs == sorted("ab" * runs_for_each_task)


@pytest.mark.parametrize(("script", "message"), [("false", "raised AssertionError"), ("sleep 99", "did not finish")])
async def test_a_step_that_fails_is_the_tasksets_fault(script, message):
    with StandIn(lambda body: "Done.") as engine:
        limit = {"setup": 0.2} if "sleep" in script else {}
        async with worker(taskset([], script), engine.url, timeout=limit) as run:
            for output in await run(n=2):
                assert (output.reward, output.error.type) == (None, "TasksetError")
                assert f"setup_sandbox {message}" in output.error.message
