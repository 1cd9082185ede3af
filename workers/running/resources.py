"""The one owner of all that a rollout holds: its agents, sandbox, proxy secret, tools, user and clean-up."""

import asyncio
import copy
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import cached_property, partial
from typing import Any

import structlog

from envserver.protocol.output import POLICY, Message
from envserver.workers import user_code
from envserver.workers.authoring.rollout import Answer, Rollout, disown
from envserver.workers.authoring.state import StateGuard
from envserver.workers.authoring.taskset import Task
from envserver.workers.config import SideModel
from envserver.workers.errors import HostError, RolloutFault, SandboxError, TasksetError
from envserver.workers.harnesses.episode import ProxyAccess
from envserver.workers.inference.calls import ContextOverflow, Model
from envserver.workers.running.agents import Agents
from envserver.workers.running.environment import Environment
from envserver.workers.running.opening import opening_messages, prompt_messages, without_system_prompt
from envserver.workers.running.services import Services
from envserver.workers.runtimes import host_health
from envserver.workers.runtimes.base import Runtime, Sandbox, uninterrupted
from envserver.workers.runtimes.process import KILLED
from envserver.workers.session.outcome import Outcome
from envserver.workers.session.session import CallSettings, RolloutStopped, Session
from envserver.workers.timing.time_limit import TimeLimit, was_frozen_since
from envserver.workers.tools.conversation import Conversation
from envserver.workers.tools.hosts import Call, Host, Visit
from envserver.workers.tools.placement import Hosts
from envserver.workers.tools.toolbox import Toolbox

log = structlog.get_logger()


