"""Connects a client or a worker to the broker, over a DEALER socket, and explains a failure to connect."""

import os
import re
from collections.abc import Callable
from typing import Any, Generic

import zmq
from zmq.utils.monitor import parse_monitor_message

from envserver.protocol.channel import Channel, FrameReader
from envserver.protocol.errors import AuthenticationError, EnvServerError, ServerUnavailable
from envserver.protocol.framing import M
from envserver.protocol.keys import KeyFile

_HANDSHAKES = (
    zmq.EVENT_HANDSHAKE_SUCCEEDED
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)
_SILENT_CONNECTION_MS = 20_000
_REJECTIONS_TO_BELIEVE = 5
"""Dropped handshakes that point to a wrong key. A server that is starting or dying drops only a few."""


def normalize(address: str) -> str:
    """Returns the address with its scheme, which is TCP for `HOST:PORT`. Raises ValueError if it is malformed."""
    address = address if "://" in address else f"tcp://{address}"
    port = re.fullmatch(r"tcp://[^/\s]+:(\d{1,5})|ipc://.+", address)
    if not port or int(port[1] or 0) > 65535:
        raise ValueError(f"{address!r} is not an address such as tcp://127.0.0.1:5000 or ipc:///path")
    return address


class Dialer(Generic[M]):
    def __init__(
        self,
        address: str,
        key: KeyFile | None,
        accepted: Any,
        on_letter: Callable[[M, bytes], None],
        on_connected: Callable[[], None],
        on_fatal: Callable[[EnvServerError], None],
        identity: bytes | None = None,
    ) -> None:
        self._address = address
        self._has_key = key is not None
        self._on_connected = on_connected
        self._on_fatal = on_fatal
        self._rejections = 0
        self._context = zmq.Context()
        socket = self._context.socket(zmq.DEALER)
        socket.routing_id = identity or os.urandom(12).hex().encode()  # the same after every reconnect
        socket.immediate = 1  # no backlog for a server that is away
        socket.ipv6 = "[" in address
        socket.rcvhwm = 0  # bounded by what was asked for; at a limit, heartbeats would stall and cut the link
        socket.heartbeat_ivl = _SILENT_CONNECTION_MS // 4
        socket.heartbeat_timeout = socket.connect_timeout = _SILENT_CONNECTION_MS
        if key:
            socket.curve_publickey, socket.curve_secretkey = key.public.encode(), key.secret.encode()
            socket.curve_serverkey = key.server.encode()
        self._socket = socket
        self._monitor = FrameReader(socket.get_monitor_socket(_HANDSHAKES), self._handshake)
        stranger = ServerUnavailable(f"what answers at {address} is not an envserver socket of the right kind")
        self._channel = Channel[M](
            socket,
            accepted,
            lambda _, message, payload: on_letter(message, payload),
            lambda _, error: on_fatal(error if error.code == "version" else stranger),
        )
        self.send = self._channel.send
        try:
            socket.connect(address)
        except zmq.ZMQError as error:
            on_fatal(ServerUnavailable(f"cannot connect to {address}: {error}"))

    def close(self, linger: float = 0) -> None:
        self._socket.disable_monitor()
        self._monitor.close()
        self._channel.close(linger)
        self._context.term()

    def _handshake(self, frames: list[bytes]) -> None:
        event = parse_monitor_message(frames)["event"]
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._rejections = 0
            self._channel.refresh()
            self._on_connected()
        elif event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
            self._on_fatal(AuthenticationError(f"{self._address} does not have this key on its allow-list"))
        elif event == zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL:
            problem = "does not use keys, and one was given" if self._has_key else "needs a key, and none was given"
            self._on_fatal(AuthenticationError(f"{self._address} {problem}"))
        else:
            self._rejections += 1

    def explain_silence(self, seconds: float) -> EnvServerError:
        """Returns the error to raise when the server has not answered for `seconds`."""
        if self._rejections < _REJECTIONS_TO_BELIEVE:
            return ServerUnavailable(f"no envserver answered at {self._address} in {seconds:g} s")
        cause = "the key file was made for another server, or it uses no keys" if self._has_key else "it needs a key"
        return AuthenticationError(f"{self._address} hangs up during the handshake: {cause}, or it is no envserver")
