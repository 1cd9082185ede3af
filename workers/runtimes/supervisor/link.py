"""Carries requests and replies over the socket between a worker and a sandbox's supervisor."""

import array
import asyncio
import itertools
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass

from envserver.workers.errors import SandboxError
from envserver.workers.runtimes.supervisor.program import REPLY, REQUEST


@dataclass(frozen=True)
class Reply:
    value: int
    connection: socket.socket | None


class SupervisorLink:
    """Sends requests to a supervisor, with file descriptors, and matches its replies to them."""

    def __init__(self, own_end: socket.socket) -> None:
        self._socket = own_end
        self._socket.setblocking(False)
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(own_end.fileno(), self._receive)
        self._numbers = itertools.count(1)
        self._open: dict[int, asyncio.Future[Reply | None]] = {}

    async def send(
        self, operation: int, files: Sequence[int] = (), target: int = 0
    ) -> tuple[int, asyncio.Future[Reply | None]]:
        """Send a request. Return its number and its future reply, which is None if the sandbox ends first."""
        number = next(self._numbers)
        extras = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", files))] if files else []
        while True:
            try:
                self._socket.sendmsg([REQUEST.pack(operation, number, target)], extras)
            except BlockingIOError:
                await asyncio.sleep(0.005)
            except OSError as error:
                raise SandboxError(f"the sandbox is not running: {error}") from None
            else:
                self._open[number] = self._loop.create_future()
                return number, self._open[number]

    async def ask(self, operation: int, files: Sequence[int] = (), target: int = 0) -> Reply:
        _, answer = await self.send(operation, files, target)
        if (reply := await answer) is None:
            raise SandboxError("the sandbox is not running")
        return reply

    def close(self) -> None:
        if self._socket.fileno() != -1:
            self._loop.remove_reader(self._socket.fileno())
            self._socket.shutdown(socket.SHUT_RDWR)  # a forked child of the worker may hold a copy
            self._socket.close()
        while self._open:
            if not (answer := self._open.popitem()[1]).done():
                answer.set_result(None)

    def _receive(self) -> None:
        try:
            message, files, _, _ = socket.recv_fds(self._socket, REPLY.size, 1)
        except BlockingIOError:
            return
        except ConnectionError:
            message = b""
        if not message:
            self.close()
            return
        number, value = REPLY.unpack(message)
        connection = socket.socket(fileno=files[0]) if files else None
        if connection:
            os.set_inheritable(connection.fileno(), False)
        if not (answer := self._open.pop(number)).done():
            answer.set_result(Reply(value, connection))
        elif connection:
            connection.close()
