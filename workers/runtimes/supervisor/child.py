"""Runs a sandbox as a child process of the worker, with the supervisor inside it. bubblewrap and Apptainer do this."""

import asyncio
import functools
import math
import os
import platform
import random
import socket
import subprocess
from collections.abc import Mapping, Sequence

from envserver.workers.errors import SandboxError
from envserver.workers.runtimes import network
from envserver.workers.runtimes.base import ConfigT, Runtime, Sandbox
from envserver.workers.runtimes.pipes import when_ended
from envserver.workers.runtimes.supervisor import seccomp
from envserver.workers.runtimes.supervisor.client import SupervisorClient

_STOP_TIMEOUT = 30.0


class ChildRuntime(Runtime[ConfigT]):
    def __init__(self, config: ConfigT, sandbox: Sandbox) -> None:
        super().__init__(config, sandbox)
        self._supervisor: SupervisorClient | None = None
        self._child: subprocess.Popen[bytes] | None = None
        self._ended = asyncio.Event()

    async def stop(self) -> None:
        supervisor, self._supervisor = self._supervisor, None
        if supervisor:
            await supervisor.close()
        if self._child:
            try:
                async with asyncio.timeout(_STOP_TIMEOUT):
                    await self._ended.wait()
            except TimeoutError:
                self._child.kill()
                await self._ended.wait()
            with self._child:  # closes its pipe, and collects its exit status
                pass

    async def kill_all(self) -> bool:
        return await self._connected().kill_all()

    async def reach(self, port: int) -> str:
        network.require_route(self.sandbox)
        return network.loopback_url(port) if self.sandbox.network == "open" else await self._connected().reach(port)

    async def expose(self, port: int) -> str:
        return network.loopback_url(port) if self.sandbox.network == "open" else await self._connected().expose(port)

    def _launch(self, argv: Sequence[str], env: Mapping[str, str], files: Sequence[int] = ()) -> None:
        """Start the program that makes the sandbox. The supervisor's socket is its standard input."""
        own_end, its_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._supervisor = SupervisorClient(own_end)
        with its_end:
            self._child = subprocess.Popen(
                argv,
                stdin=its_end.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                pass_fds=files,
                env=env,
                start_new_session=True,
            )
        when_ended(self._child, self._ended.set)

    async def _configure(self, name: str, user: int | None = None, folders: Sequence[str] = ()) -> None:
        """Give the supervisor the limits, and the user that commands run as and that owns `folders`."""
        cores = sorted(os.sched_getaffinity(0))
        cores = random.SystemRandom().sample(cores, min(len(cores), math.ceil(self.sandbox.cpus or len(cores))))
        memory, processes = int(self.sandbox.memory or 0), self.sandbox.processes
        try:
            await self._connected().configure(user, list(folders), memory, processes, cores, _seccomp_program())
        except SandboxError:
            await self._ended.wait()
            complaint = (await asyncio.to_thread(self._child.communicate))[1] if self._child else b""
            raise SandboxError(f"{name} did not start: {complaint.decode(errors='replace').strip()[-500:]}") from None

    def _connected(self) -> SupervisorClient:
        if not self._supervisor:
            raise SandboxError("the sandbox has been stopped", retryable=False)
        return self._supervisor


@functools.cache
def _seccomp_program() -> bytes:
    return seccomp.program(platform.machine())
