"""A ZMQ socket on an asyncio loop. It never blocks, and it batches whatever one turn of the loop sends."""

import asyncio
import math
from collections.abc import Callable
from typing import Any, Generic

import zmq

from envserver.protocol import framing
from envserver.protocol.errors import RequestError
from envserver.protocol.framing import Letter, M
from envserver.protocol.messages import WireMessage

_BATCH = 64
"""Envelopes read before other tasks get a turn."""
_LARGE = 1 << 14
"""Smaller frames may be slices of libzmq's receive buffer, and holding one would hold all of that."""

# As plain ints, and past pyzmq's Python wrappers: together those cost more than the send itself.
_EVENTS, _READABLE, _NO_WAIT = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.DONTWAIT)
_MORE = _NO_WAIT | int(zmq.SNDMORE)
_send: Any = zmq.backend.Socket.send
_receive: Any = zmq.backend.Socket.recv
_get: Any = zmq.backend.Socket.get


class FrameReader:
    """Passes a socket's multipart messages to `deliver`, in bounded batches."""

    def __init__(
        self, socket: zmq.Socket[bytes], deliver: Callable[[list[bytes]], None], uncopied_from: float = math.inf
    ) -> None:
        """Large frames from index `uncopied_from` on are not copied. Callers may only measure or forward them."""
        self._socket = socket
        self._uncopied_from = uncopied_from
        self._deliver = deliver
        self._loop = asyncio.get_running_loop()
        self._descriptor = socket.fileno()
        self._loop.add_reader(self._descriptor, self._drain)
        self._loop.call_soon(self._drain)

    def recheck(self) -> None:
        """Schedules a read if messages are waiting. The descriptor signals edges only, and a send can swallow one."""
        if _get(self._socket, _EVENTS) & _READABLE:
            self._loop.call_soon(self._drain)

    def close(self, linger: float = 0) -> None:
        if not self._socket.closed:
            self._loop.remove_reader(self._descriptor)
            self._socket.close(linger=int(linger * 1000))

    def _drain(self) -> None:
        socket = self._socket
        for _ in range(_BATCH):
            if socket.closed or not _get(socket, _EVENTS) & _READABLE:
                return
            frame = _receive(socket, _NO_WAIT, False)
            frames = [frame.bytes]
            while frame.more:
                frame = _receive(socket, _NO_WAIT, False)
                frames.append(frame if len(frames) >= self._uncopied_from and len(frame) > _LARGE else frame.bytes)
            try:
                self._deliver(frames)
            except BaseException:
                self._loop.call_soon(self._drain)  # no new edge will come for what is already waiting
                raise
        self._loop.call_soon(self._drain)


class Channel(Generic[M]):
    """Sends and receives wire messages on one socket. On a DEALER, the peer is always b"".

    A message that cannot be sent at once is dropped, so nothing queues here. The heartbeats notice, and send it again.
    """

    def __init__(
        self,
        socket: zmq.Socket[bytes],
        accepted: Any,
        on_letter: Callable[[bytes, M, bytes], None],
        on_garbage: Callable[[bytes, RequestError], None],
        on_unreachable: Callable[[bytes], None] = lambda peer: None,
        forwards: bool = False,
    ) -> None:
        """A channel that `forwards` never reads a payload, so it does not copy the large ones."""
        self._socket = socket
        self._routed = socket.type == zmq.ROUTER
        self._unpack = framing.Unpacker[M](accepted)
        self._on_letter = on_letter
        self._on_garbage = on_garbage
        self._on_unreachable = on_unreachable
        self._outbox: dict[bytes, list[Letter[Any]]] = {}
        self._loop = asyncio.get_running_loop()
        first_payload = 3 if self._routed else 2  # after any peer, the magic and the header
        self._reader = FrameReader(socket, self._open, first_payload if forwards else math.inf)

    def send(self, message: WireMessage, payload: bytes = b"", peer: bytes = b"") -> None:
        if not self._outbox:
            self._loop.call_soon(self.flush)
        self._outbox.setdefault(peer, []).append((message, payload))

    def flush(self) -> None:
        outbox, self._outbox = self._outbox, {}
        if not outbox or self._socket.closed:
            return
        for peer, letters in outbox.items():
            try:
                for frames in framing.pack(letters):
                    self._transmit([peer, *frames] if self._routed else frames)
            except zmq.ZMQError as error:
                if error.errno not in (zmq.EAGAIN, zmq.EHOSTUNREACH):
                    raise
                self._on_unreachable(peer)
        self._reader.recheck()

    def refresh(self) -> None:
        """Makes the socket notice a connection that has just been made."""
        self._reader.recheck()

    def close(self, linger: float = 0) -> None:
        self.flush()
        self._reader.close(linger)

    def _transmit(self, frames: list[bytes]) -> None:
        for frame in frames[:-1]:
            _send(self._socket, frame, _MORE)
        _send(self._socket, frames[-1], _NO_WAIT)

    def _open(self, frames: list[bytes]) -> None:
        peer = frames.pop(0) if self._routed else b""
        try:
            letters = self._unpack(frames)
        except RequestError as error:
            self._on_garbage(peer, error)
            return
        for message, payload in letters:
            self._on_letter(peer, message, payload)
