"""The filter that a trainer may put on the groups of `batches`."""

import math
from collections.abc import Callable, Mapping
from typing import Literal

from envserver.protocol.errors import RequestError
from envserver.protocol.mix import Bounds
from envserver.protocol.output import RolloutOutput
from envserver.protocol.stream import convert

Filter = Callable[[list[RolloutOutput]], object] | Mapping[str, tuple[float | None, float | None]]


class GroupFilter:
    """Keeps the groups that a function accepts, or whose means lie within bounds. Only bounds can be saved."""

    def __init__(self, rule: Filter) -> None:
        self._function = rule if callable(rule) else None
        self._bounds = {} if callable(rule) else _checked(rule)

    @property
    def saved(self) -> Bounds | Literal["function"] | None:
        return "function" if self._function else self._bounds or None

    def keeps(self, group: list[RolloutOutput]) -> bool:
        if self._function:
            return bool(self._function(group))
        for name, (low, high) in self._bounds.items():
            found = (_value(output, name) for output in group)
            if not (values := [value for value in found if value is not None]):
                continue  # the metric is another taskset's
            mean = math.fsum(values) / len(values)
            if (low is not None and mean < low) or (high is not None and mean > high):
                return False
        return True


def _value(output: RolloutOutput, name: str) -> float | None:
    if name in output.metrics and name != "reward":
        return output.metrics[name]
    kind, _, agent = name.partition("/")
    return None if kind != "reward" else output.rewards.get(agent) if agent else output.reward


def _checked(rule: object) -> Bounds:
    if not isinstance(rule, Mapping):
        raise RequestError("invalid", f"filter is a function, or bounds such as {{'reward': (0.1, 0.9)}}, not {rule!r}")
    bounds = convert(dict(rule), Bounds)
    for name, (low, high) in bounds.items():
        if not (-math.inf if low is None else low) <= (math.inf if high is None else high):
            raise RequestError("invalid", f"no {name} lies from {low} to {high}")
    return bounds
