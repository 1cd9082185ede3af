"""What the tasksets with a final answer share: their options, and the checks of a row that every grader needs."""

import re

from envserver import Row, Task
from envserver.tasksets._answers.reader import Form, asked_form
from envserver.tasksets._shared.layouts import (
    ANSWER_COLUMNS,
    QUESTION_COLUMNS,
    Messages,
    filled,
    first_column,
    read_question,
    text_of,
)
from envserver.tasksets._shared.replies import AnswerConfig

_SPREADSHEET_ERROR = re.compile(r"#(?:DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!|SPILL!|CALC!|ERROR!|##+)|Err:\d{3}")
_TRAINERS_PROMPTS = ("responses_create_params.input", "prompt")
_TRAINERS_ANSWERS = ("expected_answer", "reward_model")
_TOTAL = re.compile(r"(?i)(?:grand |sub)?totals?:?(?:\n\n[^\n]*)?")


class GradedConfig(AnswerConfig):
    strict: bool = False
    """Take an answer only in the form that the prompt asks for, such as a box."""
    prompt_template: str | None = None
    """Builds each question from columns, as in "{context} {question}"."""

    def required_form(self, task: Task, default: Form) -> Form | None:
        return asked_form(f"{task.system_prompt}\n{text_of(task.prompt)}", default) if self.strict else None

    def columns(self, question: str) -> list[tuple[str, ...]]:
        """List the columns that a row needs, for a taskset whose own name for the first is `question`."""
        return [ANSWER_COLUMNS] if self.prompt_template else [(question, *QUESTION_COLUMNS), ANSWER_COLUMNS]

    def question(self, row: Row, column: str) -> tuple[str | Messages, str | None]:
        """Return a row's question and its reference reply. Without `column`, the usual names are tried."""
        if self.prompt_template:
            return filled(self.prompt_template, row), None
        names: tuple[str, ...] = (column, *QUESTION_COLUMNS)
        is_default = column in ("question", "problem") and getattr(self, "answer_column", "answer") not in row
        if is_default and first_column(row, _TRAINERS_ANSWERS):
            names = (*_TRAINERS_PROMPTS, *names)  # what the trainer would send, rather than the bare question
        return read_question(row, first_column(row, names) or column)


def instructed(question: str | Messages, instruction: str) -> str | Messages:
    """Add the instruction to a question that is text. A conversation is sent as it is."""
    return f"{question}\n\n{instruction}".strip() if isinstance(question, str) else question


def check_row(task: Task) -> None:
    """Raise ValueError for what a spreadsheet leaves among its rows, and for a conversation that asks nothing."""
    if _SPREADSHEET_ERROR.fullmatch(task.answer):
        raise ValueError(f"the answer {task.answer!r} is a spreadsheet's error")
    if isinstance(task.prompt, str) and _TOTAL.fullmatch(task.prompt):
        raise ValueError("this is a row of totals, not a question")
    if isinstance(task.prompt, list) and not any(message.get("content") for message in task.prompt):
        raise ValueError("the question's messages are empty")
