"""This host's worker processes: starts them, restarts them with back-off, and leaves none behind."""

import asyncio
import contextlib
import os
import secrets
import signal
import socket
import sys
import time
from collections.abc import Callable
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
class _Child:
    name: str
    process: asyncio.subprocess.Process
    lifeline: asyncio.StreamWriter
    ready_at: float | None = None
    failure: str | None = None

    def signal(self, number: int) -> None:
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.process.pid, number)


class Pool:
    def __init__(self, address: str, key: Path | None, on_exit: Callable[[bytes, str], None] | None = None) -> None:
        self._arguments = [address, *([str(key)] if key else [])]
        self._on_exit = on_exit
        self._seats: dict[asyncio.Task[None], _Child | None] = {}
        """A seat is a task that keeps one worker running. It has no child between a death and the restart."""
        self._retiring: set[asyncio.Task[None]] = set()
        self._started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._closing = False

    @property
    def size(self) -> int:
        return len(self._seats) - len(self._retiring)

    @property
    def all_ready(self) -> bool:
        return all(child and child.ready_at for child in self._seats.values())

    @property
    def empty(self) -> bool:
        return not self._seats

    async def start(self, size: int) -> None:
        """Returns when all have joined. Until then a failure is raised, since a restart would only repeat it."""
        for _ in range(size):
            self.grow()
        if not size:
            self._started.set_result(None)
        await asyncio.shield(self._started)

    def grow(self) -> None:
        seat = asyncio.create_task(self._keep_filled())
        self._seats[seat] = None
        seat.add_done_callback(self._vacate)

    def shrink(self) -> None:
        """The newest worker finishes its rollouts, and is not replaced."""
        seat = next(seat for seat in reversed(self._seats) if seat not in self._retiring)
        self._retiring.add(seat)
        if child := self._seats[seat]:
            child.signal(signal.SIGTERM)

    def kill(self, name: bytes) -> None:
        for child in self._seats.values():
            if child and child.name.encode() == name:
                child.signal(signal.SIGKILL)

    async def close(self) -> None:
        """Workers cancel their rollouts and destroy their sandboxes; any that takes too long is killed."""
        self._closing = True
        self._started.cancel()
        for seat, child in self._seats.items():
            if child:
                child.lifeline.close()
            else:
                seat.cancel()
        if seats := list(self._seats):
            await asyncio.wait(seats, timeout=_CLEANUP_WAIT)
            for child in filter(None, self._seats.values()):
                child.signal(signal.SIGKILL)
            await asyncio.wait(seats)

    def _vacate(self, seat: asyncio.Task[None]) -> None:
        del self._seats[seat]
        self._retiring.discard(seat)

    async def _keep_filled(self) -> None:
        seat, backoff = asyncio.current_task(), 0.0
        assert seat
        while seat not in self._retiring:
            try:
                served_for, failure = await self._run_one(seat)
            except OSError as error:
                served_for, failure = 0.0, f"a worker could not be started: {error}"
            if self._closing or seat in self._retiring:
                return
            if not self._started.done():
                self._started.set_exception(ConfigError(failure or "a worker stopped while starting"))
                return
            backoff = 0.0 if served_for > _STEADY_AFTER else min(_LONGEST_BACKOFF, 2 * backoff or _FIRST_BACKOFF)
            if failure:
                log.warning("restarting a worker", reason=failure, wait=backoff)
            await asyncio.sleep(backoff)

    async def _run_one(self, seat: asyncio.Task[None]) -> tuple[float, str | None]:
        """Runs a worker to its end. Returns the seconds for which it served, and what went wrong."""
        child, reports = await self._spawn()
        self._seats[seat] = child
        if self._closing or seat in self._retiring:  # decided while it was being started
            child.signal(signal.SIGTERM)
        listening = asyncio.create_task(self._listen(seat, child, reports))
        code = await child.process.wait()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(child.process.pid, signal.SIGKILL)  # its graders
        reason = f"it was killed by signal {-code}" if code < 0 else f"it exited with code {code}"
        if self._on_exit:
            self._on_exit(child.name.encode(), reason)
        await asyncio.wait([listening], timeout=0.5)  # its last words
        child.lifeline.close()
        self._seats[seat] = None
        served_for = time.monotonic() - child.ready_at if child.ready_at else 0.0
        return served_for, child.failure or (f"worker {child.name} is gone: {reason}" if code else None)

    async def _spawn(self) -> tuple[_Child, asyncio.StreamReader]:
        name = f"{socket.gethostname()[:64]}-{secrets.token_hex(4)}"
        ours, theirs = socket.socketpair()
        with theirs:
            reports, lifeline = await asyncio.open_unix_connection(sock=ours)
            process = await asyncio.create_subprocess_exec(
                # -P: a math.py in the working folder must not replace the standard one.
                *(sys.executable, "-P", "-m", "envserver.workers", str(theirs.fileno()), name, *self._arguments),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=sys.__stderr__,  # a taskset's prints stay out of a command's results
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the parent, which drains
                env={"PYTHONHASHSEED": "0", **os.environ},  # sets iterate alike in every worker
            )
        return _Child(name, process, lifeline), reports

    async def _listen(self, seat: asyncio.Task[None], child: _Child, reports: asyncio.StreamReader) -> None:
        with contextlib.suppress(ConnectionError):
            async for line in reports:
                if line == READY:
                    child.ready_at = time.monotonic()
                    if self.all_ready and not self._started.done():
                        self._started.set_result(None)
                elif line == LEAVING:
                    self._replace(seat)
                else:
                    child.failure = line.decode(errors="replace").strip()

    def _replace(self, seat: asyncio.Task[None]) -> None:
        """Its last rollouts may take long, so its successor starts now; but a leak must not pile workers up."""
        if not self._closing and seat not in self._retiring and len(self._retiring) < self.size:
            self._retiring.add(seat)
            self.grow()
