"""The socket between a worker and the process that started it. When it closes, the worker must go."""

import contextlib
import ctypes
import faulthandler
import os
import shutil
import signal
import socket
import sys
import threading
from collections.abc import Callable
from pathlib import Path

READY, LEAVING = b"ready\n", b"leaving\n"
POOL_FOLDER_PREFIX = "envserver-pool-"

_CLEANUP_WAIT = 15.0
_PR_SET_PDEATHSIG = 1


class ParentLink:
    def __init__(self, descriptor: int, broker_address: str) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._broker_address = broker_address
        self.on_cut: Callable[[], object] | None = None
        """Asks for an orderly stop. Until it is set there is nothing to clean up, and the process just ends."""

    def watch(self) -> None:
        if sys.platform == "linux":  # a stopped worker has to run again to notice that its parent has died
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGCONT)
        threading.Thread(target=self._wait_for_cut, name="lifeline", daemon=True).start()

    def pass_on(self) -> None:
        """Keeps the link open in the program that is about to replace this one."""
        self._socket.set_inheritable(True)

    def report_ready(self) -> None:
        self._report(READY)

    def report_leaving(self) -> None:
        self._report(LEAVING)

    def report_failure(self, message: str) -> None:
        self._report(" ".join(message[:8000].split()).encode(errors="replace") + b"\n")

    def _report(self, line: bytes) -> None:
        with contextlib.suppress(OSError):
            self._socket.sendall(line)

    def _wait_for_cut(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.recv(1)
        folder = Path(self._broker_address.removeprefix("ipc://")).parent
        if folder.name.startswith(POOL_FOLDER_PREFIX):  # a killed parent cannot remove it
            shutil.rmtree(folder, ignore_errors=True)
        if self.on_cut:
            with contextlib.suppress(RuntimeError):  # the loop has closed already
                self.on_cut()
            threading.Event().wait(_CLEANUP_WAIT)
        os._exit(1)


def exit_unless_called_again(seconds: float) -> None:
    """A timer in C, which fires even while the GIL is held, and prints the stack that was holding things up."""
    faulthandler.dump_traceback_later(seconds, exit=True)
