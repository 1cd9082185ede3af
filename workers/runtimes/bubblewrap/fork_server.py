"""Forks new sandboxes from a template: a sandbox that bubblewrap has made, and in which no command ever runs.

A fork needs neither bubblewrap's many mounts nor a new Python, which are most of the cost of a start. It gets its own
namespaces and its own copy of all that can be written to, and keeps only the template's read-only mounts.
"""
# ruff: noqa: PTH102, PTH103, PTH116, PTH208

import _signal  # type: ignore[import-not-found]
import _socket
import marshal
import os
import select
import stat
import struct

from envserver.workers.runtimes.supervisor import linux
from envserver.workers.runtimes.supervisor.linux import BIND, MOVE, NO_DEVICES, NO_PROGRAMS, NO_SETUID, READ_ONLY
from envserver.workers.runtimes.supervisor.program import Supervisor, fork, wake_on_child_exit

NEW_ROOT = "/.new"
"""An empty folder of the template, on which a fork builds its root."""

_MOUNTS, _CGROUP, _HOSTNAME, _IPC, _USERS, _PIDS, _NETWORK = (1 << bit for bit in (17, 25, 26, 27, 28, 29, 30))
_PLAIN = NO_SETUID | NO_DEVICES
_SEAL = linux.REMOUNT | BIND | READ_ONLY | _PLAIN
_KERNEL_SETTINGS = ("proc/sys", "proc/sysrq-trigger", "proc/irq", "proc/bus")
_SET_INTERFACE_FLAGS, _LOOPBACK_UP = 0x8914, struct.pack("16sH22x", b"lo", 1)
_LARGEST_REQUEST = 1 << 16


