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
import sys
import time

from envserver.workers.runtimes.process_tree import ProcessTable, kill_descendants, kill_tree, send_signal

TYPE_CHECKING = False  # importing `typing` would slow the start of every sandbox
if TYPE_CHECKING:
    from collections.abc import Callable

    Step = tuple[Callable[..., object], tuple[object, ...]]

# A request is (operation, its number, a command's number) and a reply is (the request's number, a value).
REQUEST, REPLY = struct.Struct("iii"), struct.Struct("ii")
CONFIGURE, SPAWN, KILL, KILL_ALL, SOCKET = range(5)
FAILED = -1
BASH_OR_SH = "\0"
"""Stands for a command's program, in an image that may have no bash. No real name holds a NUL."""

_SET_DUMPABLE, _SET_SECCOMP, _SET_CHILD_SUBREAPER, _SECCOMP_FILTER = 4, 22, 36, 2
_FASTEST_GROWTH = 8 << 30  # bytes a second; memory is checked sooner the nearer it is to the limit
_BYTES_PER_FILE = 1024  # what the kernel spends on even an empty one
_PROCESSES = ProcessTable(".")  # the supervisor works in /proc
_libc = ctypes.PyDLL(None)
fork = _libc.fork  # `os.fork` would also repair the child's threads and locks, which it lacks
if sys.platform == "linux":  # a worker imports this module on other systems too
    _prctl = _libc.prctl


class Supervisor:
    def __init__(self) -> None:
        self.worker = _socket.socket(fileno=0)
        # The calls that turn a fork into a confined command. They are prepared here, because a fork has to copy
        # each page of memory that it touches, and that is most of the cost of a command.
        self.steps: list[Step] = [
            (os.setsid, ()),
            prctl(_SET_CHILD_SUBREAPER, 1),  # whatever it starts stays its descendant, so `kill` finds it
            (os.nice, (5,)),  # so that the supervisor still runs when the commands are busy
        ]
        self.numbers: dict[int, int] = {}  # of the running commands, by process id
        self.leaders: dict[int, int] = {}  # the process id of every command, by number
        self.next_check: float | None = None  # of the memory, while there are processes
        self.time_to_check = 0.0  # what was left of the wait when the last process ended, and memory stopped growing
        self.last_search: tuple[bytes, bytes] | None = None  # a program and a PATH, which seldom change
        self.choices: list[tuple[bytes, bytes]] = []
        self.variables: dict[bytes, bytes] = {}  # which every command gets
        # Opened now, and /proc by relative paths, because a command can take away all access to "/".
        self.disks = [os.open(path, os.O_RDONLY) for path in ("/", "/dev/shm")]
        os.chdir("/proc")

    def serve(self) -> None:
        _take([prctl(_SET_DUMPABLE, 0)])
        # The first process gets only the signals that it handles, and a command would inherit an ignored one.
        for signal in (_signal.SIGINT, _signal.SIGPIPE, _signal.SIGXFSZ):
            _signal.signal(signal, _signal.SIG_DFL)
        woken, _ = wake_on_child_exit()
        while True:
            timeout = None if self.next_check is None else max(0.0, self.next_check - time.monotonic())
            ready = select.select([0, woken], [], [], timeout)[0]
            if woken in ready:
                os.read(woken, 256)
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
        files = memoryview(extras[0][2]).cast("i").tolist() if extras else []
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
        self.memory, self.time_to_check = memory, _time_to_fill(memory)
        os.umask(0o022)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        self.steps.append((os.sched_setaffinity, (0, cores)))
        if user:
            for folder in folders:
                os.chown(folder, user, user)
            os.setgroups([])
            self.steps += [(os.setgid, (user,)), (os.setuid, (user,))]
        most = resource.getrlimit(resource.RLIMIT_NPROC)[1]
        most = processes if most == resource.RLIM_INFINITY else min(most, processes)
        self.steps.append((resource.setrlimit, (resource.RLIMIT_NPROC, (most, most))))
        self.filter = ctypes.c_char_p(seccomp)  # kept, since the header holds only its address
        header = struct.pack("Q", len(seccomp) // 8) + bytes(self.filter)
        self.steps.append(prctl(_SET_SECCOMP, _SECCOMP_FILTER, header))

    def spawn(self, number: int, files: list[int]) -> None:
        argv, env, cwd = _load(files[0])
        env = self.variables | env
        if self.last_search != (search := (argv[0], env.get(b"PATH", b""))):
            self.last_search, self.choices = search, _choices(*search)
        steps: list[Step] = [(os.dup2, (files[1], 0)), (os.dup2, (files[2], 1)), (os.dup2, (files[3], 2))]
        steps += [(os.closerange, (3, max(files) + 1)), *self.steps, (os.chdir, (cwd,))]
        if (pid := fork()) == 0:
            _become_command(steps, self.choices, argv, env)
        elif pid < 0:
            self.reply(number, FAILED)
        else:
            self.numbers[pid], self.leaders[number] = number, pid
            self.next_check = self.next_check or time.monotonic() + self.time_to_check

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
            if self.next_check is not None:
                self.time_to_check = max(0.01, self.next_check - time.monotonic())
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
        self.next_check = time.monotonic() + _time_to_fill(allowed - sum(used.values()))


def _time_to_fill(room: int) -> float:
    return min(0.25, max(0.01, room / _FASTEST_GROWTH))


def prctl(option: int, value: int, data: bytes | None = None) -> "Step":
    return _prctl, (option, ctypes.c_ulong(value), data, None, None)  # None is a zero of full width


def _take(steps: "list[Step]") -> None:
    for call, arguments in steps:
        if call(*arguments) == -1 and call is _prctl:  # the others raise
            raise OSError(f"prctl {arguments[0]} failed")


def _choices(program: bytes, search_path: bytes) -> list[tuple[bytes, bytes]]:
    """List the paths at which to look for a program, each with the name to run it under."""
    folders = [b""] if b"/" in program else search_path.split(b":")
    names = (b"bash", b"sh") if program == BASH_OR_SH.encode() else (program,)
    return [(folder + b"/" + name if folder else name, name) for name in names for folder in folders]


def _become_command(
    steps: "list[Step]", choices: list[tuple[bytes, bytes]], argv: list[bytes], env: dict[bytes, bytes]
) -> None:
    code = 126
    try:
        _take(steps)
        for path, name in choices:
            if os.access(path, os.F_OK) and not os.access(path + b"/", os.F_OK):  # `isfile` is slower in a fork
                argv[0] = name
                os.execve(path, argv, env)
        code = 127
        os.execve(choices[0][0], [choices[0][1]], env)  # for its error
    except Exception as error:
        os.write(2, f"{error}\n".encode(errors="replace"))
    finally:
        os._exit(code)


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
