"""A taskset whose tool, user and reward each give credit, in a file of its own so that it can run in a sandbox."""

from envserver import Improvise, Judge, Task, Taskset, TasksetConfig, Toolset, User, reward


class Coins(Toolset):
    gives_credit = True

    def pick(self, rollout) -> str:
        """Pick a coin up."""
        rollout.credit(0.25)
        return "a coin"


class Fan(User):
    def respond(self, rollout):
        rollout.credit(0.5)
        return Improvise("Cheer.") if rollout.turns == 2 else None


class Collect(Taskset[Task, TasksetConfig]):
    toolsets, user = (Coins,), Fan

    def load_tasks(self):
        return [Task(prompt="Collect.")]

    @reward
    def brief(self, task, rollout):
        rollout.info["spans"] = [[turn.branch, turn.start, turn.end, turn.credit] for turn in rollout.trajectory]
        rollout.credit(-2, turn=0)
        return 1.0

    @reward
    async def judged(self, task, rollout):
        return await Judge().score(rollout, "Good?", {"reply": rollout.reply})
