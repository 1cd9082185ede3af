"""A taskset whose rollouts hang wherever the prompt says, for as long as the file `hold` is in the working folder."""

import asyncio
from pathlib import Path

from envserver import Task, Taskset, TasksetConfig, Toolset, reward

PLACES = ("setup", "model", "tool", "reward")


async def hang_if(condition):
    while condition and Path("hold").exists():
        await asyncio.sleep(0.05)


class Tools(Toolset):
    async def look(self, place: str) -> str:
        """Look at a place."""
        await hang_if(place == "tool")
        return f"saw \x1b[2J{place}"


class Hanging(Taskset[Task, TasksetConfig]):
    toolsets = (Tools,)

    def load_tasks(self):
        return [Task(prompt=place) for place in PLACES]

    async def setup(self, task, rollout):
        await hang_if(task.prompt == "setup")

    def teardown(self, task, rollout):
        Path(f"torn-down-{rollout.id}").touch()

    @reward
    async def quick(self, task, rollout):
        return 1.0

    @reward
    async def slow(self, task, rollout):
        await hang_if(task.prompt == "reward")
        return 1.0
