"""Compares two runs task by task."""

from collections.abc import Collection
from typing import Literal

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from envserver._viewer.averages import counts_and_means, mean_and_error
from envserver._viewer.conversation import preview
from envserver._viewer.index import Index
from envserver._viewer.overview import page_of
from envserver._viewer.selection import Count, Selection
from envserver._viewer.tasks import scored_rows

_TIE = 1e-9


class ComparisonQuery(Selection):
    change: Literal["worse", "better"] = "worse"
    """Which tasks come first."""
    page: Count = 0


class TasksetDifference(Struct):
    taskset: str
    paired: int
    unpaired: int
    """Tasks that only one run scored, which are left out."""
    ours: float | None
    theirs: float | None
    difference: float | None
    error: float | None
    """The standard error of the differences, task by task."""
    better: int
    worse: int
    tasks_differ: bool


class TaskDifference(Struct):
    taskset: str
    task: int
    ours: float
    theirs: float
    our_rollouts: int
    their_rollouts: int
    prompt: str


class Comparison(Struct):
    tasksets: list[TasksetDifference]
    page: int
    pages: int
    rows: list[TaskDifference]


class _TaskMeans:
    def __init__(self, index: Index, selection: Selection) -> None:
        rows = scored_rows(index, selection)
        self.ids, firsts, numbers = np.unique(index.entries["task"][rows], return_index=True, return_inverse=True)
        self.rows = rows[firsts]
        self.counts, self.means = counts_and_means(numbers, index.rewards(selection.agent)[rows])


def compare(ours: Index, theirs: Index, query: ComparisonQuery, tasks_differ: Collection[str]) -> Comparison:
    """Pairs the tasks that have the same taskset and id in both runs."""
    names = {index.name_of(number) for index in (ours, theirs) for number in np.unique(index.entries["taskset"])}
    tasksets, pairs = [], [np.empty((0, 5))]
    for name in sorted(names) if query.taskset is None else [query.taskset]:
        our, their = (_TaskMeans(index, replace(query, taskset=name)) for index in (ours, theirs))
        _, left, right = np.intersect1d(our.ids, their.ids, return_indices=True)
        differences = our.means[left] - their.means[right]
        tasksets.append(
            TasksetDifference(
                name,
                len(left),
                len(our.ids) + len(their.ids) - 2 * len(left),
                mean_and_error(our.means[left])[0],
                mean_and_error(their.means[right])[0],
                *mean_and_error(differences),
                int((differences > _TIE).sum()),
                int((differences < -_TIE).sum()),
                name in tasks_differ,
            )
        )
        columns = (our.rows[left], our.means[left], their.means[right], our.counts[left], their.counts[right])
        pairs.append(np.column_stack(columns))
    table = np.concatenate(pairs)
    gains = table[:, 1] - table[:, 2]
    page, pages, shown = page_of(np.argsort(gains if query.change == "worse" else -gains, kind="stable"), query.page)
    examples = ours.read(ours.entries[table[shown, 0].astype(np.intp)])
    rows = [
        TaskDifference(one.task, one.task_number, mean, other, int(count), int(others), preview(one.prompt, "user"))
        for one, (_, mean, other, count, others) in zip(examples, table[shown].tolist(), strict=True)
    ]
    return Comparison(tasksets, page, pages, rows)
