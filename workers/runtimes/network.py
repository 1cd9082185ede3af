"""Lets a sandbox and its worker reach each other's ports.

A sandbox on the worker's own network uses loopback. One with a network of its own gets a relay for each port, from
a listening socket on one side to a connection on the other, so nothing else crosses.
"""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable

from envserver.workers.errors import SandboxError
from envserver.workers.runtimes.base import Sandbox

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]
Connect = Callable[[], Awaitable[Streams]]

LOOPBACK = "127.0.0.1"
_MOST_CONNECTIONS = 128  # for each sandbox, which could otherwise use up the worker's file descriptors


def loopback_url(port: int) -> str:
    return f"http://{LOOPBACK}:{port}"


def require_route(sandbox: Sandbox) -> None:
    if sandbox.network == "none":
        raise SandboxError("a sandbox with network 'none' cannot reach the worker; use 'proxy'", retryable=False)


class Relays:
    """Forwards TCP connections between one sandbox and its worker."""

    def __init__(self) -> None:
        self._servers: list[asyncio.Server] = []
        self._connections: set[asyncio.Task[None]] = set()

    async def to_worker(self, listener: socket.socket, port: int) -> None:
        """Forward each connection to `listener`, which is on the sandbox's network, to `port` on the worker."""
        await self.serve(listener, lambda: asyncio.open_connection(LOOPBACK, port))

    async def to_sandbox(self, connect: Connect) -> str:
        """Return a URL on the worker's loopback, whose connections are forwarded to those that `connect` opens."""
        listener = socket.create_server((LOOPBACK, 0))
        await self.serve(listener, connect)
        return loopback_url(listener.getsockname()[1])

    async def close(self) -> None:
        while self._servers:
            self._servers.pop().close()
        for connection in self._connections:
            connection.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

    async def serve(self, listener: socket.socket, connect: Connect) -> None:
        """Forward each connection to `listener` to one that `connect` opens."""

        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            if not self._servers or len(self._connections) >= _MOST_CONNECTIONS:
                writer.transport.abort()
                return
            connection = asyncio.create_task(_join((reader, writer), connect))
            self._connections.add(connection)
            connection.add_done_callback(self._connections.discard)
            connection.add_done_callback(lambda _: writer.transport.abort())

        self._servers.append(await asyncio.start_server(accept, sock=listener))


async def _join(near: Streams, connect: Connect) -> None:
    with contextlib.suppress(OSError, SandboxError):
        far = await connect()
        try:
            await asyncio.gather(_copy(near[0], far[1]), _copy(far[0], near[1]))
        finally:
            far[1].transport.abort()


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    writer.transport.set_write_buffer_limits(0)  # all is sent when drain returns, so an abort loses nothing
    try:
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
        writer.write_eof()
    except (OSError, RuntimeError):  # uvloop raises the latter for a closed transport
        writer.transport.abort()
