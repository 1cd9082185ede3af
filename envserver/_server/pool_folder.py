"""The private folder of the socket on which a broker's own workers reach it."""

import errno
import os
import shutil
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from envserver.workers.process.parent_link import POOL_FOLDER_PREFIX

_SOCKET = "workers"
_LONGEST_TMPDIR = 64
"""A socket's path holds little over 100 bytes, and the names of the folder and the socket take 32 of them."""


@contextmanager
def pool_address() -> Iterator[str]:
    temp = tempfile.gettempdir()
    parent = Path(temp if len(os.fsencode(temp)) <= _LONGEST_TMPDIR else "/tmp")
    _remove_abandoned_folders(parent)
    with tempfile.TemporaryDirectory(prefix=POOL_FOLDER_PREFIX, dir=parent, ignore_cleanup_errors=True) as folder:
        yield f"ipc://{folder}/{_SOCKET}"


def _remove_abandoned_folders(parent: Path) -> None:
    """Removes the folders of servers that were killed together with all of their workers."""
    for path in parent.glob(f"{POOL_FOLDER_PREFIX}*/{_SOCKET}"):
        with suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            # One that was bound a moment ago may not be listening yet.
            if time.time() - path.stat().st_mtime > 1 and probe.connect_ex(str(path)) == errno.ECONNREFUSED:
                shutil.rmtree(path.parent)
