"""Finds the part of a reply that states its answer. Everything here takes linear time."""

import re
from itertools import islice

from envserver import DataConfig, Rollout, TasksetConfig

MOST_MARKERS = 100
"""A reply that marks an answer more often than this gives none."""
LONGEST_ANSWER = 1000

_REASONING_TAG = re.compile(r"<(/?)(?:think|thinking|thought|reasoning|seed:think)>|\[/?(?-i:THINK)\]", re.I)
_END_OF_TURN = re.compile(r"(?:<\|\w{1,30}\|>|</s>|<end_of_turn>)(?![\"'])")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_BOX = re.compile(r"\\(?:boxed|fbox)\s?\{")
_NUMBER_START = r"-?(?:\d|\\[dt]?frac|\\sqrt|\\pi)"
_BARE_BOX = re.compile(rf"\\boxed ({_NUMBER_START}(?:(?![.,]? [A-Za-z]{{2}}|\.\s)[^\n$\\]|\\[^)\]])*+)")
_OR_ANOTHER = re.compile(
    r"(?:[\s$,(]|\\[)\]]|\\text\{)*(?:or|maybe)\b(?:[\s$}]|maybe|\\\()*"
    rf"({_NUMBER_START}(?:[^\n$()\\]|\\[^)\]]|\([^()]*\))*)"
)
_AFTER_ANSWER = (
    r"answer\**+(?::| is\b:?|(?<=final answer)$|(?<=final answer\*\*)$)(?:\*\*(?=\s))?\s{0,8}+(?!the final answer)"
    r"(\$\$[^$]{1,1000}+\$\$|\\\[(?:[^\\]|\\[^][]){1,1000}+\\\]|.+)"
)
_STATEMENTS = [
    re.compile(pattern, re.IGNORECASE | re.MULTILINE)
    for pattern in (r"<answer>([^<]*+)</answer>", f"final {_AFTER_ANSWER}", _AFTER_ANSWER, r"^####(.++)\s*+\Z")
]


class ReplyConfig(TasksetConfig):
    template_opens_reasoning: bool | None = None
    """True if the chat template ends in `<think>`. Unset, that is assumed only of a reply that was cut off."""


class AnswerConfig(ReplyConfig, DataConfig):
    system_prompt: str | None = None
    """Sent before every question."""


def conclusion(rollout: Rollout, config: ReplyConfig) -> str:
    """The reply without its reasoning, which the chat template may have opened."""
    return outside_reasoning(rollout.reply, _began_in_reasoning(rollout, config))


def outside_reasoning(reply: str, begins_inside: bool = False) -> str:
    """Empty when the reasoning never ends."""
    outside, start = [], 0
    opened: str | None = None
    for tag in _REASONING_TAG.finditer(reply):
        name = tag[0].lower().replace("/", "")
        if "/" not in tag[0]:
            if opened is None:
                outside.append(reply[start : tag.start()])
                opened = name
        elif opened in (None, name):
            if opened is None:  # the template opened it
                outside.clear()
            opened, start = None, tag.end()
    if opened or (start == 0 and begins_inside):
        return ""
    return _END_OF_TURN.sub("", "\n".join([*outside, reply[start:]]))


def _began_in_reasoning(rollout: Rollout, config: ReplyConfig) -> bool:
    was_cut = rollout.is_truncated and rollout.stop_condition != "completed"  # an agent may go on after a cut
    opens = was_cut if config.template_opens_reasoning is None else config.template_opens_reasoning
    # An engine with a reasoning parser takes the block out of the reply, and leaves no reply until it is closed.
    return opens and not (rollout.messages and rollout.messages[-1].get("reasoning_content"))


def braced(text: str, start: int, longest: int) -> str | None:
    """What the brace just before `start` encloses. None if it is not closed within `longest` characters."""
    depth = 1
    for brace in _BRACE.finditer(text, start, start + longest):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[start : brace.start()]
    return None


def with_box_braces(text: str) -> str:
    """Makes `\\boxed 5` into `\\boxed{5}`. Such a box ends where its formula does."""
    return _BARE_BOX.sub(r"\\boxed{\1}", text)


def boxed(text: str) -> list[str]:
    """The content of each outermost box. Nothing if one is never closed."""
    return [content for content, _ in _boxes(text) or []]


def _boxes(text: str) -> list[tuple[str, str | None]] | None:
    """Each box's content, and the number that is offered after it with `or`. None if they cannot be read."""
    text, found, end = with_box_braces(text), [], 0
    for count, box in enumerate(_BOX.finditer(text)):
        if box.start() < end:
            continue
        content = braced(text, box.end(), LONGEST_ANSWER)
        if content is None or count >= MOST_MARKERS:
            return None
        end = box.end() + len(content) + 1
        offer = _OR_ANOTHER.match(text, end, end + 100)
        if content.strip(" ."):  # an empty one quotes the instruction
            found.append((content.strip(), offer[1].strip() if offer else None))
    return found


def last_stated(text: str) -> str:
    """The last answer that it marks, or else the whole of it. Empty if a box is offered as one of two answers."""
    is_hedged = any(offer for _, offer in _boxes(text) or [])
    return "" if is_hedged else (stated(text) or [text])[-1].strip()


def stated(text: str) -> list[str]:
    """What the first kind of marker that it uses gives: boxes, `<answer>`, `Final answer:`, `Answer:` or `####`."""
    if (boxes := _boxes(text)) != []:
        return [answer for box in boxes or [] for answer in box if answer] or [""]
    for pattern in _STATEMENTS:
        if found := [statement[1].strip() for statement in islice(pattern.finditer(text), MOST_MARKERS + 1)]:
            return found if len(found) <= MOST_MARKERS else [""]
    return []
