"""Implements a runtime on any provider that can run a program with standard streams.

A provider is asked only to make a sandbox, run one program in it (`guest.py`) and remove it. Commands, files and
connections all travel over that program's standard streams, so neither side needs a public address.
"""

import asyncio
import contextlib
import itertools
import socket
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, TypeVar

from envserver.workers.errors import SandboxError
from envserver.workers.runtimes import network
from envserver.workers.runtimes.base import Network, Runtime, RuntimeConfig, Sandbox, WriteError
from envserver.workers.runtimes.process import KILLED, Process
from envserver.workers.runtimes.remote import wire
from envserver.workers.runtimes.remote.link import GUEST_COMMAND, GuestLink, Stream

_KILL_TIMEOUT = 60.0
_KILL_ALL_TIMEOUT = 120.0
_RELINK_TIMEOUT = 60.0


class RemoteConfig(RuntimeConfig):
    image: str = "python:3.12-slim"
    """Container image. It needs python3 (3.8 or later), /bin/sh and the basic file tools."""
    network: Network = "proxy"
    """What can be reached: none, proxy (the worker's proxy and tools alone) or open."""


ConfigT = TypeVar("ConfigT", bound=RemoteConfig)


class RemoteRuntime(Runtime[ConfigT]):
    remote: ClassVar[bool] = True

    def __init__(self, config: ConfigT, sandbox: Sandbox) -> None:
        super().__init__(config, sandbox)
        self._image = sandbox.image or config.image
        self._link: GuestLink | None = None
        self._relinking = asyncio.Lock()
        self._numbers = itertools.count(1)
        self._stopped = False
        self._relays = network.Relays()
        self._reached: dict[int, int] = {}  # the port inside, by the worker's
        self._exposed: dict[int, str] = {}

    @abstractmethod
    async def _create(self) -> None:
        """Makes the sandbox, with its label and with the lease as its time limit."""

    @abstractmethod
    async def _execute(self, argv: Sequence[str]) -> Stream:
        """Starts a program with no time limit."""

    @abstractmethod
    async def _destroy(self) -> None:
        """Remove the sandbox. This is safe to repeat, and after a `_create` whose answer was lost."""

    async def start(self) -> None:
        await self._create()
        try:
            await self._store('mkdir -p "$1"', self.workdir, b"")
        except WriteError as error:
            raise SandboxError(str(error), retryable=False) from None

    async def stop(self) -> None:
        self._stopped = True
        await self._relays.close()
        if self._link:
            await self._link.close()
        await self._destroy()

    async def _spawn(
        self, argv: Sequence[str], stdin: bytes, env: Mapping[str, str], cwd: str, output_limit: int
    ) -> Process:
        command = _Command(output_limit, self)
        command.number, command.reply = (await self._linked()).spawn(command, argv, stdin, env, cwd, output_limit)
        return command

    async def kill_all(self) -> bool:
        link = await self._linked()
        try:
            async with asyncio.timeout(_KILL_ALL_TIMEOUT):
                answer = await link.ask(wire.KILL_ALL, "")
        except TimeoutError:
            await link.close()
            answer = None
        if answer is None:
            await self._linked()  # raises if it was the provider, and not a command, that ended the guest
        return answer == b"1"

    async def reach(self, port: int) -> str:
        network.require_route(self.sandbox)
        if port not in self._reached:
            link = await self._linked()
            inside = await link.ask(wire.LISTEN, f"{port} 0")
            if not inside or not inside.isdigit():
                raise SandboxError("the sandbox could not open a port to the worker")
            self._reached.setdefault(port, int(inside))
        return network.loopback_url(self._reached[port])

    async def expose(self, port: int) -> str:
        async def connect() -> network.Streams:
            link = await self._linked()
            near, far = socket.socketpair()
            link.tunnel.carry(port, *await asyncio.open_connection(sock=far))
            return await asyncio.open_connection(sock=near)

        if port not in self._exposed:
            self._exposed[port] = await self._relays.to_sandbox(connect)
        return self._exposed[port]

    async def _linked(self) -> GuestLink:
        """Return the link to the guest. If a command has killed the guest, start a new one on the same ports."""
        try:
            # The first has the start's time-out. Waiting on for a later one would use up the policy's time.
            async with asyncio.timeout(_RELINK_TIMEOUT if self._link else None), self._relinking:
                if self._stopped:
                    raise SandboxError("the sandbox has been stopped", retryable=False)
                if self._link and self._link.failure:
                    raise SandboxError(f"the provider's stream broke: {self._link.failure}")
                if not self._link or self._link.ended:
                    self._link = GuestLink(await self._execute(GUEST_COMMAND), self._numbers, self._reached)
                    for port, inside in self._reached.items():
                        self._link.ask(wire.LISTEN, f"{port} {inside}")
                await self._link.ready()
                return self._link
        except TimeoutError:
            raise SandboxError(f"the provider did not answer in {_RELINK_TIMEOUT:g} s") from None


class _Command(Process):
    number: int
    reply: asyncio.Future[bytes | None]

    def __init__(self, output_limit: int, runtime: RemoteRuntime[ConfigT]) -> None:
        super().__init__(output_limit)
        self._runtime = runtime

    async def wait(self) -> int:
        if (code := await asyncio.shield(self.reply)) and code[:3].isdigit():
            return int(code[:3])
        # The guest has gone. If a new one starts, a command was to blame; if the sandbox is lost, this raises.
        if not self._runtime._stopped:
            await self._kill_tree()
        return KILLED

    async def kill(self) -> None:
        try:
            with contextlib.suppress(SandboxError):  # then the sandbox is lost, and all in it
                async with asyncio.timeout(_KILL_TIMEOUT):
                    await self._kill_tree()
                    await asyncio.shield(self.reply)
        except TimeoutError:  # the next command gets a new guest, or finds that the provider is at fault
            if self._runtime._link:
                await self._runtime._link.close()

    async def _kill_tree(self) -> None:
        await (await self._runtime._linked()).ask(wire.KILL, str(self.number))
