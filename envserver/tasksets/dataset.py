"""Serves any table of questions and answers as a taskset."""

import contextlib
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar, Literal

from pydantic import field_validator

from envserver import ConfigError, Rollout, Row, Task, Taskset, reward, tasks_from_rows
from envserver.tasksets import math
from envserver.tasksets._answers.graded import GradedConfig, check_row, instructed
from envserver.tasksets._answers.numbers import check_decimal_marks, final_number, gold_number, numeral
from envserver.tasksets._answers.reader import Form, boxed, in_form, only_answer
from envserver.tasksets._answers.text import LETTERS, chosen_letter, is_same_text
from envserver.tasksets._shared import layouts
from envserver.tasksets._shared.layouts import Messages, first_column, text_of
from envserver.tasksets._shared.replies import conclusion, outside_reasoning

Grader = Literal["exact", "number", "math", "choice"]

_INSTRUCTIONS = {
    "exact": "End with a line of the form `Answer: ...`.",
    "number": "End with a line of the form `Answer: NUMBER`.",
    "math": math.INSTRUCTION,
    "choice": "End with a line of the form `Answer: LETTER`.",
}
_SAMPLED_TASKS = 100


class DatasetTask(Task):
    answer: str
    default_grader: ClassVar[Grader] = "exact"
    """The grader for such a task, if the options name none."""


class _FormulaTask(DatasetTask):
    default_grader = "math"


class _ChoiceTask(DatasetTask):
    default_grader = "choice"
    options: tuple[str, ...]


class DatasetConfig(GradedConfig):
    question_column: str = "question"
    """Holds the question as text, or as a list of chat messages. By default, other usual names are tried too."""
    answer_column: str = "answer"
    """Holds the right answer. By default, other usual names are tried too."""
    options_column: str | None = None
    """Holds a multiple-choice question's options. By default `options`, `choices`, or the columns A, B and so on."""
    info_columns: tuple[str, ...] = ()
    """Come back in each rollout's `info`."""
    grader: Grader | None = None
    """Compares the answer as text, as one number, as mathematics or as an option. By default, the layout decides."""
    instruction: str | None = None
    """Added after every question that is text. By default it asks for the form that the grader reads best."""

    @field_validator("grader", mode="before")
    @classmethod
    def _in_lower_case(cls, grader: Any) -> Any:
        return grader.strip().lower() if isinstance(grader, str) else grader


