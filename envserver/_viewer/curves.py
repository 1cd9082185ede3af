"""A training run's reward, length, truncation and errors against the policy version, for each taskset."""

import math

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from envserver._viewer.averages import counts_and_means, means
from envserver._viewer.index import Floats, Index, Numbers, number_pairs
from envserver._viewer.selection import Selection, in_scope, in_versions, select

MOST_POINTS = 100


class Curve(Struct):
    """One line of each plot. Each list has an item for each point, and NaN (null in JSON) where there is no value."""

    taskset: str
    agent: str | None
    versions: list[int]
    """The first of those that each point covers."""
    rollouts: list[int]
    values: dict[str, list[float]]
    """By plot."""
    reward_errors: list[float]


class Curves(Struct):
    versions_per_point: int
    curves: list[Curve]
    unsearched: int


def curves(index: Index, selection: Selection) -> Curves:
    """Plots the selection's taskset, task and versions. Its other filters give the plot of the share that matches."""
    entries = index.entries
    # A failure from outside the recorded share has no successes beside it, and would swell the share of errors.
    shown = in_scope(index, selection) & in_versions(index, selection) & entries["in_share"]
    if selection.task is not None:
        shown &= entries["task"] == selection.task
    if not shown.any():
        return Curves(1, [], 0)
    first = int(entries["version"][shown].min())
    width = math.ceil((int(entries["version"][shown].max()) - first + 1) / MOST_POINTS)
    plots = {"tokens": entries["tokens"], "truncated": entries["truncated"], "errors": entries["error"] != 0}
    plots = {name: values.astype(np.float64) for name, values in plots.items()}
    plots["tokens"][entries["error"] != 0] = np.nan  # a fault cut it short
    if selection.metric is not None:
        plots["metric"] = index.metric(selection.metric)
    matches, unsearched = select(index, selection)
    if _has_other_filters(selection):
        plots["matching"] = matches.astype(np.float64)

    found = []
    for taskset in np.unique(entries["taskset"][shown]).tolist():
        rows = np.flatnonzero(shown & (entries["taskset"] == taskset))
        starts, points = np.unique((entries["version"][rows] - first) // width * width + first, return_inverse=True)
        values = {name: means(points, column[rows]).tolist() for name, column in plots.items()}
        for agent in _agents(index, rows, selection.agent):
            rewards = index.rewards(agent)[rows]
            found.append(
                Curve(
                    index.name_of(taskset),
                    agent,
                    starts.tolist(),
                    np.bincount(points).tolist(),
                    values | {"reward": means(points, rewards).tolist()},
                    _errors_over_groups(points, index.group_numbers[rows], rewards).tolist(),
                )
            )
            values = {}  # the other plots are the taskset's, so they go with its first curve
    return Curves(width, sorted(found, key=lambda curve: curve.taskset), unsearched)


def _has_other_filters(selection: Selection) -> bool:
    plotted = ("taskset", "agent", "task", "min_version", "max_version", "metric", "within")
    return selection != replace(Selection(), **{name: getattr(selection, name) for name in plotted})


def _agents(index: Index, rows: Numbers, chosen: str | None) -> list[str | None]:
    if chosen is not None:
        return [chosen]
    return [name for name in sorted(index.agents) if not np.isnan(index.rewards(name)[rows]).all()] or [None]


def _errors_over_groups(points: Numbers, groups: Numbers, rewards: Floats) -> Floats:
    """Returns each point's standard error. It is over groups, since the rollouts of one task are not independent."""
    cells = number_pairs(points, groups)
    point_of_cell = np.zeros(cells.max() + 1, np.intp)
    point_of_cell[cells] = points
    cell_means = means(cells, rewards)
    counts, centres = counts_and_means(point_of_cell, cell_means)
    with np.errstate(all="ignore"):
        return np.sqrt(means(point_of_cell, (cell_means - centres[point_of_cell]) ** 2) / (counts - 1))
