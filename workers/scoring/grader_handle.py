"""The worker's end of one grader process: the calls that it was given, and their time limits."""

import asyncio
import contextlib
import io
import os
import pickle
import socket
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import psutil

from envserver.workers.errors import ScoringError
from envserver.workers.scoring.grader_process import ANSWER_HEAD, kill_descendants, take_permits


@dataclass(slots=True)
class Call:
    function: Callable[..., object]
    request: bytes
    timeout: float
    answer: asyncio.Future[bytes]
    """Cancelled if the caller has gone."""


class Grader(asyncio.Protocol):
    def __init__(self, on_free: Callable[["Grader"], None], on_lost: Callable[["Grader"], None]) -> None:
        self.calls: deque[Call] = deque()
        """Unanswered. The first is running."""
        self.sent_at = 0.0
        self.cpu_seconds = 0.0
        """What it and its children had used by its last answer, or when it was killed."""
        self._on_free = on_free
        self._on_lost = on_lost
        self._transport: asyncio.Transport | None = None
        self._process: psutil.Process | None = None
        self._unread = bytearray()
        self._began = self._cpu_before = 0.0
        self._was_late = False
        self._unsent = 0

    @property
    def has_started(self) -> bool:
        return self._process is not None

    async def fork(self, template: socket.socket) -> None:
        """`on_free` is called when the process is ready."""
        with contextlib.ExitStack() as undo:
            permits, self._grant = os.pipe()
            self._permits = io.FileIO(permits)
            undo.callback(self._close_permits)
            os.set_blocking(permits, False)
            ours, theirs = socket.socketpair()
            undo.enter_context(ours)
            with theirs:
                try:
                    socket.send_fds(template, [b"!"], [theirs.fileno(), permits])
                except BrokenPipeError:
                    os._exit(1)  # something killed the template; only a new worker can score again
            undo.pop_all()
        await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=ours)

    def run(self, calls: list[Call]) -> None:
        assert self._transport
        self.calls.extend(calls)
        self.sent_at = self._began = time.monotonic()
        if len(calls) > 1:
            os.write(self._grant, bytes(len(calls) - 1))
        self._transport.write(pickle.dumps([call.request for call in calls]))
        self._unsent = self._transport.get_write_buffer_size()

    def take_back(self) -> list[Call]:
        """The calls that have not started, and now never will here."""
        count = take_permits(self._permits, len(self.calls)) if len(self.calls) > 1 else 0
        return [self.calls.pop() for _ in range(count)][::-1]

    def excuse(self, seconds: float) -> None:
        """Give the running call this much more time."""
        self._began = min(self._began + seconds, time.monotonic())

    def check(self) -> None:
        """Kills the process if its call is abandoned, or is late at two checks in a row.

        If it was the worker that stood still, it reads the answer between the two.
        """
        assert self._transport
        if (unsent := self._transport.get_write_buffer_size()) < self._unsent:  # the call was still on its way there
            self._unsent, self._began = unsent, time.monotonic()
        call = self.calls[0]
        is_late = time.monotonic() - self._began > call.timeout and not self._is_starved(call.timeout)
        if is_late and self._was_late and not call.answer.done():
            call.answer.set_exception(TimeoutError())
        self._was_late = is_late
        if call.answer.done():
            self.kill()

    def kill(self) -> None:
        if self._transport:
            self._transport.abort()
        if self._process:
            kill_descendants(self._process)
            with contextlib.suppress(psutil.Error, OSError):
                self.cpu_seconds = max(self.cpu_seconds, sum(self._process.cpu_times()[:4]))
            with contextlib.suppress(psutil.Error, OSError):
                self._process.kill()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        unread = self._unread
        unread += data
        self._began, self._was_late = time.monotonic(), False  # part of an answer, too, shows that the call has ended
        while len(unread) >= ANSWER_HEAD.size:
            size, own_cpu, childrens_cpu = ANSWER_HEAD.unpack_from(unread)
            if len(unread) < (end := ANSWER_HEAD.size + size):
                return
            answer = bytes(unread[ANSWER_HEAD.size : end])
            del unread[:end]
            self._cpu_before, self.cpu_seconds, self._unsent = own_cpu, own_cpu + childrens_cpu, 0
            if self._process is None:
                self._process = psutil.Process(int(answer))
            elif not (call := self.calls.popleft()).answer.done():
                call.answer.set_result(answer)
            if not self.calls:
                self._on_free(self)

    def connection_lost(self, error: Exception | None) -> None:
        self._close_permits()  # first, since killing takes a descriptor, and there may be no other left
        self.kill()
        if self.calls and not (call := self.calls.popleft()).answer.done():
            call.answer.set_exception(ScoringError(f"{call.function.__name__} ended its process"))
        self._on_lost(self)

    def _is_starved(self, timeout: float) -> bool:
        """It is ready to run, and has had less CPU than its limit. A busy machine must not change a score."""
        assert self._process
        with contextlib.suppress(psutil.Error, OSError):
            if self._process.status() == psutil.STATUS_RUNNING:
                return sum(self._process.cpu_times()[:2]) - self._cpu_before < timeout
        return False

    def _close_permits(self) -> None:
        self._permits.close()
        os.close(self._grant)
