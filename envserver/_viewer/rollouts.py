"""One rollout, or those of one group, as the page shows them."""

import math

import numpy as np
from msgspec import Struct

from envserver._viewer.conversation import Bubble, as_text, bubbles, threads
from envserver._viewer.index import Entries, Index, SavedRollout
from envserver._viewer.overview import advantages
from envserver.protocol.output import RolloutError, Timing, Turn

GROUP_PAGE = 16


class Detail(Struct):
    id: str
    line: int
    task: int
    reward: float | None
    advantage: float
    metrics: dict[str, float]
    stop: str | None
    truncated: bool
    errors: list[RolloutError]
    timing: Timing
    tokens: int
    branches: int
    turns: list[Turn]
    messages: list[Bubble]
    threads: list[list[int]]
    answer: str | None
    facts: dict[str, str]
    """The remaining fields, as text."""


class Group(Struct):
    size: int
    page: int
    pages: int
    rollouts: list[Detail]
    """The highest reward first."""


def detail(index: Index, entry: Entries) -> Detail:
    members = _members(index, entry)
    return _details(index, members, np.flatnonzero(members["offset"] == entry["offset"]).tolist())[0]


def group(index: Index, entry: Entries, page: int | None) -> Group:
    """Returns a page of a group's rollouts: by default, the page that holds `entry`."""
    members = _members(index, entry)
    pages = math.ceil(len(members) / GROUP_PAGE)
    own = int(np.argmax(members["offset"] == entry["offset"])) // GROUP_PAGE
    page = own if page is None else min(page, pages - 1)
    shown = list(range(len(members)))[page * GROUP_PAGE :][:GROUP_PAGE]
    return Group(len(members), page, pages, _details(index, members, shown))


def _members(index: Index, entry: Entries) -> Entries:
    members: Entries = index.entries[index.entries["group"] == entry["group"]]
    return members[np.argsort(-members["reward"], kind="stable")]


def _details(index: Index, members: Entries, shown: list[int]) -> list[Detail]:
    entries = members[shown]
    return list(map(_detail, index.read(entries), entries["line"].tolist(), advantages(members)[shown].tolist()))


def _detail(rollout: SavedRollout, line: int, advantage: float) -> Detail:
    messages = rollout.prompt + rollout.completion
    facts = {
        "rollout id": rollout.rollout_id,
        "group id": rollout.group_id,
        "attempt": rollout.attempt,
        "policy version": rollout.policy_version,
        "completed": rollout.is_completed,
        "info": rollout.info or None,
        "state": rollout.state or None,
        "tools": rollout.oai_tools,
    }
    return Detail(
        id=rollout.rollout_id,
        line=line,
        task=rollout.example_id,
        reward=rollout.reward,
        advantage=advantage,
        metrics=rollout.metrics,
        stop=rollout.stop_condition,
        truncated=rollout.is_truncated,
        errors=rollout.errors,
        timing=rollout.timing,
        tokens=rollout.sampled_tokens,
        branches=len(rollout.branches),
        turns=rollout.trajectory,
        messages=bubbles(messages),
        threads=threads(rollout.parents, len(messages)),
        answer=None if rollout.answer is None else as_text(rollout.answer),
        facts={name: as_text(value) for name, value in facts.items() if value is not None},
    )
