"""A server's folder of keys, and the check of each connecting key against its allow-list."""

import re
from pathlib import Path

import structlog
import zmq
from zmq.utils import z85

from envserver.protocol.channel import FrameReader
from envserver.protocol.errors import AuthenticationError
from envserver.protocol.keys import KeyFile
from envserver.workers.errors import ConfigError

log = structlog.get_logger()

_SERVER_FILE = "server.key"


def make_keys(folder: Path, clients: list[str], workers: list[str]) -> list[Path]:
    """Makes a key file for each name and allows it, after the server's own if that is missing."""
    names = [*clients, *workers]
    for name in names:
        if not re.fullmatch(r"\w[\w.-]*", name) or name.lower() == "server" or names.count(name) > 1:
            raise ConfigError(
                f"{name!r} cannot name a key: use letters, digits, dots and dashes, once, and not 'server'"
            )
        if (folder / f"{name}.key").exists():
            raise ConfigError(f"{folder / name}.key exists already; choose another name")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    made = []
    if not (folder / _SERVER_FILE).exists():
        KeyFile.generate().write(folder / _SERVER_FILE)
        made.append(folder / _SERVER_FILE)
    server = _server_key(folder)
    for name in names:
        key = KeyFile.generate(server.public)
        key.write(path := folder / f"{name}.key")
        allow_list = folder / ("clients.allow" if name in clients else "workers.allow")
        lines = [*_lines(allow_list), f"{key.public} {name}"]
        allow_list.write_text("\n".join(lines) + "\n", encoding="utf-8")
        made.append(path)
    return made


class Authenticator:
    """Admits peers by their keys, over ZAP. Each handshake reads the allow-list, so a new key needs no restart."""

    def __init__(self, context: zmq.Context[zmq.Socket[bytes]], folder: Path) -> None:
        self._folder = folder
        self._key = _server_key(folder)
        self._socket = context.socket(zmq.REP)
        self._socket.bind("inproc://zeromq.zap.01")
        self._reader = FrameReader(self._socket, self._answer)

    def guard(self, socket: zmq.Socket[bytes], allow_list: str) -> None:
        """Requires a key from `allow_list` on the addresses that `socket` binds from now on."""
        socket.zap_domain = allow_list.encode()
        socket.curve_secretkey = self._key.secret.encode()
        socket.curve_server = True

    def close(self) -> None:
        self._reader.close()

    def _answer(self, frames: list[bytes]) -> None:
        version, request_id, domain, address, _, mechanism, *credentials = frames
        key = z85.encode(credentials[0]).decode() if mechanism == b"CURVE" else None
        try:
            allowed = any(line.split()[:1] == [key] for line in _lines(self._folder / f"{domain.decode()}.allow"))
        except (OSError, ValueError) as error:
            log.error("cannot read an allow-list", error=str(error))
            allowed = False
        if not allowed:
            log.warning("refused a key", allow_list=domain.decode(), key=key, address=address.decode())
        self._socket.send_multipart([version, request_id, b"200" if allowed else b"400", b"", b"", b""])


def _lines(allow_list: Path) -> list[str]:
    return allow_list.read_text(encoding="utf-8-sig").splitlines() if allow_list.exists() else []


def _server_key(folder: Path) -> KeyFile:
    try:
        return KeyFile.read(folder / _SERVER_FILE)
    except AuthenticationError as error:
        raise ConfigError(str(error)) from None
