"""Grade-school word problems whose answer is one number."""

from collections.abc import Sequence

from envserver import Rollout, Row, Task, Taskset, reward, tasks_from_rows
from envserver.tasksets._answers.graded import GradedConfig, check_row, instructed
from envserver.tasksets._answers.numbers import check_decimal_marks, final_number, gold_number, numeral
from envserver.tasksets._answers.reader import in_form
from envserver.tasksets._shared.layouts import ANSWER_COLUMNS, first_column, read_answer, text_of
from envserver.tasksets._shared.replies import conclusion


class GSM8KTask(Task):
    answer: str


class GSM8KConfig(GradedConfig):
    data: str = "openai/gsm8k"
    """A Hugging Face data set id, or a file, with the columns `question` and `answer`."""
    subset: str | None = "main"
    """The hub data set's configuration."""
    instruction: str = "Solve this step by step, then give the final number on a line of its own, after ####."
    """Added after every question."""


class GSM8K(Taskset[GSM8KTask, GSM8KConfig]):
    """Grade-school word problems, scored on the final number."""

    def load_tasks(self) -> Sequence[GSM8KTask]:
        tasks = tasks_from_rows(self.config, self._task, self.config.columns("question"), _check)
        if isinstance(tasks, list):  # large data is not read at start-up
            check_decimal_marks((task.answer for task in tasks), self.config.data)
        return tasks

    def _task(self, row: Row) -> GSM8KTask:
        answer = read_answer(row, first_column(row, ANSWER_COLUMNS) or "answer").rpartition("####")[2].strip()
        prompt = instructed(self.config.question(row, "question")[0], self.config.instruction)
        return GSM8KTask(prompt=prompt, system_prompt=self.config.system_prompt, answer=answer)

    def gold_reply(self, task: GSM8KTask) -> str:
        return "<think></think>" + in_form(numeral(task.answer), self.config.required_form(task, "hashes") or "hashes")

    @reward
    async def correct(self, task: GSM8KTask, rollout: Rollout) -> bool:
        form = self.config.required_form(task, "hashes")
        return final_number(conclusion(rollout, self.config), form, text_of(task.prompt)) == gold_number(task.answer)


def _check(task: GSM8KTask) -> None:
    check_row(task)
    gold_number(task.answer)
