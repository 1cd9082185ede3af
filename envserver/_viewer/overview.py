"""A run's figures, its reward distribution and the pages of its table, all worked out from the index."""

import math
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from envserver._viewer.conversation import preview
from envserver._viewer.index import Entries, Index, SavedRollout

PAGE_ROWS = 50
BINS = 20

Floats = NDArray[np.float64]
Count = Annotated[int, Meta(ge=0, le=2**62)]


class Figures(Struct):
    rollouts: int
    tasks: int
    unscored: int
    truncated: int
    reward: float | None
    """As `envserver eval` reports it: the mean over tasks of each task's mean."""
    stops: dict[str, int]
    errors: dict[str, int]


class TableQuery(Struct):
    sort: Literal["line", "task", "reward", "advantage", "turns", "tokens", "seconds", "stop", "error"] = "line"
    order: Literal["asc", "desc"] = "asc"
    min: float | None = None
    max: float | None = None
    task: Count | None = None
    stop: str | None = None
    error: str | None = None
    only: Literal["failed", "clean", "unscored", "truncated"] | None = None
    page: Count = 0


class Bar(Struct):
    count: int
    matching: int
    least: float | None
    most: float | None
    """With `least`, the rewards that bound those in this bar, so that filtering by them finds these and no others."""


class Histogram(Struct):
    low: float
    high: float
    bars: list[Bar]


class TableRow(Struct):
    id: str
    line: int
    task: int
    reward: float | None
    advantage: float
    turns: int
    tokens: int
    seconds: float
    stop: str | None
    error: str | None
    truncated: bool
    prompt: str
    reply: str


class Table(Struct):
    matching: int
    page: int
    pages: int
    rows: list[TableRow]
    histogram: Histogram


def figures(index: Index) -> Figures:
    entries = index.entries
    scored = ~np.isnan(entries["reward"])
    task_means, _ = _means(entries["task"][scored], entries["reward"][scored])
    return Figures(
        rollouts=len(entries),
        tasks=len(np.unique(entries["task"])),
        unscored=int((~scored).sum()),
        truncated=int(entries["truncated"].sum()),
        reward=float(task_means.mean()) if len(task_means) else None,
        stops=_counts(index, "stop"),
        errors=_counts(index, "error"),
    )


def table(index: Index, query: TableQuery) -> Table:
    entries, matches, advantage = index.entries, _matches(index, query), advantages(index.entries)
    found = np.flatnonzero(matches)
    keys = (advantage if query.sort == "advantage" else _sort_keys(index, query.sort))[found]
    ordered = found[np.argsort(-keys if query.order == "desc" else keys, kind="stable")]  # NaN is last either way
    pages = max(1, math.ceil(len(found) / PAGE_ROWS))
    page = min(query.page, pages - 1)
    shown = ordered[page * PAGE_ROWS :][:PAGE_ROWS]
    rows = map(_row, index.read(entries[shown]), entries["line"][shown].tolist(), advantage[shown].tolist())
    return Table(len(found), page, pages, list(rows), _histogram(entries["reward"], matches))


def advantages(entries: Entries) -> Floats:
    """Returns each reward less the mean of its group's, or NaN (null in JSON) where there is no reward."""
    result: Floats = entries["reward"].copy()
    scored = ~np.isnan(result)
    means, group = _means(entries["group"][scored], result[scored])
    result[scored] -= means[group]
    return result


def _means(keys: NDArray[np.int64], values: Floats) -> tuple[Floats, NDArray[np.intp]]:
    """Returns the mean for each distinct key, and the index of the mean that belongs to each value."""
    _, which, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    return np.bincount(which, values) / sizes, which


def _counts(index: Index, column: str) -> dict[str, int]:
    counts = np.bincount(index.entries[column], minlength=len(index.names))
    return {name: int(counts[number]) for name, number in sorted(index.names.items()) if name and counts[number]}


def _matches(index: Index, query: TableQuery) -> NDArray[np.bool_]:
    entries = index.entries
    matches = np.ones(len(entries), np.bool_)
    if query.min is not None:
        matches &= entries["reward"] >= query.min
    if query.max is not None:
        matches &= entries["reward"] <= query.max
    if query.task is not None:
        matches &= entries["task"] == query.task
    for column, name in (("stop", query.stop), ("error", query.error)):
        if name is not None:
            matches &= entries[column] == index.names.get(name, -1)
    if query.only:
        matches &= {
            "failed": entries["error"] != 0,
            "clean": entries["error"] == 0,
            "unscored": np.isnan(entries["reward"]),
            "truncated": entries["truncated"],
        }[query.only]
    return matches


def _sort_keys(index: Index, column: str) -> Floats:
    if column not in ("stop", "error"):
        return index.entries[column].astype(np.float64)
    ranks = np.argsort([number for _, number in sorted(index.names.items())]).astype(np.float64)
    ranks[0] = np.nan
    return np.asarray(ranks[index.entries[column]])


def _histogram(rewards: Floats, matches: NDArray[np.bool_]) -> Histogram:
    scored = ~np.isnan(rewards)
    rewards, matches = rewards[scored], matches[scored]
    low, high = (float(rewards.min()), float(rewards.max())) if len(rewards) else (0.0, 1.0)
    if low == high or 0 <= low <= high <= 1:
        low, high = min(low, 0.0), max(high, 1.0)
    shares = (rewards / 2 - low / 2) / (high / 2 - low / 2)  # in halves, which cannot overflow
    bins = np.minimum((shares * BINS).astype(int), BINS - 1)
    return Histogram(low, high, [_bar(rewards[bins == number], matches[bins == number]) for number in range(BINS)])


def _bar(rewards: Floats, matches: NDArray[np.bool_]) -> Bar:
    if not len(rewards):
        return Bar(0, 0, None, None)
    return Bar(len(rewards), int(matches.sum()), float(rewards.min()), float(rewards.max()))


def _row(rollout: SavedRollout, line: int, advantage: float) -> TableRow:
    return TableRow(
        id=rollout.rollout_id,
        line=line,
        task=rollout.example_id,
        reward=rollout.reward,
        advantage=advantage,
        turns=len(rollout.trajectory),
        tokens=rollout.sampled_tokens,
        seconds=rollout.timing.total,
        stop=rollout.stop_condition,
        error=rollout.error.type if rollout.error else None,
        truncated=rollout.is_truncated,
        prompt=preview(rollout.prompt, "user"),
        reply=preview(rollout.completion, "assistant"),
    )