class ForkServer:
    """Each request brings two sockets: the new supervisor's, and a lifeline.

    The lifeline is the sandbox's standard error. When the worker shuts it, the sandbox is killed, and it closes once
    all of the sandbox's processes have gone.
    """

    def __init__(self) -> None:
        if os.getpid() != 1:
            raise SystemExit("a template must be the first process of its own namespace")
        self.worker = _socket.socket(fileno=0)
        self.own_pids = os.open("/proc/self/ns/pid", os.O_RDONLY)
        self.root, self.etc = _survey("/"), _survey("/etc/")
        self.kernel_settings = [path for path in _KERNEL_SETTINGS if os.access(path, os.F_OK)]
        self.bounding_set = linux.bounding_set()
        self.woken, self.highest_file = wake_on_child_exit()
        self.lifelines: dict[int, int] = {}  # by process id
        self.watched: dict[int, int] = {}  # the process id for each lifeline that the worker has not shut
        self.poll = select.poll()

    def serve(self) -> None:
        """Serve until the worker has closed its socket, and the last sandbox has ended."""
        self.poll.register(0, select.POLLIN)
        self.poll.register(self.woken, select.POLLIN)
        is_open = True
        while is_open or self.lifelines:
            ready = [file for file, _ in self.poll.poll()]
            for lifeline in self.watched.keys() & ready:
                self.poll.unregister(lifeline)
                os.kill(self.watched.pop(lifeline), _signal.SIGKILL)
            if self.woken in ready:
                os.read(self.woken, 1 << 12)
                self.reap()
            if 0 in ready and not (is_open := self.answer()):
                self.poll.unregister(0)

    def reap(self) -> None:
        while self.lifelines and (pid := os.waitpid(-1, os.WNOHANG)[0]):
            if self.watched.pop(lifeline := self.lifelines.pop(pid), None):
                self.poll.unregister(lifeline)
            os.close(lifeline)

    def answer(self) -> bool:
        request, extras, _, _ = self.worker.recvmsg(_LARGEST_REQUEST, _socket.CMSG_SPACE(8))
        files = [file for extra in extras for file in memoryview(extra[2]).cast("i")]
        self.highest_file = max([self.highest_file, *files])
        if len(files) == 2 and (pid := self.fork(request, *files)):
            self.lifelines[pid] = lifeline = files.pop()
            self.watched[lifeline] = pid
            self.poll.register(lifeline, select.POLLIN)
        for file in files:
            os.close(file)
        return bool(request)

    def fork(self, request: bytes, connection: int, lifeline: int) -> int | None:
        """Return the new sandbox's first process. A failure must not end this one, since every sandbox would end."""
        try:
            linux.call("setns", self.own_pids, _PIDS)  # a process can unshare only from its own namespace
            linux.call("unshare", _PIDS)
            if (pid := fork()) < 0:
                raise SystemExit("the host has no room for another process")
        except SystemExit as error:
            _complain(lifeline, error)
            return None
        if pid:
            return int(pid)
        try:
            os.dup2(connection, 0)
            os.dup2(lifeline, 2)
            _signal.set_wakeup_fd(-1)
            os.closerange(3, self.highest_file + 1)
            self.become_sandbox(*marshal.loads(request))
            Supervisor().serve()
        except BaseException as error:
            _complain(2, error)
        finally:
            os._exit(1)

    def become_sandbox(
        self,
        workdir: str,
        sizes: tuple[int, int],
        files: dict[str, bytes],
        open_network: bool,
        capabilities: int,
        owner: tuple[int, int] | None,
    ) -> None:
        """`owner` is the user and group of a worker that is not root. `sizes` are those of / and /dev/shm."""
        os.setsid()
        linux.call("unshare", _MOUNTS | _CGROUP | _HOSTNAME | _IPC | (0 if open_network else _NETWORK))
        if not open_network:
            probe = _socket.socket()
            linux.call("ioctl", probe.fileno(), _SET_INTERFACE_FLAGS, _LOOPBACK_UP, purpose="start the loopback")
            probe.close()
        os.umask(0)
        self.change_root(sizes, files)
        os.umask(0o022)
        if not os.access(workdir, os.F_OK):  # an exception is slow in a fork
            os.makedirs(workdir, exist_ok=True)
        if owner:  # the kernel counts a user's processes in each user namespace apart
            linux.call("unshare", _USERS)
            for name, text in (("setgroups", "deny"), ("uid_map", f"{owner[0]} 0 1"), ("gid_map", f"{owner[1]} 0 1")):
                _write(f"/proc/self/{name}", text.encode())
        linux.keep_capabilities(capabilities, linux.bounding_set() if owner else self.bounding_set)

    def change_root(self, sizes: tuple[int, int], files: dict[str, bytes]) -> None:
        linux.mount("tmpfs", NEW_ROOT, "tmpfs", _PLAIN, f"mode=1777,size={sizes[0]}")
        os.chdir(NEW_ROOT)
        _rebuild(self.root)
        linux.mount("proc", "proc", "proc", _PLAIN | NO_PROGRAMS)
        for path in self.kernel_settings:
            linux.mount(path, path, "", BIND)
            linux.mount("", path, "", _SEAL | NO_PROGRAMS)
        linux.mount("devpts", "dev/pts", "devpts", NO_SETUID | NO_PROGRAMS, "newinstance,ptmxmode=0666,mode=620")
        linux.mount("tmpfs", "dev/shm", "tmpfs", _PLAIN, f"mode=1777,size={sizes[1]}")
        linux.mount("tmpfs", "etc", "tmpfs", _PLAIN, "mode=755")
        _rebuild(self.etc)
        for path, data in files.items():
            _write(f".{path}", data)
        linux.mount("", "etc", "", _SEAL)
        linux.pivot_root(".", ".")
        linux.detach(".")  # the template's root, which now lies on top of the new one
        os.chdir("/")


def _survey(folder: str) -> list[tuple[str, int, bool]]:
    """List the folders and mount points of one of the template's file systems, as (path, mode, is to be moved)."""
    found, device = [], os.stat(folder).st_dev
    for path in {folder + name for name in os.listdir(folder)} - {NEW_ROOT}:
        status = os.stat(path)
        if status.st_dev != device:
            found.append((path, status.st_mode, path not in ("/proc", "/etc")))
        elif stat.S_ISDIR(status.st_mode):
            found += [(path, status.st_mode, False), *_survey(f"{path}/")]
    return found


def _rebuild(entries: list[tuple[str, int, bool]]) -> None:
    """Make what `_survey` found again in the current folder, and move the mounts there."""
    for path, mode, is_moved in entries:
        if stat.S_ISDIR(mode):
            os.mkdir(f".{path}", mode)
        else:
            os.mknod(f".{path}")
        if is_moved:
            linux.mount(path, f".{path}", "", MOVE)


def _write(path: str, data: bytes) -> None:
    file = os.open(path, os.O_WRONLY | os.O_CREAT, 0o644)
    os.write(file, data)
    os.close(file)


def _complain(lifeline: int, error: BaseException) -> None:
    try:  # noqa: SIM105
        os.write(lifeline, f"{error}\n".encode(errors="replace"))
    except OSError:
        pass  # the worker has given up on this sandbox


def main() -> None:
    ForkServer().serve()
