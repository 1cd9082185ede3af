"""One rollout, or those of one group, as the page shows them."""

import math

import numpy as np
from msgspec import Struct

from envserver._viewer.averages import mean_and_error
from envserver._viewer.conversation import Bubble, as_text, bubbles, threads
from envserver._viewer.index import Index, Numbers, SavedRollout, named_rewards
from envserver.protocol.output import RolloutError, Timing, Transcript, Turn

GROUP_PAGE = 16


class Untrained(Struct):
    """A judge, a simulated user or another agent that has no loss."""

    name: str
    model: str
    turns: list[Turn]
    messages: list[Bubble]


class Detail(Struct):
    id: str
    line: int
    taskset: str
    task: int
    reward: float
    """The chosen agent's, if there is one."""
    advantage: float
    rewards: dict[str, float]
    untrained: list[Untrained]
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


def detail(index: Index, row: int, agent: str | None) -> Detail:
    return _details(index, _members(index, row, agent), np.array([row]), agent)[0]


def group(index: Index, row: int, agent: str | None, page: int | None) -> Group:
    """Returns a page of a group's rollouts: by default, the page that holds the entry `row`."""
    members = _members(index, row, agent)
    pages = math.ceil(len(members) / GROUP_PAGE)
    page = int(np.argmax(members == row)) // GROUP_PAGE if page is None else min(page, pages - 1)
    return Group(len(members), page, pages, _details(index, members, members[page * GROUP_PAGE :][:GROUP_PAGE], agent))


def _members(index: Index, row: int, agent: str | None) -> Numbers:
    members = np.flatnonzero(index.entries["group"] == index.entries["group"][row])
    return members[np.argsort(-index.rewards(agent)[members], kind="stable")]


def _details(index: Index, members: Numbers, shown: Numbers, agent: str | None) -> list[Detail]:
    entries, rewards = index.entries[shown], index.rewards(agent)
    advantages = rewards[shown] - (mean_and_error(rewards[members])[0] or 0)
    return list(
        map(_detail, index.read(entries), entries["line"].tolist(), rewards[shown].tolist(), advantages.tolist())
    )


def _untrained(name: str, transcript: Transcript) -> Untrained:
    return Untrained(name, transcript.model, transcript.turns, bubbles(transcript.messages))


def _detail(rollout: SavedRollout, line: int, reward: float, advantage: float) -> Detail:
    messages = rollout.prompt + rollout.completion
    facts = {
        "rollout id": rollout.rollout_id,
        "group id": rollout.group_id,
        "attempt": rollout.attempt,
        "policy version": rollout.policy_version,
        "code": rollout.code or None,
        "request": rollout.request,
        "inline task": rollout.inline_task,
        "completed": rollout.is_completed,
        "info": rollout.info or None,
        "state": rollout.state or None,
        "tools": rollout.oai_tools,
    }
    return Detail(
        id=rollout.rollout_id,
        line=line,
        taskset=rollout.task,
        task=rollout.task_number,
        reward=reward,
        advantage=advantage,
        rewards=named_rewards(rollout),
        untrained=[_untrained(*named) for named in rollout.untrained.items()],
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
