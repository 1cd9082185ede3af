"""Chooses rollouts, in the same way for the viewer's table and plots, and for `envserver export`."""

from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from envserver._viewer.index import Index, Mask
from envserver._viewer.search import search

Count = Annotated[int, Meta(ge=0, le=2**62)]

_SEARCH_SECONDS = 0.7


class Scope(Struct):
    """The part of a run that the figures are about."""

    taskset: str | None = None
    agent: str | None = None
    """Whose reward counts. By default the rollout's own."""


class Selection(Scope):
    min: float | None = None
    max: float | None = None
    task: Annotated[int, Meta(ge=-(2**62), le=2**62)] | None = None
    min_version: Count | None = None
    max_version: Count | None = None
    metric: str | None = None
    min_metric: float | None = None
    max_metric: float | None = None
    stop: str | None = None
    error: str | None = None
    only: Literal["failed", "clean", "unscored", "truncated", "whole"] | None = None
    text: str | None = None
    within: Literal["all", "replies"] = "all"


def in_scope(index: Index, scope: Scope) -> Mask:
    if scope.taskset is None:
        return np.ones(len(index.entries), np.bool_)
    return np.asarray(index.entries["taskset"] == index.names.get(scope.taskset, -1))


def in_versions(index: Index, selection: Selection) -> Mask:
    return _between(index.entries["version"], selection.min_version, selection.max_version)


def select(index: Index, selection: Selection, search_seconds: float = _SEARCH_SECONDS) -> tuple[Mask, int]:
    """Returns which entries match, and how many more might, once the search for text has reached them."""
    entries, rewards = index.entries, index.rewards(selection.agent)
    matches = (
        in_scope(index, selection) & in_versions(index, selection) & _between(rewards, selection.min, selection.max)
    )
    if selection.task is not None:
        matches &= entries["task"] == selection.task
    if selection.metric is not None:
        matches &= _between(index.metric(selection.metric), selection.min_metric, selection.max_metric)
    for column, name in (("stop", selection.stop), ("error", selection.error)):
        if name is not None:
            matches &= entries[column] == index.names.get(name, -1)
    if selection.only:
        matches &= {
            "failed": entries["error"] != 0,
            "clean": entries["error"] == 0,
            "unscored": np.isnan(entries["reward"]),
            "truncated": entries["truncated"],
            "whole": ~entries["truncated"],
        }[selection.only]
    if not selection.text:
        return matches, 0
    return search(index, matches, selection.text, selection.within == "replies", search_seconds)


def _between(values: NDArray[Any], low: float | None, high: float | None) -> Mask:
    inside = np.ones(len(values), np.bool_)
    if low is not None:
        inside &= values >= low
    if high is not None:
        inside &= values <= high
    return inside
