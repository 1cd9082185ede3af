"""Grade-school word problems whose answer is one number."""

from collections.abc import Sequence

from envserver import Rollout, Row, Task, Taskset, reward, tasks_from_rows
from envserver.tasksets._answers.numbers import final_number, gold_number
from envserver.tasksets._shared.replies import AnswerConfig, conclusion


class GSM8KTask(Task):
    answer: str


class GSM8KConfig(AnswerConfig):
    data: str = "openai/gsm8k"
    """A Hugging Face data set id, or a file, with the columns `question` and `answer`."""
    subset: str | None = "main"
    """The hub data set's configuration."""
    instruction: str = "Solve this step by step, then give the final number on a line of its own, after ####."
    """Added after every question."""


class GSM8K(Taskset[GSM8KTask, GSM8KConfig]):
    """Grade-school word problems, scored on the final number."""

    def load_tasks(self) -> Sequence[GSM8KTask]:
        return tasks_from_rows(self.config, self._task, columns=("question", "answer"))

    def _task(self, row: Row) -> GSM8KTask:
        answer = row.text("answer").rpartition("####")[2].strip()
        gold_number(answer)
        prompt = f"{row.text('question')}\n\n{self.config.instruction}".strip()
        return GSM8KTask(prompt=prompt, system_prompt=self.config.system_prompt, answer=answer)

    def gold_reply(self, task: GSM8KTask) -> str:
        return f"<think></think>#### {task.answer}"

    @reward
    async def correct(self, task: GSM8KTask, rollout: Rollout) -> bool:
        return final_number(conclusion(rollout, self.config)) == gold_number(task.answer)
