"""Runs a costly set-up step once, and starts later sandboxes from a snapshot of its files."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass

import structlog

from envserver.workers.errors import SandboxError
from envserver.workers.runtimes.base import Runtime, Sandbox, Snapshot, uninterrupted
from envserver.workers.runtimes.pool import RuntimePool

log = structlog.get_logger()
Step = Callable[[Runtime], Awaitable[object]]

_MOST_KEPT = 64  # each can hold a file descriptor, however small it is


@dataclass
class _Entry:
    making: asyncio.Task[Snapshot | None]
    users: int = 0
    """Sandboxes that run on the snapshot, or wait for it."""

    @property
    def snapshot(self) -> Snapshot | None:
        making = self.making
        return making.result() if making.done() and not making.cancelled() and not making.exception() else None


class Snapshots:
    """Hands out sandboxes in which a set-up step has been done. Where there are no snapshots, it runs in each."""

    def __init__(self, pool: RuntimePool) -> None:
        self._pool = pool
        self._entries: dict[Hashable, _Entry] = {}  # the least recently used comes first
        self._in_use: dict[Runtime, _Entry] = {}
        self._unsupported: set[Sandbox] = set()
        self._removals: set[asyncio.Task[None]] = set()

    async def acquire(self, sandbox: Sandbox, key: Hashable, step: Step, is_second: bool = False) -> Runtime:
        """Return a new sandbox with the files that `step` leaves. Calls with an equal `key` share one run of it."""
        if not self._pool.has_snapshots or not self._pool.config.snapshot_space or sandbox in self._unsupported:
            return await self._set_up(sandbox, step, is_second)
        entry = self._entries.pop((sandbox, key), None) or _Entry(asyncio.create_task(self._make(sandbox, step)))
        self._entries[sandbox, key] = entry
        entry.users += 1
        try:
            snapshot = await asyncio.shield(entry.making)
            runtime = await (
                self._pool.acquire(sandbox, snapshot, is_second) if snapshot else self._set_up(sandbox, step, is_second)
            )
        except BaseException as error:
            self._leave(entry, is_spoilt=isinstance(error, SandboxError))  # somebody may have pruned it
            raise
        self._in_use[runtime] = entry
        return runtime

    async def release(self, runtime: Runtime) -> None:
        """Destroy any sandbox of the pool."""
        try:
            await uninterrupted(self._pool.release(runtime))
        finally:
            if entry := self._in_use.pop(runtime, None):
                self._leave(entry)

    async def close(self) -> None:
        """Remove every snapshot. Close the pool first."""
        for key in list(self._entries):
            self._drop(key)
        await uninterrupted(asyncio.gather(*self._removals))

    async def _set_up(self, sandbox: Sandbox, step: Step, is_second: bool = False) -> Runtime:
        runtime = await self._pool.acquire(sandbox, is_second=is_second)
        try:
            await step(runtime)
            # A snapshot holds no processes, and a task must behave alike with and without one.
            if not await runtime.kill_all():
                raise SandboxError("the set-up step left a process that would not end")
        except BaseException:
            await self._pool.release(runtime)
            raise
        return runtime

    async def _make(self, sandbox: Sandbox, step: Step) -> Snapshot | None:
        runtime = await self._set_up(sandbox, step)

        async def finish() -> Snapshot | None:
            try:
                return await runtime.snapshot()
            finally:
                await self._pool.release(runtime)

        finishing = asyncio.ensure_future(finish())
        try:
            snapshot = await uninterrupted(finishing)
        except asyncio.CancelledError:  # `_remove` is waiting for the snapshot, if there is one
            return finishing.result()
        if snapshot is None:
            self._unsupported.add(sandbox)
        return snapshot

    def _leave(self, entry: _Entry, is_spoilt: bool = False) -> None:
        """Count one user less, and remove the unused snapshots that there is no room for."""
        entry.users -= 1
        space = int(self._pool.config.snapshot_space)
        for rank, (key, other) in enumerate(reversed(list(self._entries.items()))):
            snapshot = other.snapshot
            fits = snapshot and snapshot.size <= space and rank < _MOST_KEPT and not (is_spoilt and other is entry)
            if not other.users and not fits:
                self._drop(key)
            elif snapshot:
                space = max(0, space - snapshot.size)

    def _drop(self, key: Hashable) -> None:
        removal = asyncio.create_task(self._remove(self._entries.pop(key)))
        self._removals.add(removal)
        removal.add_done_callback(self._removals.discard)

    async def _remove(self, entry: _Entry) -> None:
        entry.making.cancel()
        await asyncio.wait([entry.making])
        try:
            if snapshot := entry.snapshot:
                await snapshot.remove()
        except (SandboxError, OSError) as error:  # it becomes an orphan when this worker ends
            log.warning("could not remove a snapshot", runtime=self._pool.name, error=str(error))
