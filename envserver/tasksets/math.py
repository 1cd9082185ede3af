"""Competition mathematics whose answer is a number or a formula."""

from collections.abc import Sequence

from envserver import Rollout, Row, Task, Taskset, reward, tasks_from_rows
from envserver.tasksets._answers.graded import GradedConfig, check_row, instructed
from envserver.tasksets._answers.reader import boxed, in_form
from envserver.tasksets._shared.layouts import ANSWER_COLUMNS, first_column, read_answer, text_of
from envserver.tasksets._shared.replies import conclusion

INSTRUCTION = "Solve this step by step, and put the final answer in \\boxed{}."
SECONDS_TO_COMPARE = 5.0


class MathTask(Task):
    answer: str


class MathConfig(GradedConfig):
    data: str = "nlile/hendrycks-MATH-benchmark"
    """A Hugging Face data set id, or a file, with the column `problem`, and `answer` or a `solution` that boxes it."""
    instruction: str = INSTRUCTION
    """Added after every problem."""


class Math(Taskset[MathTask, MathConfig]):
    """The MATH problems, scored on whether the final answer is equivalent to the reference."""

    def __init__(self, config: MathConfig) -> None:
        from envserver.tasksets._answers import equivalence  # here, since it needs an extra

        super().__init__(config)
        equivalence.warm_up()
        self._is_correct, self._check_gold = equivalence.is_correct, equivalence.GoldChecker()

    def load_tasks(self) -> Sequence[MathTask]:
        return tasks_from_rows(self.config, self._task, self.config.columns("problem"), self._check)

    def _task(self, row: Row) -> MathTask:
        prompt = instructed(self.config.question(row, "problem")[0], self.config.instruction)
        info = {column: row[column] for column in ("subject", "level") if column in row}
        return MathTask(prompt=prompt, system_prompt=self.config.system_prompt, answer=_gold(row), info=info)

    def _check(self, task: MathTask) -> None:
        check_row(task)
        self._check_gold(task.answer)

    def gold_reply(self, task: MathTask) -> str:
        return "<think></think>" + in_form(task.answer, self.config.required_form(task, "box") or "box")

    @reward(timeout=SECONDS_TO_COMPARE, on_timeout=0.0)
    def correct(self, task: MathTask, rollout: Rollout) -> bool:
        check_row(task)  # large data is not checked at start-up
        form = self.config.required_form(task, "box")
        return self._is_correct(conclusion(rollout, self.config), task.answer, text_of(task.prompt), form)


def _gold(row: Row) -> str:
    column = first_column(row, ANSWER_COLUMNS) or "answer"
    is_given = row.get("answer") not in (None, "")
    if not is_given and isinstance(row.get("solution"), str) and (boxes := boxed(row["solution"])):
        return ", ".join(dict.fromkeys(boxes))
    if column == "solution" or (column == "answer" and not is_given and "solution" in row):
        return ""  # MATH has a few rows whose box is empty, which the check of gold answers leaves out
    answer = read_answer(row, column)
    return ", ".join(boxed(answer) or [answer])
