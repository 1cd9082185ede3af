"""Tasksets whose set-up and grading each wait for five seconds. They run on the released commit too."""

import asyncio
import time

from envserver import Rollout, Sandbox, Task, Taskset, TasksetConfig, reward

SECONDS = 5


class _SlowSetup(Taskset[Task, TasksetConfig]):
    def load_tasks(self) -> list[Task]:
        return [Task(prompt=str(number)) for number in range(10_000)]

    async def setup(self, task: Task, rollout: Rollout) -> None:
        await asyncio.sleep(SECONDS)


class Awaits(_SlowSetup):
    @reward
    async def graded(self, task: Task, rollout: Rollout) -> float:
        await asyncio.sleep(SECONDS)
        return 1.0


class Blocks(_SlowSetup):
    @reward
    def graded(self, task: Task, rollout: Rollout) -> float:
        time.sleep(SECONDS)
        return 1.0


class RunsCommands(_SlowSetup):
    runtime = "sandbox"
    sandbox = Sandbox(isolated=True)

    async def setup(self, task: Task, rollout: Rollout) -> None:
        await self.graded(task, rollout)

    @reward
    async def graded(self, task: Task, rollout: Rollout) -> float:
        runtime = await rollout.runtime()
        return float((await runtime.run(["sleep", str(SECONDS)])).exit_code == 0)
