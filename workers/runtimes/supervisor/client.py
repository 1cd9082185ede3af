"""Runs commands and opens ports in a bubblewrap sandbox or a container, by asking its supervisor."""

import asyncio
import contextlib
import marshal
import os
import socket
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any

from envserver.workers.errors import SandboxError
from envserver.workers.runtimes import network
from envserver.workers.runtimes.pipes import Pipes
from envserver.workers.runtimes.process import CANNOT_RUN, KILLED, Process, Unstarted
from envserver.workers.runtimes.supervisor import program
from envserver.workers.runtimes.supervisor.link import Reply, SupervisorLink

_OUT_OF_MEMORY = "the container ran out of memory and has ended"


class SupervisorClient:
    def __init__(
        self, connection: socket.socket, ran_out_of_memory: Callable[[], Awaitable[bool]] | None = None
    ) -> None:
        """Take over a connection.

        Give `ran_out_of_memory` for a container, whose commands can starve the supervisor.
        """
        self.link = SupervisorLink(connection)
        self.ran_out_of_memory = ran_out_of_memory
        self._verdict: asyncio.Future[bool] | None = None
        self._closed = False
        self._pipes: set[Pipes] = set()
        self._relays = network.Relays()
        self._reached: dict[int, str] = {}
        self._exposed: dict[int, str] = {}

    async def configure(self, *settings: Any) -> None:
        """Send the arguments of the supervisor's own `configure`, and wait until it has applied them."""
        with memory_file(marshal.dumps(settings)) as file:
            await self.link.ask(program.CONFIGURE, [file])

    async def spawn(
        self, argv: Sequence[str], stdin: bytes, env: Mapping[str, str], cwd: str, output_limit: int
    ) -> Process:
        command = _Command(output_limit, self)
        try:
            with memory_file(_request(argv, env, cwd)) as file:
                command.pipes = pipes = Pipes(command, stdin, self._pipes.discard)
                self._pipes.add(pipes)
                try:
                    for end in pipes.child_ends:
                        os.fchmod(end, 0o666)  # so that another user can open /dev/stderr
                    command.number, command.reply = await self.link.send(program.SPAWN, [file, *pipes.child_ends])
                finally:
                    pipes.handed_over()
        except OSError as error:
            raise SandboxError(f"cannot start a process: {error}") from None
        except SandboxError:
            return Unstarted(KILLED, await self.why_ended())
        return command

    async def run_on_files(self, argv: Sequence[str], env: Mapping[str, str], streams: Sequence[int]) -> int:
        """Run a command whose three standard streams are the worker's own open files, and return its exit code."""
        with memory_file(_request(argv, env, "/")) as file:
            return (await self.link.ask(program.SPAWN, [file, *streams])).value

    async def kill_all(self) -> bool:
        try:
            return (await self.link.ask(program.KILL_ALL)).value != program.FAILED
        except SandboxError:
            await self.why_ended()
            return False

    async def why_ended(self) -> str:
        """Return why the supervisor ended. Raise SandboxError unless `close` or the sandbox's commands ended it."""
        if self._closed:
            return "the sandbox has been stopped"
        if self.ran_out_of_memory:
            self._verdict = self._verdict or asyncio.ensure_future(self.ran_out_of_memory())
            if await asyncio.shield(self._verdict):
                return _OUT_OF_MEMORY
        raise SandboxError("the sandbox was killed from outside")

    async def reach(self, port: int) -> str:
        if port not in self._reached:
            listener = await self._socket()
            listener.bind((network.LOOPBACK, 0))
            url = network.loopback_url(listener.getsockname()[1])
            await self._relays.to_worker(listener, port)
            self._reached.setdefault(port, url)
        return self._reached[port]

    async def expose(self, port: int) -> str:
        async def connect() -> network.Streams:
            connection = await self._socket()
            try:
                await asyncio.get_running_loop().sock_connect(connection, (network.LOOPBACK, port))
            except BaseException:
                connection.close()
                raise
            return await asyncio.open_connection(sock=connection)

        if port not in self._exposed:
            self._exposed[port] = await self._relays.to_sandbox(connect)
        return self._exposed[port]

    async def close(self) -> None:
        self._closed = True
        self.link.close()
        await self._relays.close()
        for pipes in list(self._pipes):
            pipes.close()

    async def _socket(self) -> socket.socket:
        """Return a new socket on the sandbox's network."""
        if (connection := (await self.link.ask(program.SOCKET)).connection) is None:
            raise SandboxError("the worker has no file descriptor left")
        connection.setblocking(False)
        return connection


class _Command(Process):
    number: int
    pipes: Pipes
    reply: asyncio.Future[Reply | None]

    def __init__(self, output_limit: int, supervisor: SupervisorClient) -> None:
        super().__init__(output_limit)
        self._supervisor = supervisor
        self._exit_code: int | None = None

    async def wait(self) -> int:
        reply = await asyncio.shield(self.reply)
        self.pipes.drain()
        if reply is None:
            return self._failed(KILLED, await self._supervisor.why_ended())
        if reply.value == program.FAILED:
            if not self._supervisor.ran_out_of_memory:
                raise SandboxError("the host has no room for another process")
            return self._failed(CANNOT_RUN, "the container has no room for another process")
        return reply.value

    async def kill(self) -> None:
        with contextlib.suppress(SandboxError):  # then everything in it has ended
            await self._supervisor.link.ask(program.KILL, target=self.number)
        await asyncio.shield(self.reply)
        self.pipes.drain()

    def _failed(self, exit_code: int, reason: str) -> int:
        if self._exit_code is None:
            self._exit_code = exit_code
            self.stderr.feed(f"{reason}\n".encode())
        return exit_code


def _request(argv: Sequence[str], env: Mapping[str, str], cwd: str) -> bytes:
    variables = {name.encode(): value.encode() for name, value in env.items()}
    return marshal.dumps(([word.encode() for word in argv], variables, cwd.encode()))


@contextlib.contextmanager
def memory_file(data: bytes) -> Iterator[int]:
    file = os.memfd_create("envserver")
    try:
        written = 0
        while written < len(data):
            written += os.pwrite(file, data[written:], written)
        yield file
    finally:
        os.close(file)
