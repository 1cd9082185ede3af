"""Runs a sandbox as a child process of the worker, with the supervisor inside it. bubblewrap and Apptainer do this."""

import asyncio
import functools
import math
import os
import platform
import random
import socket
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from envserver.workers.errors import SandboxError
from envserver.workers.runtimes import network
from envserver.workers.runtimes.base import ConfigT, Runtime, Sandbox
from envserver.workers.runtimes.pipes import when_ended
from envserver.workers.runtimes.supervisor import seccomp
from envserver.workers.runtimes.supervisor.client import SupervisorClient

_STOP_TIMEOUT = 30.0


class Child(ABC):
    """Represents a sandbox's first process."""

    @abstractmethod
    async def end(self) -> bytes:
        """Once the supervisor's socket has closed, see that the whole sandbox ends. Return its standard error."""


class Program(Child):
    """A sandbox that a program of its own makes."""

    def __init__(
        self, argv: Sequence[str], env: Mapping[str, str], connection: socket.socket, files: Sequence[int] = ()
    ) -> None:
        self._process = start_program(argv, env, connection, files)
        self._ended = asyncio.Event()
        when_ended(self._process, self._ended.set)

    async def end(self) -> bytes:
        try:
            async with asyncio.timeout(_STOP_TIMEOUT):
                await self._ended.wait()
        except TimeoutError:
            self._process.kill()
            await self._ended.wait()
        with self._process as process:  # closes its pipe, and collects its exit status
            assert process.stderr
            os.set_blocking(process.stderr.fileno(), False)
            return process.stderr.read() or b""


def start_program(
    argv: Sequence[str], env: Mapping[str, str], connection: socket.socket, files: Sequence[int]
) -> "subprocess.Popen[bytes]":
    """Start a program that makes a sandbox, with `connection` as its standard input."""
    return subprocess.Popen(
        argv,
        stdin=connection.fileno(),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        pass_fds=files,
        env=env,
        start_new_session=True,
    )


class ChildRuntime(Runtime[ConfigT]):
    def __init__(self, config: ConfigT, sandbox: Sandbox) -> None:
        super().__init__(config, sandbox)
        self._supervisor: SupervisorClient | None = None
        self._child: Child | None = None
        self._ending: asyncio.Task[bytes] | None = None

    async def stop(self) -> None:
        supervisor, self._supervisor = self._supervisor, None
        if supervisor:
            await supervisor.close()
        await self._end_child()

    async def kill_all(self) -> bool:
        return await self._connected().kill_all()

    async def reach(self, port: int) -> str:
        network.require_route(self.sandbox)
        return network.loopback_url(port) if self.sandbox.network == "open" else await self._connected().reach(port)

    async def expose(self, port: int) -> str:
        return network.loopback_url(port) if self.sandbox.network == "open" else await self._connected().expose(port)

    def _connect(self) -> socket.socket:
        """Return the supervisor's end of a new socket, to be closed once `_child` has been given it."""
        own_end, its_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._supervisor = SupervisorClient(own_end)
        return its_end

    async def _end_child(self) -> bytes:
        if not self._child:
            return b""
        self._ending = self._ending or asyncio.create_task(self._child.end())
        return await asyncio.shield(self._ending)

    async def _configure(self, name: str, user: int | None = None, folders: Sequence[str] = ()) -> None:
        """Give the supervisor the limits, and the user that commands run as and that owns `folders`."""
        cores = sorted(os.sched_getaffinity(0))
        cores = random.SystemRandom().sample(cores, min(len(cores), math.ceil(self.sandbox.cpus or len(cores))))
        memory, processes = int(self.sandbox.memory or 0), self.sandbox.processes
        try:
            await self._connected().configure(user, list(folders), memory, processes, cores, _seccomp_program())
        except SandboxError:
            complaint = await self._end_child()
            raise SandboxError(f"{name} did not start: {complaint.decode(errors='replace').strip()[-500:]}") from None

    def _connected(self) -> SupervisorClient:
        if not self._supervisor:
            raise SandboxError("the sandbox has been stopped", retryable=False)
        return self._supervisor


@functools.cache
def _seccomp_program() -> bytes:
    return seccomp.program(platform.machine())
