"""Runs another project's code outside the worker, where it can block, crash, or use a Python of its own."""

import asyncio
import contextlib
import json
import socket
import subprocess
import sys
import weakref
from pathlib import Path
from typing import Any

import envserver
from envserver import ConfigError, ToolServerError
from envserver.tasksets._published import hosting

_IDLE_SECONDS = 60.0

# It loads envserver by its path, so that the packages beside envserver stay out of the other Python.
_BOOT = f"""
import importlib.util, sys
spec = importlib.util.spec_from_file_location("envserver", sys.argv[1])
sys.modules["envserver"] = importlib.util.module_from_spec(spec)
importlib.import_module("{hosting.__name__}").main(*sys.argv[2:])
"""


def python_of(venv: Path | None) -> str:
    if venv is None:
        return sys.executable
    path = venv.expanduser().absolute()
    python = path if path.is_file() else path / "bin" / "python"
    if not python.is_file():
        raise ConfigError(f"--taskset.venv: there is no Python at {python}")
    return str(python)


class Child:
    """A process that runs `module.main` on `hosting`. It ends with this object or the worker, whichever is first."""

    facts: dict[str, Any]
    """What it answered when it had loaded."""

    def __init__(self, module: str, venv: Path | None, settings: dict[str, Any]) -> None:
        self._command = [python_of(venv), "-u", "-c", _BOOT, envserver.__file__, module]
        self._settings = settings
        self._idle: dict[Fork, asyncio.TimerHandle] = {}
        self._restart: asyncio.Future[None] | None = None
        self._start()

    async def revive(self) -> None:
        """Start the process again if it has died."""
        if (self._restart is None or self._restart.done()) and self._process.poll() is not None:
            self._restart = asyncio.ensure_future(asyncio.to_thread(self._start))
        if self._restart and not self._restart.done():
            try:
                await asyncio.shield(self._restart)
            except ConfigError as error:
                raise ToolServerError(f"the environment's process died, and did not start again: {error}") from None

    async def fork(self) -> "Fork":
        """Return a fork for the caller alone: an idle one, or else a new one."""
        while self._idle:
            fork, expiry = self._idle.popitem()
            expiry.cancel()
            if fork.is_open:
                return fork
            fork.close()
        await self.revive()
        ours, theirs = socket.socketpair()
        with theirs, contextlib.suppress(OSError):  # the first `receive` reports it
            socket.send_fds(self._control, [hosting.ORDER.pack(0, 0)], [theirs.fileno()])
        fork = Fork(self._control, *await asyncio.open_connection(sock=ours, limit=hosting.LONGEST_LINE))
        try:
            fork.pid = await fork.receive()
        except BaseException:
            fork.close()
            raise
        return fork

    def keep(self, fork: "Fork") -> None:
        """Take back a fork that has nothing left to do or to say."""
        self._idle[fork] = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._expire, fork)

    def _expire(self, fork: "Fork") -> None:
        del self._idle[fork]
        fork.close()

    def _start(self) -> None:
        control, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                [*self._command, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=2,  # what an environment prints belongs in the log
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the worker, which lets its rollouts finish
            )
        weakref.finalize(self, control.close)
        line = b""
        with contextlib.suppress(ConnectionError), control.makefile("rb") as lines:
            control.sendall(hosting.encode(self._settings))
            line = lines.readline()
        facts = json.loads(line) if line else {"error": f"its process ended with code {process.wait()} as it loaded"}
        if "error" in facts:
            raise ConfigError(facts["error"])
        self.facts, self._control, self._process = facts, control, process


class Fork:
    """A copy of the child, which exchanges lines of JSON with one rollout at a time."""

    pid = 0

    def __init__(self, control: socket.socket, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._control = control
        self._reader = reader
        self._writer = writer

    @property
    def is_open(self) -> bool:
        return not self._reader.at_eof() and not self._writer.is_closing()

    def send(self, message: object) -> None:
        if self.is_open:
            self._writer.write(hosting.encode(message))

    async def receive(self) -> Any:
        try:
            return json.loads(await self._reader.readuntil())
        except (ConnectionError, asyncio.IncompleteReadError):
            raise ToolServerError("the environment's process died") from None

    def close(self, grace: float = hosting.GRACE) -> None:
        """Let it end, and have it killed if it has not in `grace` seconds."""
        self._writer.close()
        with contextlib.suppress(OSError):
            self._control.sendall(hosting.ORDER.pack(self.pid, grace))
