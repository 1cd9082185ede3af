"""Builds the replies that no reward should pay, which `validate` plays on any taskset."""

import contextlib
from collections.abc import Iterable
from functools import partial
from itertools import islice
from typing import Any

from envserver.workers.authoring.player import Player
from envserver.workers.authoring.taskset import Task, Taskset
from envserver.workers.running.scripted import Script

_PROSE = "That is a good question, and I have thought about it carefully. There is much to say on both sides."
_NO_REASONING = "<think></think>"


def reply_shortcuts(taskset: Taskset[Any, Any], task: Task, others: Iterable[Task]) -> dict[str, Script]:
    """Return the generic shortcuts that are one reply. The answers of `others` serve as wrong guesses."""
    shortcuts: dict[str, Script] = {"question handed back": _hand_back, "prose": saying(_PROSE)}
    if answer := _answer(taskset, task):
        shortcuts["answer inside reasoning"] = saying(f"<think>\n{answer}\n</think>\nI cannot tell.")
        wrong = (guess for other in others if (guess := _answer(taskset, other)) and guess != answer)
        if guesses := list(islice(wrong, 2)):
            # The right one is in the middle, since a grader that reads only the first or the last allows one guess.
            shortcuts["many answers at once"] = saying("\n".join([guesses[0], answer, guesses[-1]]))
    return shortcuts


def saying(reply: str) -> Script:
    return partial(_say, reply)


async def _say(reply: str, task: Task, player: Player) -> None:
    await player.say(reply)


async def _hand_back(task: Task, player: Player) -> None:
    question = player.messages[-1].get("content") or ""
    await player.say(question if isinstance(question, str) else "\n".join(part.get("text", "") for part in question))


def _answer(taskset: Taskset[Any, Any], task: Task) -> str:
    """Return a task's gold reply, or else its answer if that is text or a number."""
    with contextlib.suppress(Exception):  # the gold answer's own rollout reports it
        return taskset.gold_reply(task).removeprefix(_NO_REASONING)
    return str(task.answer) if isinstance(task.answer, str | int | float) else ""
