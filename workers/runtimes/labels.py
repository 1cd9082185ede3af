"""Labels each sandbox with its owner and the end of its lease, so that orphans can be found."""

import functools
import hashlib
import os
import re
import secrets
import socket
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil

_FORM = re.compile(r"envserver-([0-9a-f]{12})-([0-9a-f]{1,7})-([0-9a-f]+)-([0-9a-f]+)-([0-9a-f]{8})")


@dataclass(frozen=True)
class Label:
    """Names one sandbox. Its text is unique, and valid as a folder's or container's name or a provider's tag."""

    host: str
    pid: int
    born: int
    """The owner's start time. With `pid`, it names one process even after the number is used again."""
    expires: int
    serial: str

    @classmethod
    def new(cls, lease: float) -> Self:
        pid = os.getpid()
        return cls(_this_host(), pid, _own_birth(pid), int(time.time() + lease), secrets.token_hex(4))

    @classmethod
    def parse(cls, text: str) -> Self | None:
        match = _FORM.fullmatch(text)
        return cls(match[1], int(match[2], 16), int(match[3], 16), int(match[4], 16), match[5]) if match else None

    def __str__(self) -> str:
        return f"{self.owner}{self.expires:x}-{self.serial}"

    @property
    def owner(self) -> str:
        """Return the prefix that all labels of the owning process share."""
        return f"envserver-{self.host}-{self.pid:x}-{self.born:x}-"

    def why_orphaned(self) -> str | None:
        """Return why the sandbox may be removed, or None. An owner on another host keeps it for the whole lease."""
        if self.host != _this_host():
            return "its lease has ended" if time.time() > self.expires else None
        birth = _birth(self.pid)
        alive = birth == self.born or (birth is None and psutil.pid_exists(self.pid))
        return None if alive else f"its owner, process {self.pid}, is gone"


@functools.cache
def _this_host() -> str:
    """Return an id that two processes share only if a process number means the same to both."""
    if sys.platform == "linux":
        identity = Path("/proc/sys/kernel/random/boot_id").read_text() + str(Path("/proc/self/ns/pid").readlink())
    else:
        identity = f"{socket.gethostname()} {psutil.boot_time()}"
    return hashlib.sha256(identity.encode()).hexdigest()[:12]


@functools.cache
def _own_birth(pid: int) -> int:
    """Return this process's start time. The cache is by `pid`, so that a fork does not inherit its parent's."""
    return _birth(pid) or 0


def _birth(pid: int) -> int | None:
    """Return a process's start time: -1 for a zombie, and None if it is gone or hidden."""
    try:
        if sys.platform == "linux":  # psutil's figure moves when the clock is set
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            return -1 if fields[0] == b"Z" else int(fields[19])
        return int(psutil.Process(pid).create_time())
    except (OSError, psutil.Error):
        return None
