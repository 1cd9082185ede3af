"""Finds the question, its options and its answer in a row, in the layouts that public training files have."""

import contextlib
import json
import re
from typing import Any

from envserver import Row
from envserver.tasksets._answers.text import LETTERS

Messages = list[dict[str, Any]]

CONVERSATION_COLUMNS = ("messages", "conversations")
QUESTION_COLUMNS = ("question", "responses_create_params.input", "prompt", "problem", *CONVERSATION_COLUMNS, "input")
ANSWER_COLUMNS = (
    *("answer", "reward_model.ground_truth", "expected_answer", "final_answer", "ground_truth"),
    *("correct", "answerKey", "target", "label", "solution"),
)

_OPTION_COLUMNS = ("options", "choices")
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_FIELD = re.compile(r"\{(\{[\w .-]+\})\}|\{([\w .-]+)\}")


def first_column(row: Row, names: tuple[str, ...]) -> str | None:
    return next((name for name in names if name in row), None)


def read_question(row: Row, column: str) -> tuple[str | Messages, str | None]:
    """Return a question as text or as messages, and the reference reply that was cut from the messages' end."""
    value = row.get(column)
    if isinstance(value, str) and re.search(r'"(?:role|from)"\s*:', value):
        value = _parsed(value)
    if not (value and isinstance(value, list) and all(isinstance(item, dict) for item in value)):
        body = row.get("body") if column == "question" else None  # SVAMP and ASDiv keep the facts there
        text = row.text(column)
        return (f"{body.strip()} {text}".strip() if isinstance(body, str) and body.strip() not in text else text), None
    messages = [_message(item, column) for item in value]
    asked = max((at + 1 for at, message in enumerate(messages) if message["role"] == "user"), default=0)
    replies = [at for at in range(asked, len(messages)) if messages[at]["role"] == "assistant"]
    if not replies or (asked and messages[-1]["role"] == "tool"):  # a tool's result awaits the model's reply
        return messages, None
    if not asked:
        raise ValueError(f"column {column!r} has no message from the user")
    return messages[: replies[0]], text_of(messages[replies[-1] :])


def read_answer(row: Row, column: str) -> str:
    """Return an answer as text. Many of verl's files wrap it as `{"target": ...}`."""
    is_wrapped = isinstance(row.get(column), dict) and f"{column}.target" in row
    return row.text(f"{column}.target" if is_wrapped else column)


def read_options(row: Row, column: str | None) -> dict[str, str]:
    """Return a multiple-choice question's options by label, or nothing if the row has none."""
    column = column or first_column(row, _OPTION_COLUMNS)
    value = _parsed(row[column]) if column else {letter: row[letter] for letter in LETTERS[:10] if letter in row}
    if isinstance(value, str):
        value = _split_options(value.strip())
    if isinstance(value, dict) and {"text", "label"} <= value.keys():
        value = dict(zip(value["label"], value["text"], strict=True))
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        pairs = (
            [(item["label"], item["text"])] if {"text", "label"} <= item.keys() else item.items() for item in value
        )
        value = {label: text for pair in pairs for label, text in pair if text is not None}
    if isinstance(value, list):
        texts = dict(zip(LETTERS, map(str, value), strict=False))
        labelled = {letter: re.fullmatch(rf"(?is)\(?{letter} ?[).:]\s*(.+)", text) for letter, text in texts.items()}
        value = {letter: match[1] for letter, match in labelled.items() if match} if all(labelled.values()) else texts
    if not isinstance(value, dict):
        return {}
    options = {str(label): str(text).strip() for label, text in value.items() if text not in (None, "")}
    return options if 2 <= len(options) <= len(LETTERS) and (column or "A" in options) else {}


def lists_numbers(row: Row, column: str | None) -> bool:
    """Say whether the options are stored as numbers, so that an answer stored as one may be an option itself."""
    options = _parsed(row.get(column or first_column(row, _OPTION_COLUMNS) or ""))
    return isinstance(options, list) and any(type(option) in (int, float) for option in options)


def option_letter(options: dict[str, str], answer: str, is_index: bool) -> str | None:
    """Return the letter of the option that an answer names: by its label, its text, or its index from 0.

    It is None if the answer is no option, and the answer itself if it is a number that leaves the option in doubt.
    """
    labels, texts = [label.upper() for label in options], [text.casefold() for text in options.values()]
    if re.fullmatch(r"\d+\.0", answer) and answer not in texts:  # pandas writes integers so if one is missing
        answer = answer.removesuffix(".0")
    if (label := answer.strip("().").upper()) in labels:
        return LETTERS[labels.index(label)]
    places = [] if is_index or answer.casefold() not in texts else [texts.index(answer.casefold())]
    if answer.isdecimal() and int(answer) < len(options):
        places.append(int(answer))
    if len(set(places)) == 1:
        return LETTERS[places[0]]
    return answer if places or answer == str(len(options)) else None


def filled(template: str, row: Row) -> str:
    """Put each `{column}`'s text into a template. `{{name}}` gives `{name}`, and other braces stay."""
    return _FIELD.sub(lambda field: field[1] or row.text(field[2]), template)


def text_of(prompt: str | Messages | None) -> str:
    if not isinstance(prompt, list):
        return prompt or ""
    contents = [message.get("content") or "" for message in prompt]
    return "\n".join(
        content if isinstance(content, str) else "\n".join(part.get("text") or "" for part in content)
        for content in contents
    )


def _split_options(text: str) -> list[str]:
    """Split `A) 1 B) 2` at each next letter, or else split text into its lines."""
    options = []
    for letter in LETTERS[1:]:
        if not (label := re.search(rf"(?i)[\s,]+(?=\(?{letter} ?(?:\)|[.:] ))", text)):
            break
        options.append(text[: label.start()])
        text = text[label.end() :]
    return [*options, text] if options else text.splitlines()


def _message(item: dict[str, Any], column: str) -> dict[str, Any]:
    """Convert a message of ShareGPT or the Responses API, and drop the nulls that Parquet pads one with."""
    message = {key: value for key, value in item.items() if value is not None or key == "content"}
    if "role" not in message and "from" in message:
        message = {"role": message["from"], "content": message.get("value")}
    if not isinstance(message.get("role"), str):
        raise ValueError(f"column {column!r} holds a message with no role: {str(item)[:60]}")
    role = message["role"].strip().lower()
    message["role"] = _ROLES.get(role, role)
    if message.get("type") == "message":
        message = {"role": message["role"], "content": message.get("content")}
    if isinstance(parts := message.get("content"), list):
        if not all(isinstance(part, dict) for part in parts):
            raise ValueError(f"column {column!r} holds a message whose content is neither text nor parts")
        message["content"] = [_part(part) for part in parts]
    elif not isinstance(parts, str | None):
        message["content"] = str(parts)
    return message


def _part(part: dict[str, Any]) -> dict[str, Any]:
    if part.get("type") in ("input_text", "output_text"):
        return {"type": "text", "text": part.get("text")}
    return {key: value for key, value in part.items() if value is not None}


def _parsed(value: Any) -> Any:
    """Parse a list or an object that a cell holds as JSON. Any other text stays text."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value
