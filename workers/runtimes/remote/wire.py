"""Encodes the frames between a worker and its guest, and carries TCP connections in them.

Both ends run this module, so it keeps to the standard library of Python 3.8.
"""

from __future__ import annotations

import asyncio
import itertools
import struct
from collections.abc import Awaitable, Callable, Iterator

# A frame is (kind, number, length) and then its data. The number names a command, a request or a connection.
#
#   to the guest    SPAWN    JSON [argv, env, cwd, output limit], a newline, and all of the standard input
#                   KILL     a command's number; answered by DONE
#                   KILL_ALL nothing; answered by DONE with 1 if every process has ended, or else 0
#                   LISTEN   "the worker's port, the port inside or 0 for any"; answered by DONE with the port inside
#                   PING     nothing; answered by DONE
#   to the worker   READY    the folder that the guest was started in; its first frame
#                   STDOUT, STDERR, and last EXIT with the exit code
#                   SKIPPED  "STDOUT or STDERR, how many bytes were left out"
#   either way      OPEN     a port on the receiver's loopback
#                   DATA     bytes, or nothing when the sender has no more
#                   ABORT    nothing
#
# Numbers in the data are decimal text, with a space between two.
READY, SPAWN, KILL, KILL_ALL, LISTEN, PING, DONE, STDOUT, STDERR, SKIPPED, EXIT, OPEN, DATA, ABORT = range(14)
HEADER = struct.Struct("!BII")
CHUNK = 1 << 16
LOOPBACK = "127.0.0.1"

_MOST_CONNECTIONS = 128
_MOST_WAITING = 128 << 20  # bytes received and not yet passed on; the connection that goes over is aborted
_FRAME_COST = 100  # counted for each frame, so that empty ones are bounded too


def frame(kind: int, number: int, data: bytes = b"") -> bytes:
    return HEADER.pack(kind, number, len(data)) + data


class Frames:
    def __init__(self, longest: int) -> None:
        self._longest = longest
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[tuple[int, int, bytes]]:
        self._buffer += data
        while len(self._buffer) >= HEADER.size:
            kind, number, length = HEADER.unpack_from(self._buffer)
            if kind > ABORT or length > self._longest:
                raise ValueError("not a frame")
            if len(self._buffer) < (end := HEADER.size + length):
                return
            body = bytes(self._buffer[HEADER.size : end])
            del self._buffer[:end]
            yield kind, number, body


class Tunnel:
    """Carries TCP connections in frames, at one end of the stream.

    `send` returns when there is room for more. One end numbers its connections from 1, and the other from 2.
    """

    def __init__(self, send: Callable[[bytes], Awaitable[None]], first_number: int) -> None:
        self._send = send
        self._numbers = itertools.count(first_number, 2)
        self._inboxes: dict[int, asyncio.Queue[bytes | None]] = {}
        self._waiting: dict[int, int] = {}
        self._tasks: dict[int, asyncio.Task[None]] = {}

    def carry(self, port: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Joins a connection at this end to `port` on the other end's loopback."""

        async def announce() -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
            await self._send(frame(OPEN, number, str(port).encode()))
            return reader, writer

        number = next(self._numbers)
        self._begin(number, announce)
        self._tasks[number].add_done_callback(lambda _: writer.transport.abort())

    def accept(self, number: int, port: int) -> None:
        """Answers the other end's OPEN."""
        if number in self._tasks or len(self._tasks) >= _MOST_CONNECTIONS:
            raise ConnectionRefusedError
        self._begin(number, lambda: asyncio.open_connection(LOOPBACK, port))

    def deliver(self, kind: int, number: int, data: bytes) -> None:
        if number in self._inboxes:
            self._waiting[number] += len(data) + _FRAME_COST
            if kind == ABORT or sum(self._waiting.values()) > _MOST_WAITING:
                self._inboxes.pop(number).put_nowait(None)
            else:
                self._inboxes[number].put_nowait(data)

    async def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    def _begin(
        self, number: int, connect: Callable[[], Awaitable[tuple[asyncio.StreamReader, asyncio.StreamWriter]]]
    ) -> None:
        async def join() -> None:
            try:
                reader, writer = await connect()
                directions = [
                    asyncio.ensure_future(self._outward(number, reader)),
                    asyncio.ensure_future(self._inward(number, inbox, writer)),
                ]
                try:
                    await asyncio.gather(*directions)
                finally:
                    for direction in directions:
                        direction.cancel()
                    writer.transport.abort()
            except (OSError, RuntimeError):  # uvloop raises the latter for a closed transport
                await self._send(frame(ABORT, number))

        def forget(_: object) -> None:
            self._inboxes.pop(number, None)
            del self._tasks[number], self._waiting[number]

        inbox = self._inboxes[number] = asyncio.Queue()
        self._waiting[number] = 0
        self._tasks[number] = asyncio.ensure_future(join())
        self._tasks[number].add_done_callback(forget)

    async def _outward(self, number: int, reader: asyncio.StreamReader) -> None:
        while data := await reader.read(CHUNK):
            await self._send(frame(DATA, number, data))
        await self._send(frame(DATA, number))

    async def _inward(self, number: int, inbox: asyncio.Queue[bytes | None], writer: asyncio.StreamWriter) -> None:
        writer.transport.set_write_buffer_limits(0)  # all is sent when drain returns, so an abort loses nothing
        while data := await inbox.get():
            writer.write(data)
            await writer.drain()
            self._waiting[number] -= len(data) + _FRAME_COST
        if data is None:
            raise ConnectionResetError
        writer.write_eof()
