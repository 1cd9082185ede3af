"""Compares a final answer with the gold answer as text, or as the letter of an option."""

import re
import string
import unicodedata
from collections.abc import Sequence

from envserver.tasksets._answers.reader import LONGEST_ANSWER, Form, final_answers

LETTERS = string.ascii_uppercase

_WRAPPED = re.compile(
    r"(\*\*|__|[*`\"$])(.+)\1\.?|\\(?:text|math)[a-z]{0,2}\{([^{}]+)\}\.?"
    r"|\\\((.+)\\\)\.?|\((\w)\)\.?|([^*]+)\*\*\.?|\"(.+)\" ?\}"
)
_AFTERWORD = re.compile(r",? (?:because|since) .*|(?<=[a-z])!$")
_MARKUP = re.compile(r"\\(?:text|math)[a-z]{0,2}|\\[(), ]|[*_`$\"{}]")
_LETTER = re.compile(
    r"(?i:(?:option|choice|letter) )?(?:[(\[] ?([A-Za-z]) ?[)\]]|([A-Za-z])$"
    r"|([A-Z])(?=[.):,]| [-\u2013\u2014(]| (?:is|because|since)\b))"
    r"[ .):,\u2013\u2014-]*(.*)"
)
_ANOTHER_LETTER = re.compile(
    r"^(?:and |[/&+] ?)?[(\[]?[A-Z](?:[.):,\]]|$| (?:and|or)\b)|\b(?:or|maybe|be) (?:option )?\(?[A-Z]\b"
    r"|(?<!\S)\(?[A-Z]\)(?!.* (?:wrong|incorrect))|^is (?:not|wrong|incorrect)\b"
)


def is_same_text(reply: str, gold: str, form: Form | None = None) -> bool:
    """Whether the whole reply, or its final answer, is `gold`. A gold answer of one letter is read as an option's."""
    wanted = _comparable(gold)
    if not form and len(reply) <= len(gold) + LONGEST_ANSWER and _comparable(reply) == wanted:
        return True
    if len(gold) == 1 and gold in LETTERS[:10]:
        return chosen_letter(reply, (), form) == gold
    answers = final_answers(reply, form, whole_lines=bool(re.search(r"[.!?,]\s", gold)))
    if not _AFTERWORD.search(gold):
        answers = [_AFTERWORD.sub("", answer) for answer in answers]
    return bool(answers) and all(answer and _comparable(answer) == wanted for answer in answers)


def chosen_letter(reply: str, options: Sequence[str], form: Form | None = None) -> str | None:
    """Return the letter of the one option that a reply picks, by its letter, its text or both."""
    answers = final_answers(reply, form) or [reply.strip()[: LONGEST_ANSWER + 1]]
    picks = {answer: _letter(answer, options) for answer in answers}
    # In "The answer is 11.5, so Answer: B", the number is working.
    letters = {
        letter for answer, letter in picks.items() if letter or not re.match(r"[-$\\(]*(?:\d|frac|sqrt)", answer)
    }
    return letters.pop() if len(letters) == 1 else None


def _letter(answer: str, options: Sequence[str]) -> str | None:
    if len(answer) > LONGEST_ANSWER:
        return None
    if not (named := _LETTER.fullmatch(_bare(answer))):
        return _by_text(answer, options)
    letter, rest = (named[1] or named[2] or named[3]).upper(), named[4]
    if letter in (matching := _with_text(rest, options)):
        return letter
    return None if matching or _ANOTHER_LETTER.search(rest) else letter


def _by_text(answer: str, options: Sequence[str]) -> str | None:
    matching = _with_text(answer, options)
    return matching[0] if len(matching) == 1 else None


def _with_text(text: str, options: Sequence[str]) -> list[str]:
    wanted = _bare(text).casefold()
    return [
        letter
        for letter, option in zip(LETTERS, options, strict=False)
        if wanted and _bare(option).casefold() == wanted
    ]


def _bare(text: str) -> str:
    return " ".join(_MARKUP.sub(" ", text).split()).rstrip(" .")


def _comparable(answer: str) -> str:
    """Normalise an answer: drop letter case, spacing, a closing full stop, and quotes or emphasis around it."""
    text = " ".join(unicodedata.normalize("NFC", answer).casefold().split())
    while wrapped := _WRAPPED.fullmatch(text):
        text = wrapped[wrapped.lastindex or 0].strip()
    return text.removesuffix(".") or text
