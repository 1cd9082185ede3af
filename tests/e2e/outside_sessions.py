"""A taskset that opens a session with an outside service, which is a file here, and has a judge and a played user."""

from pathlib import Path

from envserver import Improvise, Judge, Task, Taskset, TasksetConfig, User, reward


class Config(TasksetConfig):
    folder: Path
    judge: Judge = Judge()


class Customer(User):
    def respond(self, rollout):
        return Improvise("Be brief.") if rollout.turns < 2 else None


class OutsideSessions(Taskset[Task, Config]):
    user = Customer

    def load_tasks(self):
        return [Task(prompt=prompt) for prompt in ("talk", "hang", "fail")]

    async def setup(self, task, rollout):
        (self.config.folder / f"{rollout.id}.opened").touch(exist_ok=False)

    async def teardown(self, task, rollout):
        (self.config.folder / f"{rollout.id}.closed").touch(exist_ok=False)

    @reward(timeout=5, on_timeout=0.0)
    async def polite(self, task, rollout):
        return await self.config.judge.score(rollout, "Polite?", {"reply": rollout.reply})