class Dataset(Taskset[DatasetTask, DatasetConfig]):
    """Any hub data set or local file of questions and answers."""

    def __init__(self, config: DatasetConfig) -> None:
        super().__init__(config)
        self._uses_math = config.grader == "math"
        if config.grader is None:
            with contextlib.suppress(ConfigError):  # load_tasks raises it
                self._uses_math = any(isinstance(task, _FormulaTask) for task in self._tasks[:_SAMPLED_TASKS])
        if self._uses_math:
            _equivalence().warm_up()
        setattr(self, "correct" if self._uses_math else "equivalent", None)  # drops the reward not in use

    def load_tasks(self) -> Sequence[DatasetTask]:
        return self._tasks

    @cached_property
    def _tasks(self) -> Sequence[DatasetTask]:
        config = self.config
        answers: tuple[str, ...]
        answers = (config.answer_column,) if config.answer_column != "answer" else layouts.ANSWER_COLUMNS
        questions = (config.question_column,) if config.question_column != "question" else layouts.QUESTION_COLUMNS
        if config.answer_column == "answer":  # a conversation may end with it
            answers += layouts.CONVERSATION_COLUMNS
        columns = [questions, answers][bool(config.prompt_template) :]
        named = [*filter(None, [config.options_column]), *config.info_columns]
        tasks = tasks_from_rows(config, self._task, [*columns, *named], self._check)
        if isinstance(tasks, list):  # large data is not read at start-up
            check_decimal_marks((task.answer for task in tasks if self._grader_of(task) == "number"), config.data)
            _check_first_index([task for task in tasks if isinstance(task, _ChoiceTask)], config.data)
        return tasks

    def _task(self, row: Row) -> DatasetTask:
        config = self.config
        question, reference = config.question(row, config.question_column)
        column = first_column(row, (config.answer_column, *layouts.ANSWER_COLUMNS))
        if not column and not reference:
            raise ValueError("there is no column 'answer', and the conversation does not end with a reference reply")
        answer = layouts.read_answer(row, column) if column else only_answer(outside_reasoning(reference or ""))
        if column == "solution" != config.answer_column:
            answer = ", ".join(dict.fromkeys(boxed(answer))) or only_answer(answer)
        if config.grader == "number":
            answer = answer.rpartition("####")[2].strip()
        kind: type[DatasetTask] = DatasetTask
        fields: dict[str, Any] = {"info": {name: row[name] for name in config.info_columns}}
        options = {} if config.grader in ("number", "math") else layouts.read_options(row, config.options_column)
        is_index = type(row.get(column or "")) is int and not layouts.lists_numbers(row, config.options_column)
        if options and (letter := layouts.option_letter(options, answer, is_index)):
            if (
                (asked := _with_options(question, options)) != question
                or letter != answer
                or column != config.answer_column
            ):
                kind, question, answer, fields["options"] = _ChoiceTask, asked, letter, tuple(options.values())
        elif column != config.answer_column and re.search(r"[\d\\^=]", answer):
            kind = _FormulaTask
        instruction = (
            _INSTRUCTIONS[config.grader or kind.default_grader] if config.instruction is None else config.instruction
        )
        return kind(
            prompt=instructed(question, instruction), system_prompt=config.system_prompt, answer=answer, **fields
        )

    def _check(self, task: DatasetTask) -> None:
        check_row(task)
        grader = self._grader_of(task)
        if not task.answer:
            raise ValueError("the reference reply gives no one answer")
        if grader == "number":
            gold_number(task.answer)
        elif grader == "math":
            self._check_formula(task.answer)
        elif grader == "choice":
            _gold_letter(task)

    @cached_property
    def _check_formula(self) -> Any:
        return _equivalence().GoldChecker()

    def _grader_of(self, task: DatasetTask) -> Grader:
        if isinstance(task, _ChoiceTask):
            return "choice"
        is_a_whole_float = task.default_grader == "exact" and re.fullmatch(r"-?\d+\.0", task.answer)  # 51 is right
        return self.config.grader or ("number" if is_a_whole_float else task.default_grader)

    def _form(self, task: DatasetTask) -> Form | None:
        return self.config.required_form(task, "box" if self._grader_of(task) == "math" else "label")

    def gold_reply(self, task: DatasetTask) -> str:
        grader, form = self._grader_of(task), self._form(task)
        answer = numeral(task.answer) if grader == "number" else task.answer
        if grader == "math":
            answer, form = ", ".join(boxed(answer)) or answer, form or "box"
        return "<think></think>" + (in_form(answer, form or "label") if form or grader != "exact" else answer)

    @reward
    async def correct(self, task: DatasetTask, rollout: Rollout) -> bool:
        return self._is_right(task, conclusion(rollout, self.config))

    @reward(timeout=math.SECONDS_TO_COMPARE, on_timeout=0.0)
    def equivalent(self, task: DatasetTask, rollout: Rollout) -> bool:
        return self._is_right(task, conclusion(rollout, self.config))

    def _is_right(self, task: DatasetTask, reply: str) -> bool:
        check_row(task)  # large data is not checked at start-up
        grader, form = self._grader_of(task), self._form(task)
        if grader == "number":
            return final_number(reply, form, text_of(task.prompt)) == gold_number(task.answer)
        if grader == "choice":
            return chosen_letter(reply, getattr(task, "options", ()), form) == _gold_letter(task)
        if grader == "math" and self._uses_math:
            return bool(_equivalence().is_correct(reply, task.answer, text_of(task.prompt), form))
        return is_same_text(reply, task.answer, form)


def _equivalence() -> Any:
    from envserver.tasksets._answers import equivalence  # here, since it needs an extra

    return equivalence


def _gold_letter(task: DatasetTask) -> str:
    if letter := chosen_letter(task.answer, ()):
        return letter
    raise ValueError(f"the answer {task.answer[:60]!r} does not name one option; give its letter, or its index from 0")


def _check_first_index(tasks: list[_ChoiceTask], data: str) -> None:
    """Refuse answers that count the options from 1. Only the last option's rows are bad, and the rest are one off."""
    past_the_end = next((task.answer for task in tasks if task.answer == str(len(task.options))), None)
    if past_the_end and all(task.answer != "A" for task in tasks):
        raise ConfigError(
            f"{data}: an answer is {past_the_end} and none is 0, so they seem to count the options from 1; "
            "give each one's letter, or its index from 0"
        )


def _with_options(question: str | Messages, options: dict[str, str]) -> str | Messages:
    """List the options under a question, unless it lists them itself."""
    written = text_of(question)
    lettered = dict(zip(LETTERS, options.values(), strict=False))
    if all(re.search(rf"\b{letter}\W{{1,4}}{re.escape(text[:40])}", written) for letter, text in lettered.items()):
        return question
    listed = "\n".join(f"{letter}. {text}" for letter, text in lettered.items())
    if isinstance(question, str):
        return f"{question}\n\n{listed}"
    content = question[-1].get("content") or ""
    joined = f"{content}\n\n{listed}" if isinstance(content, str) else [*content, {"type": "text", "text": listed}]
    return [*question[:-1], question[-1] | {"content": joined}]
