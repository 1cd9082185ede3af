"""Serves any table of questions and answers as a taskset."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Literal

from envserver import Rollout, Row, Task, Taskset, reward, tasks_from_rows
from envserver.tasksets import math
from envserver.tasksets._answers.numbers import final_number, gold_number
from envserver.tasksets._shared.replies import LONGEST_ANSWER, AnswerConfig, conclusion, stated

_INSTRUCTIONS = {
    "exact": "End with a line of the form `Answer: ...`.",
    "number": "End with a line of the form `Answer: NUMBER`.",
    "math": math.INSTRUCTION,
}


class DatasetTask(Task):
    answer: str


class DatasetConfig(AnswerConfig):
    question_column: str = "question"
    """Holds the question as text, or as a list of chat messages."""
    answer_column: str = "answer"
    """Holds the right answer."""
    info_columns: tuple[str, ...] = ()
    """Come back in each rollout's `info`."""
    grader: Literal["exact", "number", "math"] = "exact"
    """Compares the final answer as text, as one exact number, or as mathematics."""
    instruction: str | None = None
    """Added after every question that is text. By default it asks for the form that the grader reads best."""


class Dataset(Taskset[DatasetTask, DatasetConfig]):
    """Any hub data set or local file, by naming its columns and a grader."""

    def __init__(self, config: DatasetConfig) -> None:
        super().__init__(config)
        if config.grader == "math":
            from envserver.tasksets._answers import equivalence

            equivalence.warm_up()
            self._is_equivalent = equivalence.is_correct
        setattr(self, "correct" if config.grader == "math" else "equivalent", None)  # drops the reward not in use

    def load_tasks(self) -> Sequence[DatasetTask]:
        columns = (self.config.question_column, self.config.answer_column, *self.config.info_columns)
        return tasks_from_rows(self.config, self._task, columns)

    def _task(self, row: Row) -> DatasetTask:
        config = self.config
        prompt, answer = row[config.question_column], row.text(config.answer_column)
        if not (prompt and isinstance(prompt, list)):
            instruction = _INSTRUCTIONS[config.grader] if config.instruction is None else config.instruction
            prompt = f"{row.text(config.question_column)}\n\n{instruction}".strip()
        if config.grader == "number":
            answer = answer.rpartition("####")[2].strip()
            gold_number(answer)
        info = {column: row[column] for column in config.info_columns}
        return DatasetTask(prompt=prompt, system_prompt=config.system_prompt, answer=answer, info=info)

    def gold_reply(self, task: DatasetTask) -> str:
        form = {"exact": "{}", "number": "#### {}", "math": "\\boxed{{{}}}"}[self.config.grader]
        return "<think></think>" + form.format(task.answer)

    @reward
    async def correct(self, task: DatasetTask, rollout: Rollout) -> bool:
        reply = conclusion(rollout, self.config)
        if self.config.grader == "number":
            return final_number(reply) == gold_number(task.answer)
        gold, longest = _comparable(task.answer), len(task.answer) + LONGEST_ANSWER
        return any(
            answers and all(len(answer) <= longest and _comparable(answer) == gold for answer in answers)
            for answers in ([reply], stated(reply))
        )

    @reward(timeout=math.SECONDS_TO_COMPARE, on_timeout=0.0)
    def equivalent(self, task: DatasetTask, rollout: Rollout) -> bool:
        problem = str(task.prompt[-1].get("content") if isinstance(task.prompt, list) else task.prompt)
        return self._is_equivalent(conclusion(rollout, self.config), task.answer, problem)


def _comparable(answer: str) -> str:
    """Normalise an answer: drop letter case, spacing, a closing full stop, and quotes or emphasis around it."""
    text = " ".join(unicodedata.normalize("NFC", answer).casefold().split())
    while wrapped := re.fullmatch(r"(\*\*|[`\"])(.+)\1\.?|\\text\{(.+)\}|\((\w)\)\.?", text):
        text = wrapped[wrapped.lastindex or 0]
    return text.removesuffix(".") or text
