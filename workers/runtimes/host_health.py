"""Evidence that the worker's host, and not the policy, made a command or a tool fail.

None of it comes from inside a sandbox: an exit code or a message is only a reason to look.
"""

import asyncio
import contextlib
import errno
import functools
import math
import os
import re
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

STOPPED = "every process of this worker was told to stop"
_SIGNAL_CODES = frozenset(128 + number for number in (signal.SIGHUP, signal.SIGINT, signal.SIGKILL, signal.SIGTERM))

_SIGNAL_SPREAD = 1.0
"""Seconds that a service manager may take to signal one process after another."""
_LEAST_DISK = 256 << 10
_LEAST_INODES = 8
_LEAST_MEMORY = 0.02
_LARGE_FOOTPRINT = 1 << 30

_canary: subprocess.Popen[bytes] | None = None
_stop_signal_at = math.inf


def watch_signals() -> None:
    """Start an idle child that no sandbox can reach. Its death tells a signal to all from one to the worker alone."""
    global _canary
    with contextlib.suppress(OSError):
        _canary = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True)


def note_stop_signal() -> None:
    """Record that the worker itself has been told to stop."""
    global _stop_signal_at
    _stop_signal_at = min(_stop_signal_at, time.monotonic())


def was_told_to_stop() -> bool:
    return _stop_signal_at < math.inf


def all_were_signalled(since: float) -> bool:
    """Whether a stop signal went to every process of this worker, after `since` or just before."""
    return since - _SIGNAL_SPREAD < _stop_signal_at < math.inf and _canary is not None and _canary.poll() is not None


def may_be_signalled(exit_code: int) -> bool:
    """Whether a command or the idle child has ended in a way that is worth waiting for `signal_follows`."""
    has_lost_canary = _canary is not None and _canary.returncode is None and _canary.poll() is not None
    return has_lost_canary or exit_code in _SIGNAL_CODES


async def signal_follows(since: float) -> bool:
    """As `all_were_signalled`, after a process has died of a signal that the others may be about to get."""
    deadline = time.monotonic() + _SIGNAL_SPREAD
    while _canary and not all_were_signalled(since) and time.monotonic() < deadline:
        await asyncio.sleep(0.05)
    return all_were_signalled(since)


def disk_is_full(folder: str) -> bool:
    """Whether the file system that holds `folder` takes no more writes."""
    try:
        disk = os.statvfs(folder)
    except OSError:
        return False
    blocks, inodes = (disk.f_bfree, disk.f_ffree) if os.geteuid() == 0 else (disk.f_bavail, disk.f_favail)
    is_full = (disk.f_blocks and blocks * disk.f_frsize < _LEAST_DISK) or (disk.f_files and inodes < _LEAST_INODES)
    return bool(is_full or disk.f_flag & os.ST_RDONLY)


def could_have_filled(folder: str, written: int) -> bool:
    """Whether a sandbox that holds this many bytes has taken more than its share of that file system."""
    disk = os.statvfs(folder)
    capacity = min(disk.f_blocks * disk.f_frsize, disk.f_files * 4096 or math.inf)
    return not disk.f_flag & os.ST_RDONLY and written >= min(_LARGE_FOOTPRINT, capacity / 10)


def bytes_in(folder: str) -> int:
    """Add up the room that a folder's files take, at least 4 KiB each. This blocks."""
    total = 0
    for parent, folders, files in os.walk(folder):
        for name in (*folders, *files):
            with contextlib.suppress(OSError):
                total += max(4096, Path(parent, name).lstat().st_blocks * 512)
    return total


def memory_is_short() -> bool:
    with contextlib.suppress(OSError):
        memory = psutil.virtual_memory()
        return bool(memory.available < _LEAST_MEMORY * memory.total)
    return False


def kills_for_memory() -> int:
    """Count the processes that the kernel has killed for memory in the worker's own control group."""
    with contextlib.suppress(OSError):
        if file := _memory_events():
            return sum(map(int, re.findall(rb"^oom_kill (\d+)", file.read_bytes(), re.MULTILINE)))
    return 0


@functools.cache
def _memory_events() -> Path | None:
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        name = {"": f"{group}/memory.events.local", "memory": f"/memory{group}/memory.oom_control"}.get(controllers)
        if name and (file := Path(f"/sys/fs/cgroup{name}")).exists():
            return file
    return None


def shortage_behind(error: BaseException | None) -> str | None:
    """Name what the host has run out of, if that is why the worker's own code raised `error`."""
    while error is not None:
        code = error.errno if isinstance(error, OSError) else None
        if code in (errno.EMFILE, errno.ENFILE):
            return "the worker has no file descriptor left"
        if code in (errno.ENOSPC, errno.EROFS) and any(map(disk_is_full, (tempfile.gettempdir(), "."))):
            return "the worker's disk is full"
        if (code == errno.ENOMEM or isinstance(error, MemoryError)) and memory_is_short():
            return "the worker's host is out of memory"
        error = error.__cause__ or error.__context__
    return None
