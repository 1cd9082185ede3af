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
from envserver.workers.runtimes.process import KILLED, Process, Unstarted
from envserver.workers.runtimes.remote import wire
from envserver.workers.runtimes.remote.link import GuestLink, NoPython, Stream, guest_command, install_python

_KILL_TIMEOUT = 60.0
_KILL_ALL_TIMEOUT = 120.0
_RELINK_TIMEOUT = 60.0
_WRECKED = "commands have ended the sandbox"


class RemoteConfig(RuntimeConfig):
    """The options of a `RemoteRuntime`. Each field of a subclass is a `--runtime.NAME` flag."""

    image: str = "python:3.12-slim"
    """Container image. It needs /bin/sh and the basic file tools."""
    network: Network = "proxy"
    """What can be reached: none, proxy (the worker's proxy and tools alone) or open."""


ConfigT = TypeVar("ConfigT", bound=RemoteConfig)


class _Wrecked(SandboxError):
    """Raised within this module when the sandbox's own commands have ended it. That is a result, and no fault."""


class RemoteRuntime(Runtime[ConfigT]):
    """The base of a new runtime: subclass `RemoteRuntime[MyConfig]`, and write `create`, `execute` and `destroy`.

    One instance is one sandbox. `image` and `sandbox` say what the task needs. Raise SandboxError for a failure.
    """

    remote: ClassVar[bool] = True

    def __init__(self, config: ConfigT, sandbox: Sandbox) -> None:
        super().__init__(config, sandbox)
        self.image = sandbox.image or config.image
        self._link: GuestLink | None = None
        self._is_wrecked = False
        self._relinking = asyncio.Lock()
        self._numbers = itertools.count(1)
        self._stopped = False
        self._relays = network.Relays()
        self._reached: dict[int, int] = {}  # the port inside, by the worker's
        self._exposed: dict[int, str] = {}

    @classmethod
    def check(cls, config: ConfigT, sandbox: Sandbox) -> None:
        """Raise ConfigError if such a sandbox cannot work, as with missing credentials or a limit. May block."""

    @abstractmethod
    async def create(self) -> None:
        """Make the sandbox, marked with `str(self.label)`, and with `config.lease` seconds as its time limit.

        Raise NoCapacity if there is no room for it yet.
        """

    @abstractmethod
    async def execute(self, argv: Sequence[str]) -> Stream:
        """Start a program with no time limit, in the image's own working folder and environment."""

    @abstractmethod
    async def destroy(self) -> None:
        """Remove the sandbox. This is safe to repeat, and after a `create` whose answer was lost."""

    async def ended_by_commands(self) -> bool:
        """Return True if the sandbox, which no longer answers, was ended by its own commands, as by filling its memory.

        The rollout is then scored. Otherwise it ends with a SandboxError.
        """
        return False

    async def start(self) -> None:
        await self.create()
        self._link = await self._start_guest()
        self.workdir = self.sandbox.workdir or (await self._link.ready()).rstrip("/") or self.workdir
        try:
            await self._store('mkdir -p "$1"', self.workdir, b"")
        except WriteError as error:
            reason = "the sandbox passed its own memory or disk limit as it started" if self._is_wrecked else str(error)
            raise SandboxError(reason, retryable=False) from None

    async def stop(self) -> None:
        self._stopped = True
        await self._relays.close()
        if self._link:
            await self._link.close()
        await self.destroy()

    async def _spawn(
        self, argv: Sequence[str], stdin: bytes, env: Mapping[str, str], cwd: str, output_limit: int
    ) -> Process:
        command = _Command(output_limit, self)
        try:
            command.link = await self._linked()
        except _Wrecked:
            return Unstarted(KILLED, _WRECKED)
        command.number, command.reply = command.link.spawn(command, argv, stdin, env, cwd, output_limit)
        return command

    async def kill_all(self) -> bool:
        answer = None
        with contextlib.suppress(_Wrecked):
            link = await self._linked()
            try:
                async with asyncio.timeout(_KILL_ALL_TIMEOUT):
                    answer = await link.ask(wire.KILL_ALL, "")
            except TimeoutError:
                await link.close()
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
        async with self._relinking:
            if self._stopped or not self._link:
                raise SandboxError("the sandbox has been stopped", retryable=False)
            if self._link.ended and not self._is_wrecked:
                try:
                    self._link = await self._replace_guest(self._link)
                except SandboxError:
                    if not await self.ended_by_commands():
                        raise
                    self._is_wrecked = True
            if self._is_wrecked:
                raise _Wrecked(_WRECKED)
            return self._link

    async def _replace_guest(self, ended: GuestLink) -> GuestLink:
        if ended.failure:
            raise SandboxError(f"the provider's stream broke: {ended.failure}")
        try:
            async with asyncio.timeout(_RELINK_TIMEOUT):  # waiting on would use up the policy's time
                link = await self._start_guest()
        except TimeoutError:
            raise SandboxError(f"the provider did not answer in {_RELINK_TIMEOUT:g} s") from None
        for port, inside in self._reached.items():
            link.ask(wire.LISTEN, f"{port} {inside}")
        return link

    async def _start_guest(self) -> GuestLink:
        with contextlib.suppress(NoPython):
            return await self._connect()
        complaint = await install_python(self.execute)
        try:
            return await self._connect()
        except NoPython:
            raise SandboxError(f"the image has no Python 3.8 or later: {complaint}", retryable=False) from None

    async def _connect(self) -> GuestLink:
        link = GuestLink(await self.execute(guest_command(self.label.serial)), self._numbers, self._reached)
        try:
            await link.ready()
        except BaseException:
            await link.close()
            raise
        return link


class _Command(Process):
    link: GuestLink
    number: int
    reply: asyncio.Future[bytes | None]

    def __init__(self, output_limit: int, runtime: RemoteRuntime[ConfigT]) -> None:
        super().__init__(output_limit)
        self._runtime = runtime

    async def wait(self) -> int:
        code = await asyncio.shield(self.reply)
        # As a sandbox is removed, its guest may live just long enough to report that a command was killed.
        if code and code[:3].isdigit() and (int(code[:3]) != KILLED or await self._guest_lives()):
            return int(code[:3])
        # The guest has gone. If a new one starts, a command was to blame; if the sandbox is lost, this raises.
        if not self._runtime._stopped:
            with contextlib.suppress(_Wrecked):
                await self._kill_tree()
        return KILLED

    async def _guest_lives(self) -> bool:
        try:
            async with asyncio.timeout(_KILL_TIMEOUT):
                return await self.link.ask(wire.PING, "") is not None
        except TimeoutError:
            await self.link.close()
            return False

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
