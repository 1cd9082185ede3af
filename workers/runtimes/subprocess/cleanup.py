"""Finds and removes what the subprocess runtime left on the host. Everything here blocks.

Each command's environment carries a mark, "<its sandbox's folder>/<its number>/". Its descendants inherit the mark
even when they leave its session and outlive their parents.
"""

import contextlib
import functools
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

from envserver.workers.runtimes import process_tree

Processes = frozenset[tuple[int, int]]
"""A set of (process number, inode in /proc). The inode tells a process from a later one of the same number."""

_SNAPSHOT_INTERVAL = 5.0
_WHEN_INPUT_ENDS = 'read -r _; exec "$@"'  # a shell waits, since it takes a twentieth of Python's memory
_janitors: dict[str, "subprocess.Popen[bytes]"] = {}
_janitors_lock = threading.Lock()


def remove_after_this_process(prefix: str) -> None:
    """Leaves a janitor that removes the folders whose paths start with `prefix`, however this process ends."""
    with _janitors_lock:
        if prefix not in _janitors or _janitors[prefix].poll() is not None:
            _janitors[prefix] = subprocess.Popen(
                ["/bin/sh", "-c", _WHEN_INPUT_ENDS, "envserver-janitor", sys.executable, "-Pm", __name__, prefix],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )


def bystanders() -> Processes:
    """Return processes that are already running, which a search for a later command's processes can skip."""
    return _snapshot(time.monotonic() // _SNAPSHOT_INTERVAL) if sys.platform == "linux" else frozenset()


def folders(temp: Path) -> set[Path]:
    """List this user's sandbox folders in `temp`, with any that are gone but still have processes."""
    table = _HostProcesses(frozenset())
    found = {folder for mark in map(table.mark, table.pids()) if mark and (folder := Path(mark).parent).parent == temp}
    for folder in temp.glob("envserver-*"):
        with contextlib.suppress(FileNotFoundError):
            if folder.lstat().st_uid == os.getuid():
                found.add(folder)
    return found


def remove(folder: Path, skipping: Processes = frozenset()) -> None:
    kill(f"{folder}/", skipping)
    with contextlib.suppress(OSError, RecursionError):
        shutil.rmtree(folder)
    if os.path.lexists(folder):  # a command locked a folder, nested very many, or put a link in this one's place
        script = 'test -L "$1" || chmod -R u+rwX "$1"; rm -rf "$1"'
        subprocess.run(["/bin/sh", "-c", script, "sh", folder], capture_output=True, check=False)


def kill(prefix: str, skipping: Processes, leader: int | None = None) -> None:
    """Kill `leader`, every process whose mark starts with `prefix`, and their descendants and sessions."""
    process_tree.kill_tree(_HostProcesses(skipping), leader=leader, mark=prefix)


def any_alive(prefix: str, skipping: Processes) -> bool:
    """Return True if some process has a mark that starts with `prefix`."""
    table = _HostProcesses(skipping)
    return any(mark and mark.startswith(prefix) for mark in map(table.mark, table.pids()))


class _HostProcesses(process_tree.ProcessTable):
    """Reads the host's processes, less those in `skipping`. Where there is no /proc, it asks psutil."""

    def __init__(self, skipping: Processes) -> None:
        super().__init__()
        self._skipping = skipping

    def pids(self) -> list[int]:
        own = os.getpid()
        return [pid for pid, _ in _processes() - self._skipping if pid != own]

    if sys.platform != "linux":

        def parent_and_session(self, pid: int) -> tuple[int, int] | None:
            with contextlib.suppress(psutil.Error, OSError):
                return psutil.Process(pid).ppid(), os.getsid(pid)
            return None

        def mark(self, pid: int) -> str | None:
            with contextlib.suppress(psutil.Error, OSError):
                return psutil.Process(pid).environ().get(process_tree.MARK)
            return None


def _processes() -> Processes:
    if sys.platform != "linux":
        return frozenset((pid, 0) for pid in psutil.pids())
    return frozenset((int(entry.name), entry.inode()) for entry in os.scandir("/proc") if entry.name.isdigit())


@functools.lru_cache(maxsize=1)
def _snapshot(period: float) -> Processes:
    return _processes()


def _remove_all(prefix: str) -> None:
    for folder in folders(Path(prefix).parent):
        if str(folder).startswith(prefix):
            remove(folder)


if __name__ == "__main__":
    _remove_all(sys.argv[1])
