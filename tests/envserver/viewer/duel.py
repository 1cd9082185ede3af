"""Two agents name a number, the higher wins, and a judge has its say."""

from envserver import Harness, HarnessConfig, Judge, Task, Taskset, TasksetConfig, reward


class DuelConfig(TasksetConfig):
    judge: Judge = Judge()


class Duel(Taskset[Task, DuelConfig]):
    agents = ("a", "b")

    def load_tasks(self):
        return [Task(prompt="open"), Task(prompt="rigged")]

    @reward
    async def win(self, task, rollout):
        won = int(rollout.agents["a"].reply) > int(rollout.agents["b"].reply)
        return {"a": float(won), "b": float(not won)}

    @reward(weight=0)
    async def fair(self, task, rollout):
        return await self.config.judge.score(rollout, "Was it fair?", {"a": rollout.agents["a"].reply})


class Table(Harness[HarnessConfig]):
    async def run(self, episode):
        for name in "ab":
            await episode.agent(name).complete([{"role": "user", "content": f"{name} {episode.task.prompt}"}])
        episode.rollout.credit(0.25)


def reply(body):
    """With seeds 0 to 3, a wins the open game once, and never the rigged one."""
    moves = {"a open": str(body.get("seed")), "a rigged": "0", "b open": "2", "b rigged": "2"}
    return moves.get(body["messages"][0]["content"], "Nobody <b>cheated</b>.\nyes")
