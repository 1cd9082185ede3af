"""A taskset whose rollouts can wait for ever in a stage, on a host whose cores look idle whatever other tests do."""

import asyncio
import time

import psutil

from envserver import Task, Taskset, reward

psutil.cpu_percent = lambda percpu: [0.0]


class Waiting(Taskset):
    def load_tasks(self):
        return [Task(prompt=stage) for stage in ("none", "setup", "score", "hang", "slow")]

    async def setup(self, task, rollout):
        await asyncio.sleep({"setup": 600, "slow": 3}.get(task.prompt, 0))

    @reward
    def graded(self, task, rollout):
        time.sleep(600 * (task.prompt == "score"))
        return 1.0
