"""Starts and kills commands, and enforces the memory limit, as the first process of a bubblewrap sandbox.

Its start-up is most of a sandbox's, so it imports only the lightest standard modules.
Commands cannot signal or trace it. When its socket to the worker closes it exits, and the kernel kills all the rest.
Containers run the subclasses in `docker/supervisor.py` and `apptainer/supervisor.py`.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import ctypes
import marshal
import os
import resource
import select
import struct
import time

from envserver.workers.runtimes.process_tree import ProcessTable, kill_descendants, kill_tree, send_signal

# A request is (operation, its number, a command's number) and a reply is (the request's number, a value).
REQUEST, REPLY = struct.Struct("iii"), struct.Struct("ii")
CONFIGURE, SPAWN, KILL, KILL_ALL, SOCKET = range(5)
FAILED = -1

_SET_DUMPABLE, _SET_SECCOMP, _SET_CHILD_SUBREAPER, _SECCOMP_FILTER = 4, 22, 36, 2
_FASTEST_GROWTH = 8 << 30  # bytes a second; memory is checked sooner the nearer it is to the limit
_BYTES_PER_FILE = 1024  # what the kernel spends on even an empty one
_PROCESSES = ProcessTable(".")  # the supervisor works in /proc


class Supervisor:
    def __init__(self) -> None:
        self.worker = _socket.socket(fileno=0)
        self.libc = ctypes.CDLL(None)
        self.numbers: dict[int, int] = {}  # of the running commands, by process id
        self.leaders: dict[int, int] = {}  # the process id of every command, by number
        self.next_check: float | None = None
        self.variables: dict[bytes, bytes] = {}  # which every command gets
        # Opened now, and /proc by relative paths, because a command can take away all access to "/".
        self.disks = [os.open(path, os.O_RDONLY) for path in ("/", "/dev/shm")]
        os.chdir("/proc")

    def serve(self) -> None:
        self.prctl(_SET_DUMPABLE, 0)
        _signal.signal(_signal.SIGINT, _signal.SIG_DFL)  # the first process gets only the signals that it handles
        woken, _ = wake_on_child_exit()
        while True:
            timeout = None if self.next_check is None else max(0.0, self.next_check - time.monotonic())
            ready = select.select([0, woken], [], [], timeout)[0]
            if woken in ready:
                os.read(woken, 1 << 16)
                self.reap()
            if 0 in ready:
                self.answer()
            if self.next_check is not None and time.monotonic() >= self.next_check:
                self.limit_memory()

    def answer(self) -> None:
        message, extras, _, _ = self.worker.recvmsg(REQUEST.size, _socket.CMSG_SPACE(16))
        if not message:
            os._exit(0)
        operation, number, target = REQUEST.unpack(message)
        files = [file for extra in extras for file in memoryview(extra[2]).cast("i")]
        if operation == CONFIGURE:
            self.configure(*_load(files[0]))
            self.reply(number, 0)
        elif operation == SPAWN:
            self.spawn(number, files)
        elif operation == KILL:
            self.kill(target)
            self.reply(number, 0)
        elif operation == KILL_ALL:
            self.leaders.clear()
            self.reply(number, 0 if kill_descendants(_PROCESSES, self.reap) else FAILED)
        else:  # a socket stays in the network where it was made, whoever then binds or connects it
            files.append(_socket.socket().detach())
            self.reply(number, 0, files[0])
        for file in files:
            os.close(file)

    def reply(self, number: int, value: int, file: int | None = None) -> None:
        extras = [] if file is None else [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack("i", file))]
        self.worker.sendmsg([REPLY.pack(number, value)], extras)

    def configure(
        self, user: int | None, folders: list[str], memory: int, processes: int, cores: list[int], seccomp: bytes
    ) -> None:
        self.user, self.memory, self.processes, self.cores, self.seccomp = user, memory, processes, cores, seccomp
        if user:
            for folder in folders:
                os.chown(folder, user, user)

    def spawn(self, number: int, files: list[int]) -> None:
        try:
            pid = os.fork()
        except OSError:
            self.reply(number, FAILED)
            return
        if pid == 0:
            self.become_command(files)
        self.numbers[pid], self.leaders[number] = number, pid
        self.next_check = self.next_check or time.monotonic() + 0.01

    def become_command(self, files: list[int]) -> None:
        code = 126
        try:
            argv, env, cwd = _load(files[0])
            env = self.variables | env
            for target, file in enumerate(files[1:]):
                os.fchmod(file, 0o666)  # so that another user can open /dev/stderr
                os.dup2(file, target)
            os.closerange(3, max(files) + 1)
            self.detach()
            self.confine()
            os.chdir(cwd)
            folders = [b""] if b"/" in argv[0] else env[b"PATH"].split(b":")
            paths = [os.path.join(folder, argv[0]) for folder in folders]  # noqa: PTH118
            code = 126 if (found := next(filter(os.path.isfile, paths), None)) else 127
            os.execve(found or paths[0], argv, env)
        except Exception as error:
            os.write(2, f"{error}\n".encode(errors="replace"))
        finally:
            os._exit(code)

    def detach(self) -> None:
        os.setsid()
        self.prctl(_SET_CHILD_SUBREAPER, 1)  # whatever it starts stays its descendant, so `kill` finds it
        for ignored in (_signal.SIGPIPE, _signal.SIGXFSZ):  # Python ignores them, and a program would inherit that
            _signal.signal(ignored, _signal.SIG_DFL)
        os.nice(5)  # so that the supervisor still runs when the commands are busy

    def confine(self) -> None:
        os.umask(0o022)
        os.sched_setaffinity(0, self.cores)
        if self.user:
            os.setgroups([])
            os.setgid(self.user)
            os.setuid(self.user)
        most = resource.getrlimit(resource.RLIMIT_NPROC)[1]
        most = self.processes if most == resource.RLIM_INFINITY else min(most, self.processes)
        resource.setrlimit(resource.RLIMIT_NPROC, (most, most))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        steps = ctypes.create_string_buffer(self.seccomp)
        header = ctypes.create_string_buffer(struct.pack("HP", len(self.seccomp) // 8, ctypes.addressof(steps)))
        self.prctl(_SET_SECCOMP, _SECCOMP_FILTER, ctypes.addressof(header))

    def prctl(self, option: int, value: int, address: int = 0) -> None:
        if self.libc.prctl(option, *map(ctypes.c_ulong, (value, address, 0, 0))):
            raise OSError(f"prctl {option} failed")

    def reap(self) -> None:
        try:
            for _ in range(1000):  # bounded, so that a storm of forks cannot put off the worker's requests
                pid, status = os.waitpid(-1, os.WNOHANG)
                if not pid:
                    return
                if pid in self.numbers:
                    code = os.waitstatus_to_exitcode(status)
                    self.reply(self.numbers.pop(pid), code if code >= 0 else 128 - code)
            os.kill(1, _signal.SIGCHLD)
        except ChildProcessError:
            self.next_check = None

    def kill(self, number: int) -> None:
        """Kill a command and all that it started, even if the command itself has ended."""
        if (leader := self.leaders.pop(number, None)) is not None:
            kill_tree(_PROCESSES, leader=leader if self.numbers.get(leader) == number else None, session=leader)

    def limit_memory(self) -> None:
        files = sum(disk.f_files - disk.f_ffree for disk in map(os.fstatvfs, self.disks))
        allowed = self.memory - files * _BYTES_PER_FILE
        used = {pid: _resident(pid) for pid in _PROCESSES.pids()}
        if sum(used.values()) > allowed:  # that counts pages shared after a fork many times; this is exact, but slow
            used = {pid: _size(pid, "smaps_rollup", b"Pss_Anon:", b"Pss_Shmem:") or used[pid] for pid in used}
        while used and sum(used.values()) > allowed:
            send_signal(largest := max(used, key=used.__getitem__))
            del used[largest]
        self.next_check = time.monotonic() + min(0.25, max(0.01, (allowed - sum(used.values())) / _FASTEST_GROWTH))


def wake_on_child_exit() -> tuple[int, int]:
    """Return the two ends of a pipe that gets a byte whenever a child ends."""
    _signal.signal(_signal.SIGCHLD, lambda *_: None)
    woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    _signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    return woken, wake


def _load(file: int):  # type: ignore[no-untyped-def]
    return marshal.loads(os.pread(file, os.fstat(file).st_size, 0))


def _size(pid: int, name: str, *fields: bytes) -> int:
    """Add up these fields of one of a process's files in /proc, in bytes."""
    lines = _PROCESSES.read(pid, name).split(b"\n")
    return sum(int(line.split()[1]) << 10 for line in lines if line.startswith(fields))


def _resident(pid: int) -> int:
    fields = (b"RssAnon:", b"RssShmem:", b"VmSwap:", b"VmPTE:")
    if size := _size(pid, "status", *fields):
        return size
    return max((_size(thread, "status", *fields) for thread in _PROCESSES.threads(pid)), default=0)


def main() -> None:
    Supervisor().serve()
