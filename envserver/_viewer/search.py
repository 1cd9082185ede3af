"""Searches rollouts' text. A large run takes many seconds, so a search goes in steps and keeps what it has found."""

import threading
import time
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from envserver._viewer.index import Index, Mask, SavedRollout

_UNREAD, _ABSENT, _PRESENT = range(3)
_STEP_ROWS = 200
_NOT_WORDS = ("role", "type", "id", "tool_call_id", "image_url")


class _Search:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.states = np.zeros(0, np.uint8)


@lru_cache(maxsize=16)
def _kept(origin: object, text: str, replies_only: bool) -> _Search:
    return _Search()


def search(index: Index, candidates: Mask, text: str, replies_only: bool, seconds: float) -> tuple[Mask, int]:
    """Returns the candidates known to hold the text, in any letter case, and how many have yet to be read."""
    text, deadline = text.casefold(), time.monotonic() + seconds
    kept = _kept(index.origin, text, replies_only)
    with kept.lock:
        kept.states = np.pad(kept.states, (0, max(0, len(candidates) - len(kept.states))))
        states = kept.states[: len(candidates)]
        unread = np.flatnonzero(candidates & (states == _UNREAD))
        while len(unread) and time.monotonic() < deadline:
            rows, unread = unread[:_STEP_ROWS], unread[_STEP_ROWS:]
            found = (_holds(rollout, text, replies_only) for rollout in index.read(index.entries[rows]))
            states[rows] = [_PRESENT if holds else _ABSENT for holds in found]
        return candidates & (states == _PRESENT), len(unread)


def _holds(rollout: SavedRollout, text: str, replies_only: bool) -> bool:
    if replies_only:
        said: list[Any] = [message for message in rollout.completion if message.get("role") == "assistant"]
    else:
        said = [*rollout.prompt, *rollout.completion, *(error.message for error in rollout.errors)]
        said += (agent.messages for agent in rollout.untrained.values())
    return any(text in piece.casefold() for piece in _strings(said))


def _strings(values: list[Any]) -> Iterator[str]:
    while values:
        if isinstance(value := values.pop(), str):
            yield value
        elif isinstance(value, dict):
            values += (inner for name, inner in value.items() if name not in _NOT_WORDS)
        elif isinstance(value, list):
            values += value
