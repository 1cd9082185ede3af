"""This host's worker processes: starts them, restarts them with back-off, and leaves none behind."""

import asyncio
import contextlib
import os
import secrets
import signal
import socket
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import structlog

from envserver.workers.errors import ConfigError
from envserver.workers.process.parent_link import LEAVING, READY

log = structlog.get_logger()

_FIRST_BACKOFF = 0.1
_LONGEST_BACKOFF = 10.0
_STEADY_AFTER = 5.0
"""Seconds of service after which a worker's death no longer counts as part of a crash loop."""
_CLEANUP_WAIT = 10.0


@dataclass(eq=False)
class _WorkerProcess:
    name: str
    process: asyncio.subprocess.Process
    link: asyncio.StreamWriter
    ready_at: float | None = None
    failure: str | None = None

    def signal(self, number: int) -> None:
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.process.pid, number)


class Pool:
    def __init__(
        self,
        address: str,
        key: Path | None,
        tasksets: Sequence[str] = (),
        generation: int | None = None,
        on_exit: Callable[[bytes, str], None] | None = None,
    ) -> None:
        self.tasksets = tasksets
        """What its workers serve. With none, they serve all that they can."""
        self.failure: str | None = None
        """Why the latest worker could not start, until one can."""
        self._arguments = [address, *([str(key)] if key else []), *(f"--taskset={name}" for name in tasksets)]
        self._arguments += [] if generation is None else [f"--generation={generation}"]
        self._on_exit = on_exit
        self._slots: dict[asyncio.Task[None], _WorkerProcess | None] = {}
        """A slot is a task that keeps one worker running. It has no child between a death and the restart."""
        self._retiring: set[asyncio.Task[None]] = set()
        self._started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._closing = False

    @property
    def size(self) -> int:
        return len(self._slots) - len(self._retiring)

    @property
    def all_ready(self) -> bool:
        return all(child and child.ready_at for child in self._slots.values())

    @property
    def empty(self) -> bool:
        return not self._slots

    async def start(self, size: int) -> None:
        """Starts workers, and waits until all have joined. A failure is raised, since a restart would repeat it."""
        for _ in range(size):
            self.grow()
        if not size:
            self._started.set_result(None)
        await asyncio.shield(self._started)

    def grow(self) -> None:
        slot = asyncio.create_task(self._keep_running())
        self._slots[slot] = None
        slot.add_done_callback(self._forget_slot)

    def shrink(self) -> None:
        """Retires the newest worker, which finishes its rollouts and is not replaced."""
        slot = next(slot for slot in reversed(self._slots) if slot not in self._retiring)
        self._retiring.add(slot)
        if child := self._slots[slot]:
            child.signal(signal.SIGTERM)

    def dismiss(self) -> None:
        """Retires every worker."""
        self._started.cancel()
        while self.size:
            self.shrink()

    def stop_replacing(self) -> None:
        """Leaves the workers to go on until the broker stops them."""
        self._retiring.update(self._slots)

    def kill(self, name: bytes) -> None:
        for child in self._slots.values():
            if child and child.name.encode() == name:
                child.signal(signal.SIGKILL)

    async def close(self) -> None:
        """Stops the workers, which cancel their rollouts and destroy their sandboxes. A slow one is killed."""
        self._closing = True
        self._started.cancel()
        for slot, child in self._slots.items():
            if child:
                child.link.close()
            else:
                slot.cancel()
        if slots := list(self._slots):
            await asyncio.wait(slots, timeout=_CLEANUP_WAIT)
            for child in filter(None, self._slots.values()):
                child.signal(signal.SIGKILL)
            await asyncio.wait(slots)

    def _forget_slot(self, slot: asyncio.Task[None]) -> None:
        del self._slots[slot]
        self._retiring.discard(slot)

    async def _keep_running(self) -> None:
        slot, backoff = asyncio.current_task(), 0.0
        assert slot
        while slot not in self._retiring:
            try:
                served_for, failure = await self._run_one(slot)
            except OSError as error:
                served_for, failure = 0.0, f"a worker could not be started: {error}"
            if self._closing or slot in self._retiring:
                return
            if not self._started.done():
                self._started.set_exception(ConfigError(failure or "a worker stopped while starting"))
            if not self._started.cancelled() and self._started.exception():  # other workers may fail at the same time
                return
            backoff = 0.0 if served_for > _STEADY_AFTER else min(_LONGEST_BACKOFF, 2 * backoff or _FIRST_BACKOFF)
            if failure:
                self.failure = self.failure if served_for else failure
                log.warning("restarting a worker", reason=failure, wait=backoff)
            await asyncio.sleep(backoff)

    async def _run_one(self, slot: asyncio.Task[None]) -> tuple[float, str | None]:
        """Runs a worker to its end. Returns the seconds for which it served, and what went wrong."""
        child, reports = await self._spawn()
        self._slots[slot] = child
        if self._closing or slot in self._retiring:  # decided while it was being started
            child.signal(signal.SIGTERM)
        listening = asyncio.create_task(self._listen(slot, child, reports))
        code = await child.process.wait()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(child.process.pid, signal.SIGKILL)  # its graders
        reason = f"it was killed by signal {-code}" if code < 0 else f"it exited with code {code}"
        if self._on_exit:
            self._on_exit(child.name.encode(), reason)
        await asyncio.wait([listening], timeout=0.5)  # its last words
        child.link.close()
        self._slots[slot] = None
        served_for = time.monotonic() - child.ready_at if child.ready_at else 0.0
        return served_for, child.failure or (f"worker {child.name} is gone: {reason}" if code else None)

    async def _spawn(self) -> tuple[_WorkerProcess, asyncio.StreamReader]:
        name = f"{socket.gethostname()[:64]}-{secrets.token_hex(4)}"
        ours, theirs = socket.socketpair()
        with theirs:
            reports, link = await asyncio.open_unix_connection(sock=ours)
            process = await asyncio.create_subprocess_exec(
                # -P: a math.py in the working folder must not replace the standard one.
                *(sys.executable, "-P", "-m", "envserver.workers", str(theirs.fileno()), name, *self._arguments),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=sys.__stderr__,  # a taskset's prints stay out of a command's results
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the parent, which drains
                env={"PYTHONHASHSEED": "0", **os.environ},  # sets iterate alike in every worker
            )
        return _WorkerProcess(name, process, link), reports

    async def _listen(self, slot: asyncio.Task[None], child: _WorkerProcess, reports: asyncio.StreamReader) -> None:
        with contextlib.suppress(ConnectionError):
            async for line in reports:
                if line == READY:
                    child.ready_at, self.failure = time.monotonic(), None
                    if self.all_ready and not self._started.done():
                        self._started.set_result(None)
                elif line == LEAVING:
                    self._replace(slot)
                else:
                    child.failure = line.decode(errors="replace").strip()

    def _replace(self, slot: asyncio.Task[None]) -> None:
        """Starts a successor at once for a worker that is leaving, unless too many are leaving already.

        The last rollouts may take long, but a leak must not pile workers up.
        """
        if not self._closing and slot not in self._retiring and len(self._retiring) < self.size:
            self._retiring.add(slot)
            self.grow()
