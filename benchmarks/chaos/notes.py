"""The taskset: write a number to a file in the sandbox, read it back, and say it."""

from envserver import Rollout, Task, Taskset, reward

EXAMPLES = 1000


class Notes(Taskset):
    harness = "bash"

    def load_tasks(self):
        return [Task(prompt=str(number), answer=str(number)) for number in range(EXAMPLES)]

    @reward
    async def noted(self, task: Task, rollout: Rollout) -> float:
        # Like a test run, this takes a failed command for a wrong answer.
        checked = await (await rollout.runtime()).run(f'read noted < note && [ "$noted" = {task.answer} ]')
        return checked.exit_code == 0 and rollout.reply.endswith(f" {task.answer}")
