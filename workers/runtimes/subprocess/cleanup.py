"""Finds and removes what the subprocess runtime left on the host. Everything here blocks.

Each command's environment carries a mark, "<its sandbox's folder>/<its number>/". Its descendants inherit the mark
even when they leave its session and outlive their parents.
"""

import contextlib
import functools
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

MARK = "_ENVSERVER_COMMAND"

Processes = frozenset[tuple[int, int]]
"""Each one's number, and its inode in /proc, which tells it from a later process of that number."""

_ENTRY = f"{MARK}=".encode()
_KILL_TIMEOUT = 10.0
_EXEC_TIMEOUT = 1.0
_CENSUS_LIFE = 5.0
_WHEN_INPUT_ENDS = 'read -r _; exec "$@"'  # a shell waits, since it takes a twentieth of Python's memory
_janitors: dict[str, "subprocess.Popen[bytes]"] = {}
_hiring = threading.Lock()


def remove_after_this_process(prefix: str) -> None:
    """Leaves a janitor that removes the folders whose paths start with `prefix`, however this process ends."""
    with _hiring:
        if prefix not in _janitors or _janitors[prefix].poll() is not None:
            _janitors[prefix] = subprocess.Popen(
                ["/bin/sh", "-c", _WHEN_INPUT_ENDS, "envserver-janitor", sys.executable, "-Pm", __name__, prefix],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )


def bystanders() -> Processes:
    """Processes that no later command can have started. A search that skips them is quick on a crowded host too."""
    return _census(time.monotonic() // _CENSUS_LIFE) if sys.platform == "linux" else frozenset()


def folders(temp: Path) -> set[Path]:
    """This user's sandbox folders in `temp`, with any that are gone but still have processes."""
    found = {folder for _, mark in _marks() if (folder := Path(mark).parent).parent == temp}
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
    """Kills `leader`, every process whose mark starts with `prefix`, and the descendants and groups of those."""
    deadline = time.monotonic() + _KILL_TIMEOUT
    doomed = {leader} if leader else set()
    while (
        doomed := doomed | {pid for pid, mark in _marks(skipping) if mark.startswith(prefix)}
    ) and time.monotonic() < deadline:
        for pid in _with_relatives(doomed, skipping):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        doomed = set()
        time.sleep(0.001)


def _with_relatives(pids: set[int], skipping: Processes) -> set[int]:
    """Adds those that may have cleared their environment: descendants, and members of the same sessions."""
    family = {}
    for pid, _ in _processes() - skipping:
        with contextlib.suppress(psutil.Error, OSError):
            family[pid] = (psutil.Process(pid).ppid(), os.getsid(pid))
    found = set(pids)
    sessions = {family[pid][1] for pid in pids if pid in family} - {os.getsid(0)}
    while more := {pid for pid, (parent, session) in family.items() if parent in found or session in sessions} - found:
        found |= more
    return found - {os.getpid()}


def _processes() -> Processes:
    if sys.platform != "linux":
        return frozenset((pid, 0) for pid in psutil.pids())
    return frozenset((int(entry.name), entry.inode()) for entry in os.scandir("/proc") if entry.name.isdigit())


@functools.lru_cache(maxsize=1)
def _census(period: float) -> Processes:
    return _processes()


def _marks(skipping: Processes = frozenset()) -> Iterator[tuple[int, str]]:
    for pid, _ in _processes() - skipping:
        try:
            if mark := _mark(pid):
                yield pid, mark
        except (OSError, psutil.Error):
            continue


def _mark(pid: int) -> str | None:
    if sys.platform != "linux":
        return psutil.Process(pid).environ().get(MARK)
    deadline = time.monotonic() + _EXEC_TIMEOUT
    while not (environment := _environment(pid)) and not _has_no_environment(pid) and time.monotonic() < deadline:
        time.sleep(0.0005)  # it reads as empty during an exec
    return os.fsdecode(environment.partition(_ENTRY)[2].partition(b"\0")[0])


def _environment(pid: int) -> bytes:
    # Every rollout's end reads this for many processes, and psutil takes several times as long.
    descriptor = os.open(f"/proc/{pid}/environ", os.O_RDONLY)
    try:
        return os.read(descriptor, 1 << 21)
    finally:
        os.close(descriptor)


def _has_no_environment(pid: int) -> bool:
    """It has no memory, as a zombie or a kernel thread, or its program has been loaded with an empty one."""
    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    memory, code_start, environment_start, environment_end = (int(fields[index]) for index in (20, 23, 47, 48))
    return not memory or (code_start != 0 and environment_start == environment_end)


def _remove_all(prefix: str) -> None:
    for folder in folders(Path(prefix).parent):
        if str(folder).startswith(prefix):
            remove(folder)


if __name__ == "__main__":
    _remove_all(sys.argv[1])
