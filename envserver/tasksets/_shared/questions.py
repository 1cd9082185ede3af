"""Grades short answers to factual questions."""

import re
import unicodedata

from envserver import Judge, Rollout, Task
from envserver.tasksets._answers.reader import LONGEST_ANSWER, only_answer
from envserver.tasksets._shared.replies import AnswerConfig, conclusion

INSTRUCTION = "End with a line of the form `Answer: ...`, which holds the answer alone."

_FOR_THE_JUDGE = "Does the answer mean the same as the reference? One that offers several possibilities does not."
_IDLE_MARK = re.compile(r"(?<=[^\W\d])[.'\u2019]|(?<=\d),(?=\d{3}\b)|\\text\b|[\u0300-\u036f\ufe0f]")
_WORD = re.compile(r"(?:(?<!\w)-)?\d+(?:\.\d+)*|[^\W\d_]+[+#]*|(?P<sign>\S)")


class Question(Task):
    question: str
    answer: str


class QuestionConfig(AnswerConfig):
    judge: Judge | None = None
    """A model to ask about an answer whose words differ from the reference's. Unset, such an answer is wrong."""


async def is_answered(task: Question, rollout: Rollout, config: QuestionConfig) -> bool:
    """Return True if the whole of the reply's last answer is right, so that listing candidates does not pay."""
    answer = only_answer(conclusion(rollout, config))
    if not answer or len(answer) > len(task.answer) + LONGEST_ANSWER:
        return False
    if _words(answer) == _words(task.answer):
        return True
    material = {"question": task.question, "reference": task.answer, "answer": answer}
    return config.judge is not None and await config.judge.score(rollout, _FOR_THE_JUDGE, material) == 1


def _words(text: str) -> list[str]:
    """Normalise text: drop letter case, accents, punctuation and a leading `the`.

    C stays different from C++, and 3.5 from 35 and -3.5.
    """
    plain = _IDLE_MARK.sub("", unicodedata.normalize("NFKD", text).casefold().replace("\u2212", "-"))
    # The vowels of Hindi and Thai, and the voicing of kana, are marks, which `\w` does not match.
    words = [word[0] for word in _WORD.finditer(plain) if not word["sign"] or unicodedata.category(word[0])[0] == "M"]
    return words[1:] if words[1:] and words[0] == "the" else words or [text]
