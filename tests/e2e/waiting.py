"""A taskset whose rollouts can wait for ever in a stage, on a host whose load does not depend on other tests."""

import asyncio
import time

import psutil

from envserver import Task, Taskset, TasksetConfig, reward


class Load(TasksetConfig):
    cpu_percent: float = 0
    uses_sandboxes: bool = False


class Waiting(Taskset[Task, Load]):
    def load_tasks(self):
        psutil.cpu_percent = lambda percpu: [self.config.cpu_percent]
        return [Task(prompt=stage) for stage in ("none", "setup", "score", "hang", "slow")]

    async def setup(self, task, rollout):
        if self.config.uses_sandboxes and task.prompt == "setup":
            await rollout.runtime()
        await asyncio.sleep({"setup": 600, "slow": 3}.get(task.prompt, 0))

    @reward
    def graded(self, task, rollout):
        time.sleep(600 * (task.prompt == "score"))
        return 1.0
