"""A run's figures, its reward distribution and the pages of its table, all worked out from the index."""

import math
from typing import Literal

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from envserver._viewer.averages import mean_and_error, means
from envserver._viewer.conversation import preview
from envserver._viewer.index import Floats, Index, Mask, Numbers, SavedRollout
from envserver._viewer.selection import Count, Scope, Selection, in_scope, select

PAGE_ROWS = 50
BINS = 20


class Figures(Struct):
    rollouts: int
    tasks: int
    unscored: int
    truncated: int
    reward: float | None
    """As `envserver eval` reports it: the mean over tasks of each task's mean."""
    stops: dict[str, int]
    errors: dict[str, int]


class Contents(Struct):
    """What a run has to choose from."""

    tasksets: dict[str, int]
    agents: list[str]
    metrics: list[str]
    versions: tuple[int, int] | None


class TableQuery(Selection):
    sort: Literal[
        "line", "task", "version", "reward", "advantage", "metric", "turns", "tokens", "seconds", "stop", "error"
    ] = "line"
    order: Literal["asc", "desc"] = "asc"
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
    taskset: str
    task: int
    version: int
    reward: float
    advantage: float
    metric: float | None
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
    unsearched: int
    page: int
    pages: int
    rows: list[TableRow]
    histogram: Histogram


def figures(index: Index, scope: Scope) -> Figures:
    entries, chosen = index.entries, in_scope(index, scope)
    tasks = index.task_numbers[chosen]
    return Figures(
        rollouts=int(chosen.sum()),
        tasks=int(np.count_nonzero(np.bincount(tasks))),
        unscored=int(np.isnan(entries["reward"][chosen]).sum()),
        truncated=int(entries["truncated"][chosen].sum()),
        reward=mean_and_error(means(tasks, index.rewards(scope.agent)[chosen]))[0],
        stops=_counts(index, entries["stop"][chosen]),
        errors=_counts(index, entries["error"][chosen]),
    )


def contents(index: Index) -> Contents:
    versions = index.entries["version"]
    return Contents(
        tasksets=_counts(index, index.entries["taskset"]),
        agents=sorted(index.agents),
        metrics=sorted(index.metrics),
        versions=(int(versions.min()), int(versions.max())) if len(versions) else None,
    )


def table(index: Index, query: TableQuery) -> Table:
    (matches, unsearched), rewards = select(index, query), index.rewards(query.agent)
    advantage = rewards - means(index.group_numbers, rewards)[index.group_numbers]
    found = np.flatnonzero(matches)
    keys = {"reward": rewards, "advantage": advantage}.get(query.sort)
    keys = (_sort_keys(index, query) if keys is None else keys)[found]
    ordered = found[np.argsort(-keys if query.order == "desc" else keys, kind="stable")]  # NaN is last either way
    page, pages, shown = page_of(ordered, query.page)
    entries = index.entries[shown]
    rows = [
        _row(rollout, entry, float(rewards[row]), float(advantage[row]), query.metric)
        for rollout, entry, row in zip(index.read(entries), entries, shown, strict=True)
    ]
    chosen = in_scope(index, query)
    return Table(len(found), unsearched, page, pages, rows, _histogram(rewards[chosen], matches[chosen]))


def page_of(ordered: Numbers, wanted: int) -> tuple[int, int, Numbers]:
    """Returns the number of the nearest page that exists, how many there are, and that page's items."""
    pages = max(1, math.ceil(len(ordered) / PAGE_ROWS))
    page = min(wanted, pages - 1)
    return page, pages, ordered[page * PAGE_ROWS :][:PAGE_ROWS]


def _counts(index: Index, numbers: NDArray[np.int32]) -> dict[str, int]:
    counts = np.bincount(numbers, minlength=len(index.names))
    return {name: int(counts[number]) for name, number in sorted(index.names.items()) if name and counts[number]}


def _sort_keys(index: Index, query: TableQuery) -> Floats:
    if query.sort == "metric":
        return index.metric(query.metric or "")
    if query.sort == "task":
        return index.task_numbers.astype(np.float64)
    if query.sort not in ("stop", "error"):
        return index.entries[query.sort].astype(np.float64)
    ranks = np.argsort([number for _, number in sorted(index.names.items())]).astype(np.float64)
    ranks[0] = np.nan
    return np.asarray(ranks[index.entries[query.sort]])


def _histogram(rewards: Floats, matches: Mask) -> Histogram:
    scored = ~np.isnan(rewards)
    rewards, matches = rewards[scored], matches[scored]
    low, high = (float(rewards.min()), float(rewards.max())) if len(rewards) else (0.0, 1.0)
    if low == high or 0 <= low <= high <= 1:
        low, high = min(low, 0.0), max(high, 1.0)
    shares = (rewards / 2 - low / 2) / (high / 2 - low / 2)  # in halves, which cannot overflow
    bins = np.minimum((shares * BINS).astype(int), BINS - 1)
    return Histogram(low, high, [_bar(rewards[bins == number], matches[bins == number]) for number in range(BINS)])


def _bar(rewards: Floats, matches: Mask) -> Bar:
    if not len(rewards):
        return Bar(0, 0, None, None)
    return Bar(len(rewards), int(matches.sum()), float(rewards.min()), float(rewards.max()))


def _row(rollout: SavedRollout, entry: np.void, reward: float, advantage: float, metric: str | None) -> TableRow:
    return TableRow(
        id=rollout.rollout_id,
        line=int(entry["line"]),
        taskset=rollout.task,
        task=rollout.task_number,
        version=int(entry["version"]),
        reward=reward,
        advantage=advantage,
        metric=None if metric is None else rollout.metrics.get(metric),
        turns=len(rollout.trajectory),
        tokens=rollout.sampled_tokens,
        seconds=rollout.timing.total,
        stop=rollout.stop_condition,
        error=rollout.error.type if rollout.error else None,
        truncated=rollout.is_truncated,
        prompt=preview(rollout.prompt, "user"),
        reply=preview(rollout.completion, "assistant"),
    )
