"""A rollout as a harness sees it."""

from __future__ import annotations

import asyncio
import copy
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

import structlog

from envserver.protocol.output import Message
from envserver.workers import user_code
from envserver.workers.authoring.content import concatenate
from envserver.workers.authoring.rollout import Rollout
from envserver.workers.authoring.state import StateGuard
from envserver.workers.authoring.taskset import Task
from envserver.workers.authoring.user import Conversation
from envserver.workers.errors import RolloutFault, TasksetError
from envserver.workers.inference.calls import ContextOverflow
from envserver.workers.runtimes.base import Runtime
from envserver.workers.session.clock import Clock
from envserver.workers.session.session import Policy, Session
from envserver.workers.tools.toolbox import Toolbox

if TYPE_CHECKING:
    from envserver.workers.running.environment import Environment
    from envserver.workers.running.services import Services
    from envserver.workers.tools.hosts import Call, Host
    from envserver.workers.tools.placement import Hosts

log = structlog.get_logger()


@dataclass(frozen=True)
class ProxyAccess:
    """How a program in the rollout's runtime calls the model."""

    url: str
    """Without /v1."""
    secret: str
    """The API key. It opens this rollout alone, and only while it lasts."""


class Episode:
    tools: Toolbox | None = None
    """The taskset's tools and the harness's own, if there are any."""
    _user: Conversation | None = None
    _opening: Message | None = None
    _access: ProxyAccess | None = None
    _fault: RolloutFault | None = None

    def __init__(
        self, rollout_id: str, task: Task, policy: Policy, environment: Environment, services: Services
    ) -> None:
        self.task = task
        state: Any = environment.taskset.state() if environment.taskset.state else {}
        info = copy.deepcopy(task.info) if task.info else {}
        self.rollout: Rollout = Rollout(rollout_id, state=state, info=info, _runtime=self.runtime, _services=services)
        self._environment = environment
        self._services = services
        self._clock = Clock(min(task.time_limit or math.inf, services.config.timeout.rollout))
        stops = self._stop_reason if environment.stops else None
        self.session = Session(services.inference, policy, self.rollout, services.config.limits, self._clock, stops)
        self._runtime: asyncio.Task[Runtime] | None = None
        self._cleanup: AsyncExitStack | None = None

    @property
    def messages(self) -> list[Message]:
        """The conversation's opening, as a new list."""
        messages, system = _prompt(self.task), self.task.system_prompt
        if self._opening:
            messages.append(self._opening)
        if system:
            messages.insert(0, {"role": "system", "content": system})
        if self._environment.harness.has_system_prompt or not messages or messages[0].get("role") != "system":
            return messages
        _warn_of_folding(self._environment.name)
        return _fold(messages[0]["content"], messages[1:])

    async def runtime(self) -> Runtime:
        """The rollout's sandbox, started on first use. Waiting for it does not use the policy's time."""
        if self._runtime is None:
            environment = self._environment
            self._runtime = asyncio.create_task(environment.runtimes.acquire(environment.sandbox_for(self.task)))
            self._on_close.push_async_callback(self._release, self._runtime)
        if self._runtime.done():
            return self._runtime.result()
        with self._clock.stopped():
            return await asyncio.shield(self._runtime)

    async def proxy(self) -> ProxyAccess:
        """Opens the interception proxy to programs in this rollout's runtime."""
        runtime, proxy = await self.runtime(), self._services.proxy
        url = self._access.url if self._access else await runtime.reach(await proxy.start())
        if self._access is None:
            self._access = ProxyAccess(url, proxy.admit(self.session))
            self._on_close.callback(proxy.revoke, self._access.secret)
        return self._access

    async def mcp_url(self) -> str | None:
        """Where a program in the runtime finds the tools, if there are any. `proxy().secret` is the bearer token."""
        if self.tools is None:
            return None
        from envserver.workers.tools.mcp_route import route

        access = await self.proxy()
        self._services.proxy.mount(access.secret, "/mcp", route(self.tools))
        return f"{access.url}/mcp"

    async def user_message(self) -> Message | None:
        """The user's answer to the model's latest reply. None if the user has finished, or there is none."""
        if self._user is None:
            return None
        self._user.hear([{"role": "assistant", "content": self.rollout.reply}])
        try:
            with self._clock.stopped():
                return await self._user.next_message()
        except ContextOverflow:  # the policy's own words filled it, so the rollout is scored
            self.rollout.stop_condition, self.rollout.is_truncated = "context_length", True
            return None
        except RolloutFault as fault:
            self._fail(fault)
            raise

    @cached_property
    def _state(self) -> StateGuard:
        return StateGuard(self.rollout)

    @asynccontextmanager
    async def _authors_code(self, what: str, timeout: float) -> AsyncIterator[None]:
        """One update of the state, in which whatever goes wrong is the taskset's fault."""
        with user_code.Blame(TasksetError, what):
            try:
                async with self._state.update(), asyncio.timeout(timeout) as limit:
                    yield
            except TimeoutError:
                if not limit.expired():
                    raise
                raise TasksetError(f"{what} did not finish in {timeout:g} s") from None

    async def _hook(self, name: str, method: Callable[[Any, Rollout], Any], timeout: float) -> Any:
        async with self._authors_code(name, timeout):
            return await user_code.call(method, self.task, self.rollout)

    async def _open(self, hosts: Hosts) -> None:
        if hosts.tools:
            self.tools = Toolbox(self._state, self._fail)
            for host, config in hosts.tools:
                self.tools._add(host, await self._open_host(host), config.max_output)
        if hosts.user:
            call, model = await self._open_host(hosts.user), self._environment.taskset.config.user
            self._user = Conversation(hosts.user, call, model, self.rollout, self._state)
            messages = _prompt(self.task)
            self._user.hear(messages)
            if not messages or messages[-1].get("role") in ("system", "assistant"):
                self._opening = await self._user.next_message()
                if self._opening is None:
                    raise TasksetError("the task has no prompt, and the user said nothing", retryable=False)

    async def _open_host(self, host: Host) -> Call:
        async with self._authors_code(f"{host.name}.setup_task", self._services.config.timeout.setup):
            return await host.open(self)

    def _drive(self, harness: Awaitable[None]) -> Awaitable[None]:
        return self._drive_with_hosts(harness) if self.tools or self._user else self.session._drive(harness)

    async def _drive_with_hosts(self, harness: Awaitable[None]) -> None:
        try:
            await self.session._drive(harness)
        except Exception:
            if self._fault is None:
                raise
        finally:
            if self.tools:
                await self.tools._close()
        if self._fault:
            raise self._fault

    def _fail(self, fault: RolloutFault) -> None:
        """Ends the rollout unscored, even if the harness never hears of the fault, or carries on."""
        self._fault = self._fault or fault
        self._clock.interrupt()

    @property
    def _on_close(self) -> AsyncExitStack:
        self._cleanup = self._cleanup or AsyncExitStack()
        return self._cleanup

    async def _close(self) -> None:
        # Both refer back to this episode, and a cycle would keep its tokens in memory until the next collection.
        self.rollout._runtime = self.tools = None
        if self._cleanup:
            await self._cleanup.aclose()

    async def _release(self, starting: asyncio.Task[Runtime]) -> None:
        if not starting.cancel() and not starting.cancelled() and not starting.exception():
            await self._environment.runtimes.release(starting.result())

    async def _stop_reason(self) -> str | None:
        for stop in self._environment.stops:
            if await self._hook(stop.name, stop.method, self._services.config.timeout.score):
                return stop.name
        return None


def _prompt(task: Task) -> list[Message]:
    return [{"role": "user", "content": task.prompt}] if isinstance(task.prompt, str) else list(task.prompt or ())


@cache
def _warn_of_folding(taskset: str) -> None:
    log.warning("this harness has no system message, so the system prompt is folded into the prompt", taskset=taskset)


def _fold(system: Any, messages: list[Message]) -> list[Message]:
    while messages and messages[0].get("role") == "system":
        system, messages = concatenate(system, messages[0]["content"]), messages[1:]
    if not messages or messages[0].get("role") != "user":
        return [{"role": "user", "content": system}, *messages]
    return [messages[0] | {"content": concatenate(system, messages[0]["content"])}, *messages[1:]]
