"""A taskset whose one task is to run a command that prints "done". Its engine sends the command."""

from envserver import Task, Taskset, TasksetConfig, reward


class ShellTask(Taskset[Task, TasksetConfig]):
    harness = "bash"

    def load_tasks(self):
        return [Task(prompt="sleep 1; echo done")]

    @reward
    async def done(self, task, rollout):
        return rollout.reply == "done"
