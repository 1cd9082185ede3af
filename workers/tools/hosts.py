"""Where a toolset or a user lives. A worker has one host for each, and opens it once for every rollout."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from envserver.workers import user_code
from envserver.workers.authoring.content import Result
from envserver.workers.authoring.toolset import Hosted
from envserver.workers.errors import ConfigError
from envserver.workers.tools.methods import Tool, methods_of

if TYPE_CHECKING:
    from envserver.workers.harnesses.episode import Episode

Call = Callable[[str, dict[str, Any]], Awaitable[Result]]
"""Calls one of the host's tools, by name, for one rollout."""


class Host(ABC):
    name: str
    tools: list[Tool]
    """Known once it has started."""
    timeout: float | None

    @abstractmethod
    async def start(self) -> None:
        """Raises ConfigError."""

    @abstractmethod
    async def open(self, episode: Episode) -> Call:
        """Whatever this starts ends with the episode."""

    @abstractmethod
    async def close(self) -> None: ...


class LocalHost(Host):
    """In the worker's process, out of reach of the sandbox."""

    def __init__(self, cls: type[Hosted], config: Any, timeout: float | None, *, shared: bool) -> None:
        if shared and has_setup_task(cls):
            raise ConfigError(f"{cls.__name__} has a setup_task, and a shared one is given no task")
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

    async def open(self, episode: Episode) -> Call:
        instance = self._instance if self._shared else copy.copy(self._instance)
        if has_setup_task(type(instance)):
            await user_code.call(instance.setup_task, episode.task, episode.rollout)
        return lambda name, arguments: self._methods[name].call(instance, arguments, episode.rollout)

    async def close(self) -> None:
        pass


def has_setup_task(cls: type[Hosted]) -> bool:
    return cls.setup_task is not Hosted.setup_task