class RolloutResources:
    """One try of one rollout. `Episode` is its face to a harness, and `Rollout` its face to a taskset."""

    agents: Agents
    tools: Toolbox | None = None
    _user: Conversation | None = None
    _user_opening: Message | None = None
    _starting_runtime: asyncio.Task[Runtime] | None = None
    _is_closed = False
    is_closing = False

    def __init__(self, rollout_id: str, task: Task, environment: Environment, services: Services) -> None:
        state: Any = environment.taskset.state() if environment.taskset.state else {}
        info = copy.deepcopy(task.info) if task.info else {}
        self.task = task
        self.rollout: Rollout = Rollout(rollout_id, state=state, info=info, _owner=self)
        self.outcome = Outcome(self.rollout, environment.time_limit(task))
        self._environment = environment
        self._services = services
        self._accesses: dict[Session, ProxyAccess] = {}
        self._fresh_sandboxes: list[Runtime] = []
        self._waits: list[str] = []
        self._began = time.monotonic()
        self._closers: list[Callable[[], Awaitable[object]]] = []

    def add_agents(self, model: Model, settings: CallSettings) -> None:
        names, stop_reason = self._environment.agents, self._stop_reason if self._environment.stops else None
        self.agents = Agents(
            names, model, settings, self._services, self.rollout, self.outcome, self.task.prompt, stop_reason
        )

    # What the life cycle calls.

    async def set_up(self) -> None:
        """Start the sandbox if it is sure to be needed, run the taskset's setup, and open the tools and the user."""
        environment, hosts = self._environment, self._environment.hosts
        # A tool that had to wait for the sandbox would time out, and that would be scored as the policy's failure.
        tools_need_it = hosts and hosts.tools and (self.task.sandbox or environment.taskset.sandbox)
        if environment.harness.uses_runtime or tools_need_it:
            await self.runtime()
        if environment.has_teardown:
            teardown = partial(user_code.call, environment.taskset.teardown, self.task, self.rollout)
            self._on_teardown("teardown", teardown)
        if environment.has_setup:
            await self.call_hook("setup", environment.taskset.setup, environment.timeout.setup)
        if hosts:
            await self._open_hosts(hosts)

    async def call_hook(self, name: str, method: Callable[[Any, Rollout], Any], timeout: float) -> Any:
        async with self._authors_code(name, timeout):
            return await user_code.call(method, self.task, self.rollout)

    @property
    def may_have_met_host_fault(self) -> bool:
        return bool(self._starting_runtime or self._fresh_sandboxes) or host_health.was_told_to_stop()

    async def rule_out_host(self, judged_since: float, fault: RolloutFault | None = None) -> None:
        """Raise HostError if the host has failed this rollout, even if its code caught that, or never saw it.

        `judged_since` is when its harness ended. A rollout that a host disturbed is void whatever it scored, since
        keeping only the good ones would bias the rewards.
        """
        starting, sandboxes = self._starting_runtime, self._fresh_sandboxes
        if starting and starting.done() and not starting.cancelled() and not starting.exception():
            sandboxes = [starting.result(), *sandboxes]
        for sandbox in sandboxes:
            await sandbox.rule_out_host(KILLED if isinstance(fault, SandboxError) else 0)
        # Tools and rewards may start processes of their own.
        if host_health.all_were_signalled(self._began if self._environment.hosts else judged_since):
            raise HostError(host_health.STOPPED)
        if sandboxes and was_frozen_since(judged_since):  # tests have timers that we cannot stop
            raise HostError("the worker's host stood still while the rollout was being scored")

    async def close(self) -> None:
        """Run the teardowns, latest first, and then destroy the sandbox. Cancelling the caller cuts neither short."""
        self.is_closing = True
        self.outcome.abandon()
        try:
            if self._closers or self._starting_runtime:  # most rollouts hold nothing
                await uninterrupted(self._close_all())
        finally:
            self._is_closed = True

    def waits_for(self) -> list[str]:
        """Name what the rollout is waiting for, apart from its rewards."""
        waits = [*self._waits, *(f"tool {name}" for name in (self.tools.running if self.tools else ()))]
        if self._starting_runtime and not (self._starting_runtime.done() or self.is_closing):
            waits.append("its sandbox to start")
        for name, session in self.agents.sessions.items():
            if session.is_waiting:
                waits.append("the model" if name == POLICY else f"the model, as {name}")
        return waits

    def release_rollout(self) -> None:
        """Break the references back to this object, which would keep its tokens in memory until a collection."""
        disown(self.rollout)
        self.tools = self._user = None
        self.agents.stop_reason = None
        self.agents.sessions.clear()

    # What a harness calls, through `Episode`, and a taskset, through `Rollout`.

    def opening_messages(self) -> list[Message]:
        messages, environment = opening_messages(self.task, self._user_opening), self._environment
        return messages if environment.harness.has_system_prompt else without_system_prompt(messages, environment.name)

    async def runtime(self) -> Runtime:
        if self._is_closed:
            raise TasksetError("the runtime is gone, or out of this function's reach", retryable=False)
        if self._starting_runtime is None:
            sandbox = self._environment.sandbox_for(self.task)
            self._starting_runtime = asyncio.create_task(self._environment.sandboxes.acquire(self.task, sandbox, True))
        if self._starting_runtime.done():
            return self._starting_runtime.result()
        with self.outcome.time_limit.stopped():
            return await asyncio.shield(self._starting_runtime)

    @asynccontextmanager
    async def fresh_sandbox(self, sandbox: Sandbox | None) -> AsyncIterator[Runtime]:
        environment, limit = self._environment, TimeLimit.innermost()
        wanted = environment.sandbox_for(self.task, sandbox)
        is_tasks_own = wanted == environment.sandbox_for(self.task)
        with limit.stopped(), self.outcome.time_limit.stopped(), self._waiting_for("a fresh sandbox to start"):
            runtime = await environment.sandboxes.acquire(self.task, wanted, is_tasks_own, bool(self._starting_runtime))
        try:
            yield runtime
        finally:
            self._fresh_sandboxes.append(runtime)
            await environment.sandboxes.release(runtime)

    def session(self, agent: str | None, train: bool | None = None, model: str | None = None) -> Session:
        return self.agents.session(agent, train, model)

    async def proxy(self, agent: str | None) -> ProxyAccess:
        session, proxy = self.agents.session(agent), self._services.proxy
        if session not in self._accesses:
            runtime = await self.runtime()
            url = await runtime.reach(await proxy.start())
            if session not in self._accesses:
                self._accesses[session] = ProxyAccess(url, proxy.admit(session))
        return self._accesses[session]

    async def mcp_url(self, agent: str | None) -> str | None:
        if self.tools is None:
            return None
        from envserver.workers.tools.mcp_route import route

        access = await self.proxy(agent)
        self._services.proxy.mount(access.secret, "/mcp", route(self.tools))
        return f"{access.url}/mcp"

    async def user_message(self) -> Message | None:
        if self._user is None:
            return None
        self._user.hear([{"role": "assistant", "content": self.rollout.reply}])
        try:
            with self.outcome.time_limit.stopped(), self._waiting_for("the user"):
                return await self._user.next_message()
        except ContextOverflow:  # the policy's own words filled it, so the rollout is scored
            self.outcome.record_stop("context_length", truncated=True)
            return None
        except RolloutFault as fault:
            self.outcome.fail(fault)
            raise

    async def ask(self, name: str, model: SideModel, messages: list[Message]) -> Answer:
        with self._waiting_for(f"the model, as {name}"):
            return await self.agents.ask(name, model, messages)

    def on_close(self, close: Callable[[], Awaitable[object]]) -> None:
        self._closers.append(close)

    async def _ask_user(self, model: SideModel, messages: list[Message]) -> Answer:
        if self.agents.replay and (reason := self.agents.replay.cut_short_by):
            self.outcome.stop(reason)
            raise RolloutStopped(reason)
        return await self.ask("user", model, messages)

    async def _stop_reason(self) -> str | None:
        for stop in self._environment.stops:
            if await self.call_hook(stop.name, stop.method, self._environment.timeout.score):
                return stop.name
        return None

    @contextmanager
    def _waiting_for(self, what: str) -> Iterator[None]:
        self._waits.append(what)
        try:
            yield
        finally:
            self._waits.remove(what)

    @cached_property
    def _state(self) -> StateGuard:
        return StateGuard(self.rollout)

    @asynccontextmanager
    async def _authors_code(self, what: str, timeout: float) -> AsyncIterator[None]:
        """Run a block as one update of the state, in which whatever goes wrong is the taskset's fault."""
        limit = TimeLimit(timeout)
        with user_code.Blame(TasksetError, what), self._waiting_for(f"the method {what}"):
            try:
                async with self._state.update(), limit:
                    yield
            except TimeoutError:
                if not limit.has_fired:
                    raise
                raise TasksetError(f"{what} did not finish in {timeout:g} s") from None

    async def _open_hosts(self, hosts: Hosts) -> None:
        if hosts.tools:
            self.tools = Toolbox(self._state, self.outcome.fail)
            for host, config in hosts.tools:
                self.tools.add(host, await self._open_host(host), config.max_output)
        if hosts.user:
            call, model = await self._open_host(hosts.user), self._environment.taskset.config.user
            self._user = Conversation(hosts.user, call, partial(self._ask_user, model), self._state)
            messages = prompt_messages(self.task)
            self._user.hear(messages)
            if not messages or messages[-1].get("role") in ("system", "assistant"):
                self._user_opening = await self._user.next_message()
                if self._user_opening is None:
                    raise TasksetError("the task has no prompt, and the user said nothing", retryable=False)

    async def _open_host(self, host: Host) -> Call:
        on_teardown = partial(self._on_teardown, f"{host.name}.teardown")
        async with self._authors_code(f"{host.name}.setup_task", self._environment.timeout.setup):
            return await host.open(Visit(self.task, self.rollout, self.on_close, on_teardown))

    def _on_teardown(self, name: str, teardown: Callable[[], Awaitable[object]]) -> None:
        async def run() -> None:
            async with self._authors_code(name, self._environment.timeout.teardown):
                await teardown()

        self.on_close(run)

    async def _close_all(self) -> None:
        for access in self._accesses.values():
            self._services.proxy.revoke(access.secret)
        while self._closers:
            try:
                with user_code.Blame(TasksetError, "a clean-up"):
                    await self._closers.pop()()
            except RolloutFault as fault:  # the reward does not depend on it, and the others must still run
                log.warning("a teardown failed", rollout=self.rollout.id, error=str(fault))
        self._is_closed = True
        starting = self._starting_runtime
        if starting and not starting.cancel() and not starting.cancelled() and not starting.exception():
            await self._environment.sandboxes.release(starting.result())
