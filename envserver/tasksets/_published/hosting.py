"""The program that `Child` starts: a process that loads another project's code once, and forks to run it.

It may run on a Python that lacks envserver's dependencies, so it imports the standard library alone.
"""

import contextlib
import importlib
import json
import math
import os
import select
import signal
import socket
import struct
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

ORDER = struct.Struct("if")
"""From the worker: a fork's process id and the seconds that it has left, or zeros and a socket for a new fork."""
GRACE = 15.0
"""Seconds that a fork has to clean up after its worker has gone."""
LONGEST_LINE = 1 << 30


class Refusal(Exception):
    """A setting that cannot work. Its text goes to the operator as it is."""


def encode(message: object) -> bytes:
    return json.dumps(message, default=str).encode() + b"\n"


def explain(error: BaseException) -> str:
    """Return an exception and the place that raised it, on one line."""
    if isinstance(error, Refusal):
        return str(error)
    text = " ".join(f"{type(error).__name__}: {error}".split())
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith("<")]
    return f"{text} ({Path(frames[-1].filename).name}:{frames[-1].lineno})" if frames else text


class Parent:
    """The worker, as its child sees it."""

    def __init__(self, control: socket.socket) -> None:
        self._control = control
        with control.makefile("rb") as lines:  # the worker sends no more until it has been answered
            self.settings: dict[str, Any] = json.loads(lines.readline())

    def answer(self, **facts: Any) -> None:
        """End the worker's wait for this process to load."""
        self._control.sendall(encode(facts))

    def wait_until_gone(self) -> None:
        with contextlib.suppress(OSError):
            self._control.recv(1)

    def fork_on_request(self, serve: Callable[[socket.socket], None]) -> None:
        """Run `serve` in a new process for each socket that the worker sends, until the worker has gone.

        Forks are killed from here, since only a parent knows that a process id has not been used again.
        """
        deadlines: dict[int, float] = {}
        while True:
            if select.select([self._control], [], [], 0.5 if deadlines else None)[0]:
                order, sockets, _, _ = socket.recv_fds(self._control, ORDER.size, 1)
                if not order:
                    break
                pid, seconds = ORDER.unpack(order)
                if sockets:
                    deadlines[self._fork(serve, socket.socket(fileno=sockets[0]))] = math.inf
                elif pid in deadlines:
                    deadlines[pid] = time.monotonic() + seconds
            _sweep(deadlines)
        deadlines = {pid: min(deadline, time.monotonic() + GRACE) for pid, deadline in deadlines.items()}
        while deadlines:
            time.sleep(0.02)
            _sweep(deadlines)

    def _fork(self, serve: Callable[[socket.socket], None], link: socket.socket) -> int:
        link.set_inheritable(False)
        if pid := os.fork():
            link.close()
            return pid
        try:
            os.setsid()
            self._control.close()
            link.sendall(encode(os.getpid()))
            serve(link)
        except ConnectionError:
            pass
        except BaseException:
            traceback.print_exc()
        with contextlib.suppress(OSError):
            os.killpg(os.getpid(), signal.SIGKILL)  # along with whatever the environment left running
        os._exit(0)


def _sweep(deadlines: dict[int, float]) -> None:
    for pid, deadline in list(deadlines.items()):
        if time.monotonic() >= deadline:
            with contextlib.suppress(OSError):
                os.killpg(pid, signal.SIGKILL)
        if os.waitpid(pid, os.WNOHANG)[0]:
            del deadlines[pid]


def main(module: str, descriptor: str) -> NoReturn:
    """Run `module.main(parent)`, and tell the worker why if it fails."""
    control = socket.socket(fileno=int(descriptor))
    control.set_inheritable(False)
    parent = Parent(control)
    try:
        importlib.import_module(module).main(parent)
    except BaseException as error:
        with contextlib.suppress(OSError):
            parent.answer(error=explain(error))
    sys.stdout.flush()
    os._exit(0)  # the environment's threads may never end
