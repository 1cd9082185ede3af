"""Leaves the next broker on this host and address a list of the clients that hold a pause or a version."""

import contextlib
import hashlib
import socket
import time

import msgspec
import structlog

from envserver.protocol.policy import Holder
from envserver.workers.cache import cache_folder

log = structlog.get_logger()

_REWRITE_EVERY = 30.0
_STALE_AFTER = 330.0
"""Seconds. By then a client with the default `reconnect_timeout` has given the server up."""


class HoldersFile:
    def __init__(self, address: str) -> None:
        name = hashlib.sha256(f"{socket.gethostname()} {address}".encode()).hexdigest()[:16]
        self._path = cache_folder("holders") / f"{name}.json"
        self._holders: list[Holder] = []
        self._written_at = 0.0
        self._has_warned = False

    def read(self) -> list[Holder]:
        """Returns the last broker's holders, after removing the stale files of every address."""
        with contextlib.suppress(OSError):
            for path in list(self._path.parent.iterdir()):
                with contextlib.suppress(OSError):
                    if time.time() - path.stat().st_mtime > _STALE_AFTER:
                        path.unlink()
        try:
            return msgspec.json.decode(self._path.read_bytes(), type=list[Holder])
        except (OSError, msgspec.DecodeError):
            return []

    def write(self, holders: list[Holder]) -> None:
        self._holders, self._written_at = holders, time.monotonic()
        try:
            if holders:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                (draft := self._path.with_suffix(".partial")).write_bytes(msgspec.json.encode(holders))
                draft.replace(self._path)
            else:
                self._path.unlink(missing_ok=True)
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                log.warning("cannot record who holds pauses, so a restart may not wait for them", reason=str(error))

    def keep_fresh(self) -> None:
        if self._holders and time.monotonic() - self._written_at > _REWRITE_EVERY:
            self.write(self._holders)
