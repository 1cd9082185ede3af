"""Where a toolset or a user lives. A worker has one host for each, and opens it once for every rollout."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple

from envserver.workers import user_code
from envserver.workers.authoring.content import Result
from envserver.workers.authoring.decorators import has_teardown
from envserver.workers.authoring.rollout import Rollout
from envserver.workers.authoring.taskset import Task
from envserver.workers.authoring.toolset import Hosted
from envserver.workers.errors import ConfigError
from envserver.workers.tools.methods import Tool, methods_of

Call = Callable[[str, dict[str, Any]], Awaitable[Result]]
"""Calls one of the host's tools, by name, for one rollout."""

Closer = Callable[[], Awaitable[object]]


class Visit(NamedTuple):
    """What a host is given for one rollout. The callbacks that it registers run at the end, latest first."""

    task: Task
    rollout: Rollout
    on_close: Callable[[Closer], None]
    on_teardown: Callable[[Closer], None]
    """Registers an author's code, which runs under the teardown time-out."""


class Host(ABC):
    """Runs one toolset or user for all of a worker's rollouts: in the worker, in a sandbox, or behind a URL."""

    name: str
    tools: list[Tool]
    """Known once it has started."""
    timeout: float | None

    @abstractmethod
    async def start(self) -> None:
        """Get ready to serve this worker, or raise ConfigError."""

    @abstractmethod
    async def open(self, visit: Visit) -> Call:
        """Get ready for one rollout, and return the function that calls the tools for it."""

    @abstractmethod
    async def close(self) -> None: ...


class LocalHost(Host):
    """Runs a toolset or a user in the worker's process, out of reach of the sandbox."""

    def __init__(self, cls: type[Hosted], config: Any, timeout: float | None, *, shared: bool) -> None:
        if shared and has_setup_task(cls):
            raise ConfigError(f"{cls.__name__} has a setup_task, and a shared one is given no task")
        self._has_teardown = has_teardown(cls, Hosted)
        if shared and self._has_teardown:
            raise ConfigError(f"{cls.__name__} has a teardown, and a shared one is given no task")
        self.name = cls.__name__
        self.timeout = timeout
        self._methods = methods_of(cls)
        self.tools = [method.tool for method in self._methods.values()]
        self._instance = cls(config)
        self._shared = shared

    async def start(self) -> None:
        try:
            await user_code.call(self._instance.setup)
        except (Exception, SystemExit) as error:
            raise ConfigError(f"{self.name}.setup raised {user_code.explain(error)}") from error

    async def open(self, visit: Visit) -> Call:
        instance = self._instance if self._shared else copy.copy(self._instance)
        task, rollout = visit.task, visit.rollout
        if self._has_teardown:
            visit.on_teardown(partial(user_code.call, instance.teardown, task, rollout))
        if has_setup_task(type(instance)):
            await user_code.call(instance.setup_task, task, rollout)
        return lambda name, arguments: self._methods[name].call(instance, arguments, rollout)

    async def close(self) -> None:
        pass


def has_setup_task(cls: type[Hosted]) -> bool:
    return cls.setup_task is not Hosted.setup_task
