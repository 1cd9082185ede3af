"""Lists a run's tasks: all of them, those always or never solved, and those whose reward jumped."""

from typing import Literal

import numpy as np
from msgspec import Struct

from envserver._viewer.averages import counts_and_means, means
from envserver._viewer.conversation import preview
from envserver._viewer.index import Floats, Index, Numbers
from envserver._viewer.overview import page_of
from envserver._viewer.selection import Count, Selection, in_scope, in_versions

_LEAST_ON_EACH_SIDE = 2
_LEAST_RISE = 0.5
"""As a share of the range of the taskset's rewards."""


class TasksQuery(Selection):
    kind: Literal["all", "always", "never", "jumped"] = "all"
    solved: float | None = None
    """The reward from which a rollout counts as solved."""
    page: Count = 0


class Jump(Struct):
    version: int
    before: float
    after: float


class TaskRow(Struct):
    taskset: str
    task: int
    scored: int
    reward: float
    solved: float
    jump: Jump | None
    prompt: str


class Tasks(Struct):
    counts: dict[str, int]
    solved_from: float
    page: int
    pages: int
    rows: list[TaskRow]


def scored_rows(index: Index, selection: Selection) -> Numbers:
    """Returns the scored entries in the selection's taskset and versions. Other filters would bias a task's mean."""
    scored = ~np.isnan(index.rewards(selection.agent))
    return np.flatnonzero(in_scope(index, selection) & in_versions(index, selection) & scored)


def tasks(index: Index, query: TasksQuery, pass_reward: float) -> Tasks:
    solved_from = pass_reward if query.solved is None else query.solved
    rows = scored_rows(index, query)
    _, firsts, numbers = np.unique(index.task_numbers[rows], return_index=True, return_inverse=True)
    rewards = index.rewards(query.agent)[rows]
    scored, mean = counts_and_means(numbers, rewards)
    solved = means(numbers, (rewards >= solved_from - 1e-9).astype(np.float64))
    jumps = _Jumps(numbers, index.entries["version"][rows], rewards, _ranges(index.entries["taskset"][rows], rewards))
    best_known = np.argsort(-scored, kind="stable")
    lists = {
        "all": np.arange(len(scored)),
        "always": best_known[solved[best_known] == 1],
        "never": best_known[solved[best_known] == 0],
        "jumped": jumps.tasks,
    }
    page, pages, shown = page_of(lists[query.kind], query.page)
    examples = index.read(index.entries[rows[firsts[shown]]])
    listed = [
        TaskRow(
            example.task,
            example.task_number,
            int(scored[task]),
            float(mean[task]),
            float(solved[task]),
            jumps.of(task),
            preview(example.prompt, "user"),
        )
        for task, example in zip(shown.tolist(), examples, strict=True)
    ]
    return Tasks({name: len(found) for name, found in lists.items()}, solved_from, page, pages, listed)


def _ranges(tasksets: Numbers, rewards: Floats) -> Floats:
    """Returns, for each reward, the range of its taskset's rewards."""
    ranges = np.empty(len(rewards))
    for taskset in np.unique(tasksets):
        own = tasksets == taskset
        ranges[own] = np.ptp(rewards[own])
    return ranges


class _Jumps:
    """Finds, for each task, the version that best splits its rewards into a lower before and a higher after."""

    def __init__(self, tasks: Numbers, versions: Numbers, rewards: Floats, ranges: Floats) -> None:
        order = np.lexsort((versions, tasks))
        tasks, versions, ranges = tasks[order], versions[order], ranges[order]
        sums = np.concatenate([[0.0], np.cumsum(rewards[order])])
        splits = 1 + np.flatnonzero((tasks[1:] == tasks[:-1]) & (versions[1:] != versions[:-1]))
        starts, ends = (np.searchsorted(tasks, tasks[splits], side) for side in ("left", "right"))
        earlier, later = splits - starts, ends - splits
        before, after = (sums[splits] - sums[starts]) / earlier, (sums[ends] - sums[splits]) / later
        with np.errstate(invalid="ignore", divide="ignore"):
            rise = np.where(ranges[splits] > 0, (after - before) / ranges[splits], 0)
        strength = rise * np.sqrt(earlier * later / (earlier + later))  # as in a t-test, so more rollouts count more
        big = np.flatnonzero((rise >= _LEAST_RISE - 1e-9) & (np.minimum(earlier, later) >= _LEAST_ON_EACH_SIDE))
        big = big[np.argsort(-strength[big], kind="stable")]
        self._best = big[np.sort(np.unique(tasks[splits[big]], return_index=True)[1])]
        self._versions, self._before, self._after = versions[splits], before, after
        self.tasks: Numbers = tasks[splits[self._best]]
        """Those that jumped, the clearest first."""

    def of(self, task: int) -> Jump | None:
        for split in self._best[self.tasks == task]:
            return Jump(int(self._versions[split]), float(self._before[split]), float(self._after[split]))
        return None
