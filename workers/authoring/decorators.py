"""The decorators that give a taskset's methods their roles."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, overload

from envserver.workers.errors import ConfigError

F = TypeVar("F", bound=Callable[..., Any])
Role = Literal["reward", "group_reward", "metric", "stop"]
_MARK = "_envserver_mark"


@dataclass(frozen=True)
class Mark:
    role: Role
    weight: float = 1.0
    timeout: float | None = None
    on_timeout: float | None = None

    def __post_init__(self) -> None:
        if not all(math.isfinite(number or 0) for number in (self.weight, self.timeout, self.on_timeout)):
            raise ConfigError(f"@{self.role} takes finite numbers only")

    def __call__(self, method: F) -> F:
        setattr(method, _MARK, self)
        return method


@dataclass(frozen=True)
class Marked:
    name: str
    method: Callable[..., Any]
    mark: Mark
    is_async: bool


@overload
def reward(weight: F, /) -> F: ...
@overload
def reward(
    weight: float = 1.0, *, timeout: float | None = None, on_timeout: float | None = None
) -> Callable[[F], F]: ...
def reward(weight: Any = 1.0, *, timeout: float | None = None, on_timeout: float | None = None) -> Any:
    """Marks `method(self, task, rollout) -> float`. A rollout's reward is the weighted sum of these.

    With several agents, it may return a dict with a number for each.

    A plain method runs in a process of its own, which is killed when its time is up. An async one runs on the
    worker's event loop, so it must not block. Overrunning is an error, unless `on_timeout` gives the score for it.
    """
    return Mark("reward")(weight) if callable(weight) else Mark("reward", weight, timeout, on_timeout)


@overload
def group_reward(weight: F, /) -> F: ...
@overload
def group_reward(weight: float = 1.0, *, timeout: float | None = None) -> Callable[[F], F]: ...
def group_reward(weight: Any = 1.0, *, timeout: float | None = None) -> Any:
    """Marks `method(self, task, rollouts) -> list[float]`, which scores an example's rollouts against each other.

    It is given the members that did not fail, and always at least two.
    """
    return Mark("group_reward")(weight) if callable(weight) else Mark("group_reward", weight, timeout)


def metric(method: F) -> F:
    """Marks `method(self, task, rollout) -> float | dict[str, float]`, which is reported and not trained on."""
    return Mark("metric")(method)


def stop(method: F) -> F:
    """Marks `method(self, task, rollout) -> bool`, asked before each model call after the first.

    True ends the rollout, with the method's name as its stop condition.
    """
    return Mark("stop")(method)


def has_teardown(cls: Any, base: Any) -> bool:
    """Whether `cls` overrides the `teardown` hook. A helper or a tool that only shares its name is not the hook."""
    if cls.teardown is base.teardown:
        return False
    try:
        given = inspect.signature(cls.teardown).bind(None, None, None).arguments
    except TypeError:
        return False
    return list(given)[-1] == "rollout" or not cls.teardown.__doc__  # a tool has a docstring


def marked(owner: object, *roles: Role) -> list[Marked]:
    """List `owner`'s methods with one of `roles`. An override keeps its base's role, and `name = None` drops it."""
    marks = {
        name: mark
        for cls in reversed(type(owner).__mro__)
        for name, value in vars(cls).items()
        if isinstance(mark := getattr(getattr(value, "__func__", value), _MARK, None), Mark)
    }
    found = []
    for name, mark in marks.items():
        if mark.role in roles and (method := getattr(owner, name)) is not None:
            try:
                inspect.signature(method).bind(None, None)
            except TypeError:
                second = "rollouts" if mark.role == "group_reward" else "rollout"
                raise ConfigError(f"@{mark.role} {name} must take (self, task, {second})") from None
            found.append(Marked(name, method, mark, inspect.iscoroutinefunction(method)))
    return found
