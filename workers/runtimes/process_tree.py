"""Finds and kills all the processes that a command started.

The worker, the supervisor and the remote guest all run this module. It therefore keeps to Python 3.8, and to the
standard modules that are quickest to import.
"""
# ruff: noqa: PTH208, SIM105

import _signal  # type: ignore[import-not-found]
import os
import time

TYPE_CHECKING = False  # importing `typing` would slow the start of every sandbox
if TYPE_CHECKING:
    from collections.abc import Callable

MARK = "_ENVSERVER_COMMAND"
"""The environment variable that names a command. Descendants inherit it, even those that detach."""

_MARK_ENTRY = f"\0{MARK}=".encode()
_KILL_TIMEOUT = 10.0
_KILL_ALL_TIMEOUT = 60.0
_EXEC_TIMEOUT = 1.0
# Places in /proc/PID/stat, counted from the field after the program's name.
_PARENT, _SESSION, _MEMORY, _CODE_START, _ENVIRONMENT_START, _ENVIRONMENT_END = 1, 3, 20, 23, 47, 48


class ProcessTable:
    """Reads processes from Linux's /proc. A process that has gone, or is hidden, reads as empty."""

    def __init__(self, folder: str = "/proc") -> None:
        self._folder = folder

    def pids(self) -> "list[int]":
        """List every process but this one."""
        own = os.getpid()
        return [pid for pid in self._numbered(".") if pid != own]

    def threads(self, pid: int) -> "list[int]":
        return self._numbered(f"{pid}/task")

    def read(self, pid: int, name: str) -> bytes:
        try:
            return self._read(pid, name)
        except OSError:
            return b""

    def parent_and_session(self, pid: int) -> "tuple[int, int] | None":
        fields = self._stat(pid)
        return (int(fields[_PARENT]), int(fields[_SESSION])) if fields else None

    def mark(self, pid: int) -> "str | None":
        """Return the process's value of MARK. The environment reads as empty during an exec, so wait for one to end."""
        deadline = time.monotonic() + _EXEC_TIMEOUT
        try:
            while not (environment := self._read(pid, "environ", 1 << 21)):
                if self._has_no_environment(pid) or time.monotonic() > deadline:
                    return None
                time.sleep(0.0005)
        except OSError:
            return None
        return os.fsdecode((b"\0" + environment).partition(_MARK_ENTRY)[2].partition(b"\0")[0]) or None

    def _has_no_environment(self, pid: int) -> bool:
        """Return True for a zombie, a kernel thread, or a program that was started with no variables."""
        fields = self._stat(pid)
        if len(fields) <= _ENVIRONMENT_END or fields[_MEMORY] == b"0":
            return True
        if fields[_CODE_START] == b"0":  # a program is being loaded, unless this kernel never fills in the field
            return self._stat(os.getpid())[_CODE_START] == b"0"
        return fields[_ENVIRONMENT_START] == fields[_ENVIRONMENT_END]

    def _stat(self, pid: int) -> "list[bytes]":
        return self.read(pid, "stat").rpartition(b")")[2].split()

    def _read(self, pid: int, name: str, limit: int = 1 << 16) -> bytes:
        descriptor = os.open(f"{self._folder}/{pid}/{name}", os.O_RDONLY)
        try:
            return os.read(descriptor, limit)
        finally:
            os.close(descriptor)

    def _numbered(self, folder: str) -> "list[int]":
        try:
            return [int(name) for name in os.listdir(f"{self._folder}/{folder}") if name.isdigit()]
        except (FileNotFoundError, ProcessLookupError, PermissionError):
            return []


def kill_tree(
    table: ProcessTable, *, leader: "int | None" = None, session: "int | None" = None, mark: "str | None" = None
) -> None:
    """Kill `leader`, the members of `session`, the processes whose mark starts with `mark`, and their relatives.

    Relatives are descendants, and members of the session of the leader or of a marked process. Give `leader` only
    if it has not been waited for: after that, its number may be another process's.
    """
    leaders = {leader} if leader else set()
    sessions = leaders | ({session} if session else set())
    killed = set(leaders)
    if leader:
        send_signal(leader, _signal.SIGSTOP)  # it dies last, so that its descendants can be traced to it
    try:
        deadline = time.monotonic() + _KILL_TIMEOUT
        while time.monotonic() < deadline:
            pids = table.pids()
            marked = set() if mark is None else {pid for pid in pids if _is_marked(table.mark(pid), mark)} - leaders
            if not marked and not sessions:
                return
            links = _links(table, pids)
            sessions |= {links[pid][1] for pid in marked if pid in links} - {os.getsid(0)}
            victims = _family(links, marked | leaders, sessions) - killed
            for pid in victims:
                send_signal(pid)
            killed |= victims
            if not victims:
                if not marked:
                    return
                time.sleep(0.001)  # a killed process keeps its mark until it has exited
    finally:
        if leader:
            send_signal(-leader)  # its group, which may hold a process that forks faster than it can be looked up
            send_signal(leader)


def kill_descendants(table: ProcessTable, reap: "Callable[[], None]") -> bool:
    """Kill every descendant of this process, and return False if one would not die.

    The caller must be a sandbox's first process or a subreaper, so that orphans become its children. `reap` collects
    the children that have ended.
    """
    own = os.getpid()
    deadline = time.monotonic() + _KILL_ALL_TIMEOUT
    while time.monotonic() < deadline:
        # A signal to all processes, or to a group, also reaches one that forks faster than it can be looked up.
        if own == 1:
            send_signal(-1)
        else:
            links = _links(table, table.pids())
            family = _family(links, {own}, set()) - {own}
            for target in family | {-links[pid][1] for pid in family if links[pid][1] not in (0, 1, os.getsid(0))}:
                send_signal(target)
        reap()
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return True
        time.sleep(0.001)
    return False


def send_signal(pid: int, signal: int = _signal.SIGKILL) -> None:
    """Signal a process, unless it has gone or belongs to another user."""
    try:
        os.kill(pid, signal)
    except (ProcessLookupError, PermissionError):
        pass


def _is_marked(found: "str | None", prefix: str) -> bool:
    return found is not None and found.startswith(prefix)


def _links(table: ProcessTable, pids: "list[int]") -> "dict[int, tuple[int, int]]":
    return {pid: link for pid in pids if (link := table.parent_and_session(pid))}


def _family(links: "dict[int, tuple[int, int]]", roots: "set[int]", sessions: "set[int]") -> "set[int]":
    """Return `roots`, the members of `sessions`, and all their descendants."""
    found = roots | {pid for pid, (_, session) in links.items() if session in sessions}
    while more := {pid for pid, (parent, _) in links.items() if parent in found} - found:
        found |= more
    return found
