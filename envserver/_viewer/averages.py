"""Means and standard errors over numbered sets of values, where NaN stands for no value."""

import math

import numpy as np

from envserver._viewer.index import Floats, Numbers


def counts_and_means(numbers: Numbers, values: Floats, sets: int = 0) -> tuple[Numbers, Floats]:
    """Returns how many values each set has, and their mean. `numbers` says which set each value is in."""
    sets, present = max(sets, int(numbers.max(initial=-1)) + 1), ~np.isnan(values)
    counts = np.bincount(numbers[present], minlength=sets)
    with np.errstate(invalid="ignore"):
        return counts, np.bincount(numbers[present], values[present], minlength=sets) / counts


def means(numbers: Numbers, values: Floats, sets: int = 0) -> Floats:
    return counts_and_means(numbers, values, sets)[1]


def mean_and_error(values: Floats) -> tuple[float | None, float | None]:
    values = values[~np.isnan(values)]
    with np.errstate(over="ignore", invalid="ignore"):
        error = float(values.std(ddof=1)) / math.sqrt(len(values)) if len(values) > 1 else None
        return float(values.mean()) if len(values) else None, error
