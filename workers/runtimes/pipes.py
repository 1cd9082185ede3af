"""Serves a local command's standard streams, and watches for its exit, on the event loop."""

import asyncio
import contextlib
import os
import subprocess
import sys
from collections.abc import Callable

from envserver.workers.runtimes.process import Capture, Process

_CHUNK = 1 << 20  # the most that a pipe can hold
_FLOOD_PAUSE = 0.002


class Pipes:
    """Feeds a command's input, and captures its output.

    Output is read until its last writer closes it, so that a child in the background is not killed by SIGPIPE.
    """

    def __init__(self, process: Process, stdin: bytes, on_closed: Callable[["Pipes"], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._on_closed = on_closed
        self._unsent = memoryview(stdin)
        self._paused: set[int] = set()
        ends: list[int] = []
        try:
            for _ in range(3):
                ends += os.pipe()
        except OSError:
            for end in ends:
                os.close(end)
            raise
        self.child_ends = (ends[0], ends[3], ends[5])
        self._input: int | None = ends[1]
        self._outputs = {ends[2]: process.stdout, ends[4]: process.stderr}
        for end in (ends[1], *self._outputs):
            os.set_blocking(end, False)

    def handed_over(self) -> None:
        """Close `child_ends` and begin to read and write. Call this once the command has started, or failed to."""
        for end in self.child_ends:
            os.close(end)
        for end in self._outputs:
            self._watch(end)
        self._send()

    def drain(self) -> None:
        """Capture the output that has been written so far."""
        for end, capture in list(self._outputs.items()):
            self._receive(end, capture)

    def close(self) -> None:
        self._close_input()
        for end in list(self._outputs):
            self._close_output(end)

    def _send(self) -> None:
        if self._input is None:
            return
        try:
            while self._unsent:
                self._unsent = self._unsent[os.write(self._input, self._unsent) :]
        except BlockingIOError:
            self._loop.add_writer(self._input, self._send)
            return
        except BrokenPipeError:
            pass
        self._close_input()

    def _watch(self, end: int) -> None:
        self._paused.discard(end)
        if end in self._outputs:
            self._loop.add_reader(end, self._receive, end, self._outputs[end])

    def _receive(self, end: int, capture: Capture) -> None:
        try:
            data = os.read(end, _CHUNK)
        except BlockingIOError:
            return
        if not data:
            self._close_output(end)
            return
        capture.feed(data)
        if capture.dropped and end not in self._paused:  # endless printing must not take the worker's CPU
            self._paused.add(end)
            self._loop.remove_reader(end)
            self._loop.call_later(_FLOOD_PAUSE, self._watch, end)

    def _close_input(self) -> None:
        if self._input is not None:
            self._loop.remove_writer(self._input)
            os.close(self._input)
            self._input = None
            self._report_if_closed()

    def _close_output(self, end: int) -> None:
        self._loop.remove_reader(end)
        os.close(end)
        del self._outputs[end]
        self._report_if_closed()

    def _report_if_closed(self) -> None:
        if not self._outputs and self._input is None:
            self._on_closed(self)


def when_ended(popen: "subprocess.Popen[bytes]", callback: Callable[[], None]) -> None:
    loop = asyncio.get_running_loop()

    def ready(descriptor: int) -> None:
        loop.remove_reader(descriptor)
        os.close(descriptor)
        callback()

    def poll() -> None:
        if popen.poll() is None:
            loop.call_later(0.005, poll)
        else:
            callback()

    if sys.platform == "linux":
        with contextlib.suppress(OSError, AttributeError):  # an old kernel, or a Python built for one
            descriptor = os.pidfd_open(popen.pid)
            loop.add_reader(descriptor, ready, descriptor)
            return
    loop.call_soon(poll)
