"""Competition mathematics whose answer is a number or a formula."""

from collections.abc import Sequence

from envserver import Rollout, Row, Task, Taskset, reward, tasks_from_rows
from envserver.tasksets._shared.replies import AnswerConfig, boxed, conclusion

INSTRUCTION = "Solve this step by step, and put the final answer in \\boxed{}."
SECONDS_TO_COMPARE = 5.0


class MathTask(Task):
    answer: str


class MathConfig(AnswerConfig):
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
        self._is_correct = equivalence.is_correct

    def load_tasks(self) -> Sequence[MathTask]:
        return tasks_from_rows(self.config, self._task, columns=("problem",))

    def _task(self, row: Row) -> MathTask:
        prompt = f"{row.text('problem')}\n\n{self.config.instruction}".strip()
        info = {column: row[column] for column in ("subject", "level") if column in row}
        return MathTask(prompt=prompt, system_prompt=self.config.system_prompt, answer=_gold(row), info=info)

    def gold_reply(self, task: MathTask) -> str:
        return f"<think></think>\\boxed{{{task.answer}}}"

    @reward(timeout=SECONDS_TO_COMPARE, on_timeout=0.0)
    def correct(self, task: MathTask, rollout: Rollout) -> bool:
        return self._is_correct(conclusion(rollout, self.config), task.answer, str(task.prompt))


def _gold(row: Row) -> str:
    if row.get("answer") not in (None, "") or "solution" not in row:
        answer = row.text("answer")
        return ", ".join(boxed(answer) or [answer])
    # MATH has a few rows whose box is empty. They keep their ids, and scoring one is an error.
    return ", ".join(dict.fromkeys(boxed(row.text("solution"))))
