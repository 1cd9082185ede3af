"""Starts sandboxes within the provider's limits, keeps some warm, and sees that each one is destroyed."""

import asyncio
from collections.abc import Awaitable, Coroutine
from functools import partial
from typing import Any, TypeVar

import structlog

from envserver.workers.errors import ConfigError, SandboxError
from envserver.workers.retries import RetryPolicy
from envserver.workers.runtimes.base import (
    Runtime,
    Sandbox,
    Snapshot,
    has_nothing_to_destroy,
    start_on_first_use,
    suggest_runtime,
    uninterrupted,
)
from envserver.workers.runtimes.capacity import Capacity
from envserver.workers.runtimes.reaper import RuntimeKind, reap_forever
from envserver.workers.runtimes.start_limiter import StartLimiter
from envserver.workers.runtimes.warm import WarmSandboxes

log = structlog.get_logger()
T = TypeVar("T")


class RuntimePool:
    """Starts and destroys one runtime's sandboxes, for one taskset or toolset. No sandbox is used twice."""

    def __init__(self, name: str, options: dict[str, Any], retries: RetryPolicy) -> None:
        self._kind = RuntimeKind.find(name, options)
        self.name = name
        self.config = self._kind.config
        self._retries = retries
        self._limiter: StartLimiter | None = None
        self._checked: set[Sandbox] = set()
        self._warm: dict[Sandbox, WarmSandboxes] = {}
        self._live: set[Runtime] = set()
        self._starting: set[asyncio.Task[Any]] = set()
        self._stopping: set[asyncio.Task[Any]] = set()
        self._reaper: asyncio.Task[None] | None = None
        self._capacity = Capacity(self._live, self.config.capacity_wait)
        self._closed = False

    @property
    def has_snapshots(self) -> bool:
        return self._kind.cls.snapshot is not Runtime.snapshot

    def check(self, sandbox: Sandbox) -> None:
        """Raises ConfigError if such a sandbox cannot work here."""
        if sandbox in self._checked:
            return
        resolved = self.config.resolve(sandbox)
        if resolved.isolated and not self._kind.cls.isolates:
            raise ConfigError(
                f"this taskset runs model-written code, and the {self.name} runtime does not isolate it; "
                f"{suggest_runtime('sandbox or docker')}"
            )
        self._kind.cls.check(self.config, resolved)
        self._checked.add(sandbox)

    async def start(self, sandbox: Sandbox) -> None:
        """Begins to reap orphans, and to keep sandboxes of this kind warm."""
        self._open()
        if sandbox not in self._warm and not self._closed:
            self._warm[sandbox] = WarmSandboxes(self.config, partial(self._begin, sandbox), self._abandon)

    async def acquire(self, sandbox: Sandbox, origin: Snapshot | None = None, is_second: bool = False) -> Runtime:
        """Return a started sandbox that nobody has used, with the files of `origin`. Give it back with `release`.

        `is_second` says that the caller already holds a sandbox of this pool.
        """
        if self._closed:
            raise SandboxError("the worker is shutting down", retryable=False)
        self._open()
        if (
            self._kind.cls.start is start_on_first_use
            and sandbox in self._checked
            and not self.config.starts_per_second
        ):
            self._live.add(runtime := self._kind.cls(self.config, sandbox))  # a start's tasks would be most of its cost
            return runtime
        warm = None if origin else self._warm.get(sandbox)
        starting = (warm.take() if warm else None) or self._begin(sandbox, origin, is_second)
        try:
            await asyncio.wait([starting])
        except asyncio.CancelledError:
            self._abandon(starting)
            raise
        if starting.cancelled():
            raise SandboxError("the worker is shutting down", retryable=False)
        return starting.result()

    async def release(self, runtime: Runtime) -> None:
        """Destroy the sandbox, even if the caller is cancelled. A failure is logged and retried, not raised."""
        for warm in self._warm.values():
            warm.is_recurring = True
        destroying = self._destroy(runtime)
        await (destroying if has_nothing_to_destroy(runtime) else asyncio.shield(_tracked(destroying, self._stopping)))

    async def close(self) -> None:
        self._closed = True
        while self._warm:
            self._warm.popitem()[1].close()
        await uninterrupted(self._destroy_all())

    def _open(self) -> StartLimiter:
        """Start the reaper and join the start limiter, on first use: a pool may be made outside the event loop."""
        self._reaper = self._reaper or asyncio.create_task(reap_forever(self._kind))
        self._limiter = self._limiter or StartLimiter.join(self._kind.cls, self.config)
        return self._limiter

    async def _destroy_all(self) -> None:
        tasks = [*self._starting, *([self._reaper] if self._reaper else [])]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        if limiter := self._limiter:
            self._limiter = None
            limiter.leave(self.config)
        await asyncio.gather(*self._stopping)
        await asyncio.gather(*map(self._destroy, list(self._live)))

    def _begin(
        self, sandbox: Sandbox, origin: Snapshot | None = None, is_second: bool = False
    ) -> asyncio.Task[Runtime]:
        def attempt() -> Awaitable[Runtime]:
            return self._retries.run(lambda: self._start_one(sandbox, origin))

        starting = _tracked(self._capacity.start(attempt, is_second), self._starting)
        starting.add_done_callback(lambda task: task.cancelled() or task.exception())  # a warm one may go unclaimed
        return starting

    def _abandon(self, starting: asyncio.Task[Runtime]) -> None:
        if not starting.cancel() and not starting.cancelled() and not starting.exception():
            _tracked(self._destroy(starting.result()), self._stopping)

    async def _start_one(self, sandbox: Sandbox, origin: Snapshot | None) -> Runtime:
        if sandbox not in self._checked:  # a task's own needs, which start-up did not see
            try:
                await asyncio.to_thread(self.check, sandbox)
            except ConfigError as error:
                raise SandboxError(str(error), retryable=False) from None
        async with self._open().slot():
            runtime = self._kind.cls(self.config, sandbox)
            runtime.origin = origin
            self._live.add(runtime)
            try:
                # A start that is cut short can still make a container, after `stop` has looked for it.
                await uninterrupted(self._start_in_time(runtime))
            except BaseException:
                await uninterrupted(self._destroy(runtime))
                raise
        return runtime

    async def _start_in_time(self, runtime: Runtime) -> None:
        try:
            async with asyncio.timeout(self.config.start_timeout):
                await runtime.start()
        except TimeoutError:
            raise SandboxError(f"a {self.name} sandbox did not start in {self.config.start_timeout:g} s") from None
        except OSError as error:
            raise SandboxError(f"a {self.name} sandbox did not start: {error}") from error

    async def _destroy(self, runtime: Runtime) -> None:
        if runtime not in self._live:
            return
        try:
            await self._retries.run(runtime.stop)
        except Exception as error:  # the reaper would leave it for as long as this worker lives
            log.warning("could not destroy a sandbox", runtime=self.name, label=str(runtime.label), error=str(error))
            asyncio.get_running_loop().call_later(self.config.reap_interval, self._destroy_again, runtime)
        else:
            self._live.discard(runtime)

    def _destroy_again(self, runtime: Runtime) -> None:
        if not self._closed:
            _tracked(self._destroy(runtime), self._stopping)


def _tracked(work: Coroutine[Any, Any, T], tasks: set[asyncio.Task[Any]]) -> asyncio.Task[T]:
    task = asyncio.create_task(work)
    tasks.add(task)
    task.add_done_callback(tasks.discard)
    return task
