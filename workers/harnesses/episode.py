"""A rollout as a harness sees it."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from envserver.protocol.output import Message
from envserver.workers.authoring.rollout import Rollout
from envserver.workers.authoring.taskset import Task
from envserver.workers.runtimes.base import Runtime
from envserver.workers.session.outcome import Outcome
from envserver.workers.session.session import Session
from envserver.workers.tools.toolbox import Toolbox


@dataclass(frozen=True)
class ProxyAccess:
    """How a program in the rollout's runtime calls the model."""

    url: str
    """Without /v1."""
    secret: str
    """The API key. It opens one agent of this rollout alone, and only while the rollout lasts."""


class Resources(Protocol):
    """The parts of a running rollout that an `Episode` passes its calls to. `running/resources.py` implements it."""

    task: Task
    rollout: Rollout
    outcome: Outcome
    tools: Toolbox | None

    def opening_messages(self) -> list[Message]: ...

    async def runtime(self) -> Runtime: ...

    def session(self, agent: str | None, train: bool | None = None, model: str | None = None) -> Session: ...

    async def proxy(self, agent: str | None) -> ProxyAccess: ...

    async def mcp_url(self, agent: str | None) -> str | None: ...

    async def user_message(self) -> Message | None: ...

    def on_close(self, close: Callable[[], Awaitable[object]]) -> None: ...


class Episode:
    """Gives a harness the task, the model, the tools, the user and the sandbox of one rollout."""

    tools: Toolbox | None = None
    """The taskset's tools and the harness's own, if there are any."""

    def __init__(self, resources: Resources) -> None:
        self._resources = resources
        self.task = resources.task
        self.rollout = resources.rollout
        self.tools = resources.tools

    @property
    def session(self) -> Session:
        """The session of the taskset's first agent, which is usually its only one."""
        return self._resources.session(None)

    def agent(self, name: str, *, train: bool | None = None, model: str | None = None) -> Session:
        """Return an agent's session. Its first use says whether it is trained, as those in `Taskset.agents` are.

        An agent with `train=False` has no loss. It may use a `model` that the operator has named in `--models`.
        """
        return self._resources.session(name, train, model)

    @property
    def messages(self) -> list[Message]:
        """The conversation's opening, as a new list."""
        return self._resources.opening_messages()

    async def runtime(self) -> Runtime:
        """Return the rollout's sandbox, started on first use. Waiting for it does not use the policy's time."""
        return await self._resources.runtime()

    async def proxy(self, agent: str | None = None) -> ProxyAccess:
        """Open the interception proxy to programs in this rollout's runtime. Each agent has a secret of its own."""
        return await self._resources.proxy(agent)

    async def mcp_url(self, agent: str | None = None) -> str | None:
        """Return where a program in the runtime finds the tools, if any. `proxy().secret` is the bearer token."""
        return await self._resources.mcp_url(agent)

    async def user_message(self) -> Message | None:
        """Return the user's answer to the model's latest reply, or None if the user has finished or there is none."""
        return await self._resources.user_message()

    @property
    def cut_by(self) -> str | None:
        """The limit that cut the model's latest reply short, if one did."""
        return self._resources.outcome.cut_by

    def stop(self, reason: str) -> None:
        """Give the rollout `reason` as its stop condition, unless it has one, and refuse further model calls."""
        self._resources.outcome.record_stop(reason, truncated=False)

    def clock_stopped(self) -> AbstractContextManager[None]:
        """Keep a block's time, such as for installing an agent, out of the policy's time."""
        return self._resources.outcome.time_limit.stopped()

    def on_close(self, close: Callable[[], Awaitable[object]]) -> None:
        """Await `close()` when the rollout has been scored, has failed or is cancelled."""
        self._resources.on_close(close)
