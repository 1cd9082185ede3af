"""Turns a taskset's classes and the operator's settings into hosts."""

import inspect
from collections.abc import Sequence
from typing import Any

from envserver.workers.authoring.config import PlacementConfig, ToolsConfig
from envserver.workers.authoring.taskset import Taskset
from envserver.workers.authoring.toolset import Hosted, Toolset
from envserver.workers.authoring.user import User
from envserver.workers.config import Choice
from envserver.workers.errors import ConfigError
from envserver.workers.options import nearest
from envserver.workers.retries import RetryPolicy
from envserver.workers.tools.hosts import Host, LocalHost
from envserver.workers.tools.methods import RESPOND


class Hosts:
    """All of one environment's hosts."""

    def __init__(
        self,
        taskset: Taskset[Any, Any],
        harness_toolsets: Sequence[type[Toolset]],
        harness_config: Any,
        runtime: Choice,
        retries: RetryPolicy,
    ) -> None:
        self._taskset = taskset
        self._runtime = runtime
        self._retries = retries
        self.tools: list[tuple[Host, ToolsConfig]] = [
            (LocalHost(cls, harness_config, cls.timeout, shared=False), ToolsConfig()) for cls in harness_toolsets
        ]
        self.tools += self._place_toolsets()
        user, settings = taskset.user, taskset.config.user
        if user is not None and not (isinstance(user, type) and issubclass(user, User)):
            raise ConfigError("`user` must be a User class, as in `user = MyUser`")
        if user and list(inspect.signature(user.respond).parameters)[1:] != ["rollout"]:
            raise ConfigError(f"{user.__name__}.respond must take (self, rollout); the task goes to setup_task")
        self.user = self._place("user", user, settings) if user or settings.url else None

    @property
    def _all(self) -> list[Host]:
        return [host for host, _ in self.tools] + ([self.user] if self.user else [])

    async def start(self) -> None:
        for host in self._all:
            await host.start()
        owners: dict[str, Host] = {}
        for host, _ in self.tools:
            for tool in host.tools:
                if owners.setdefault(tool.name, host) is not host:
                    raise ConfigError(f"{owners[tool.name].name} and {host.name} both have a tool {tool.name!r}")
        if self.user and RESPOND not in (tool.name for tool in self.user.tools):
            raise ConfigError(f"the user's MCP server has no tool {RESPOND!r}")

    async def close(self) -> None:
        for host in self._all:
            await host.close()

    def _place_toolsets(self) -> list[tuple[Host, ToolsConfig]]:
        classes = self._taskset.toolsets
        if not isinstance(classes, tuple | list) or not all(
            isinstance(cls, type) and issubclass(cls, Toolset) for cls in classes
        ):
            raise ConfigError("`toolsets` must be a tuple of Toolset classes, as in `toolsets = (MyTools,)`")
        settings = {_key(name): config for name, config in self._taskset.config.tools.items()}
        known = {_key(cls.__name__): cls for cls in classes}
        if len(known) < len(classes):
            raise ConfigError("two of its toolsets have the same name")
        for name, config in settings.items():
            if name not in known and not config.url:
                raise ConfigError(f"unknown toolset {name!r}; {nearest(name, known)}")
        settings = dict.fromkeys(known, ToolsConfig()) | settings
        return [(self._place(name, known.get(name), config), config) for name, config in settings.items()]

    def _place(self, name: str, cls: type[Hosted] | None, settings: PlacementConfig) -> Host:
        timeout = settings.timeout or (cls or Hosted).timeout
        if settings.url or cls is None:
            from envserver.workers.tools.remote import RemoteHost

            return RemoteHost(name, settings, timeout)
        placement = settings.placement or ("runtime" if settings.runtime else cls.placement)
        if placement == "runtime":
            from envserver.workers.tools.sandboxed import SandboxedHost

            return SandboxedHost(cls, self._taskset, settings.runtime or self._runtime, self._retries, timeout)
        if placement not in ("beside", "shared"):
            raise ConfigError(f"{cls.__name__}.placement is {placement!r}; choose from: beside, shared, runtime")
        if settings.runtime:
            raise ConfigError(f"{name} has a runtime set, which the placement {placement!r} does not use")
        return LocalHost(cls, self._taskset.config, timeout, shared=placement == "shared")


def _key(name: str) -> str:
    """Normalise a toolset's name, so that `WebSearch`, `web-search` and `web_search` are one."""
    return name.lower().replace("-", "").replace("_", "")
