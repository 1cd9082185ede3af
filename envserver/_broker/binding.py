"""Binds a ZeroMQ socket, or says in the user's terms why it cannot."""

import contextlib
from socket import AF_UNIX
from socket import socket as Socket

import zmq

from envserver.workers.errors import ConfigError


def bind(socket: zmq.Socket[bytes], address: str, purpose: str) -> str:
    """Binds the socket, and returns the address with its real port. An error names `purpose`, such as a flag."""
    socket.ipv6 = "[" in address
    if address.startswith("ipc://"):  # libzmq would unlink the path of a server that is running
        with contextlib.suppress(OSError), Socket(AF_UNIX) as probe:
            probe.connect(address.removeprefix("ipc://"))
            raise ConfigError(f"cannot listen on {address} ({purpose}): Address already in use")
    try:
        socket.bind(address.replace("//localhost:", "//127.0.0.1:"))  # libzmq binds to addresses, not names
    except zmq.ZMQError as error:
        raise ConfigError(f"cannot listen on {address} ({purpose}): {zmq.strerror(error.errno or 0)}") from None
    return socket.getsockopt_string(zmq.LAST_ENDPOINT)
