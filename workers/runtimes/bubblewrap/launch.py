"""Starts a sandbox's first process: as a fork of a template, or with bubblewrap itself where forks cannot work."""

import asyncio
import contextlib
import functools
import marshal
import os
import socket
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import structlog

from envserver.workers.cache import shared_root
from envserver.workers.runtimes import process_tree
from envserver.workers.runtimes.bubblewrap import fork_server, host, layout
from envserver.workers.runtimes.host_python import BASE_PYTHON, as_bytecode
from envserver.workers.runtimes.supervisor import linux, program
from envserver.workers.runtimes.supervisor.child import Child, Program, start_program
from envserver.workers.runtimes.supervisor.client import memory_file

log = structlog.get_logger()

_MOST_TEMPLATES = 8


@dataclass(frozen=True)
class Plan:
    """Describes one sandbox. `user` is the one that commands run as, under a root worker."""

    workdir: str = "/workspace"
    disk: int = host.SMALLEST_LIMIT
    open_network: bool = False
    read_only: tuple[Path, ...] = ()
    user: int | None = None

    def files(self) -> dict[str, bytes]:
        uid, gid = (self.user, self.user) if self.user else (os.getuid(), os.getgid())
        return {
            "/etc/passwd": f"sandbox:x:{uid}:{gid}::{layout.HOME}:{layout.SHELL}\n".encode(),
            "/etc/group": f"sandbox:x:{gid}:\n".encode(),
            **({} if self.open_network else {"/etc/hosts": b"127.0.0.1 localhost sandbox\n"}),
        }


async def launch(plan: Plan, connection: socket.socket) -> Child:
    """Start a sandbox whose supervisor serves `connection`."""
    folders = [str(folder) for folder in layout.mounted(plan.read_only)]
    # A fork's own /dev/shm would cover a folder that is mounted there.
    if not can_fork() or any(folder.startswith("/dev/") for folder in folders):
        shared_root().mkdir(parents=True, exist_ok=True)
        with _bwrap(plan, host.command(), plan.files(), program) as (argv, files):
            return Program(argv, {}, connection, files)
    while True:
        try:
            return _Fork(template := _template_for(plan, folders), template.fork(plan, connection))
        except BlockingIOError:
            await asyncio.sleep(0.005)


@functools.cache
def can_fork() -> bool:
    """Try a fork, which fails where a security policy denies capabilities to bubblewrap's children. Blocks."""
    template = _Template(Plan())
    own_end, its_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    works, complaint = False, b""
    with own_end, its_end, contextlib.suppress(ConnectionError), template.fork(Plan(), its_end) as lifeline:
        its_end.close()
        with contextlib.suppress(ConnectionError):
            own_end.send(program.REQUEST.pack(program.KILL, 0, 0))
            works = bool(own_end.recv(program.REPLY.size))
        complaint = b"" if works else lifeline.recv(500)
    template.requests.close()
    reason = (complaint + template.process.communicate()[1]).decode(errors="replace").strip()
    if not works:
        log.info("sandboxes cannot be forked here, so they start more slowly", reason=reason[-500:])
    return works


class _Template:
    """A running `fork_server`."""

    def __init__(self, plan: Plan) -> None:
        shared_root().mkdir(parents=True, exist_ok=True)
        command = (*host.command(is_template=True), "--dir", fork_server.NEW_ROOT)
        self.requests, its_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.requests.setblocking(False)
        with its_end, _bwrap(plan, command, {}, program, linux, fork_server) as (argv, files):
            self.process = start_program(argv, {}, its_end, files)
        self._said = b""

    def fork(self, plan: Plan, connection: socket.socket) -> socket.socket:
        """Ask for a sandbox, and return its lifeline."""
        capabilities = sum(1 << number for number in host.SUPERVISOR_CAPABILITIES.values())
        identity = (capabilities, None) if host.is_root() else (0, (os.getuid(), os.getgid()))
        request = marshal.dumps((plan.workdir, layout.sizes(plan.disk), plan.files(), plan.open_network, *identity))
        lifeline, its_end = socket.socketpair()
        with its_end, contextlib.ExitStack() as on_failure:
            on_failure.enter_context(lifeline)
            with contextlib.suppress(ConnectionError):  # the template has failed, and its complaint will say why
                socket.send_fds(self.requests, [request], [connection.fileno(), its_end.fileno()])
            on_failure.pop_all()
        return lifeline

    def complaint(self) -> bytes:
        """Return what bubblewrap has said, which is nothing unless the template failed."""
        assert self.process.stderr
        with contextlib.suppress(ValueError, OSError):  # it has been retired
            os.set_blocking(self.process.stderr.fileno(), False)
            self._said += self.process.stderr.read() or b""
        return self._said

    def retire(self) -> None:
        """Take no more requests. The template ends with its last sandbox."""

        def collect() -> None:
            with self.process:
                self.process.wait()

        self.requests.close()
        threading.Thread(target=collect, daemon=True).start()


class _Fork(Child):
    def __init__(self, template: _Template, lifeline: socket.socket) -> None:
        self._template, self._lifeline = template, lifeline
        self._lifeline.setblocking(False)

    async def end(self) -> bytes:
        self._lifeline.shutdown(socket.SHUT_WR)
        complaint = b""
        while more := await asyncio.get_running_loop().sock_recv(self._lifeline, 1 << 12):
            complaint += more
        self._lifeline.close()
        return complaint or self._template.complaint()


def _template_for(plan: Plan, folders: list[str]) -> _Template:
    """Return a running template with the mounts that `plan` needs."""
    top = str(Path(*Path(plan.workdir).parts[:2]))
    # A template dies with the thread that started it. It goes on showing a file that the host has since replaced,
    # and whatever the host has since mounted would be writable in it.
    key = (threading.get_native_id(), top, plan.open_network, layout.fingerprint(folders, plan.open_network))
    with _lock:
        if (template := _templates.pop(key, None)) and template.process.poll() is not None:
            template.retire()
            template = None
        _templates[key] = template or _Template(Plan(top, open_network=plan.open_network, read_only=plan.read_only))
        if len(_templates) > _MOST_TEMPLATES:
            _templates.pop(next(iter(_templates))).retire()
        return _templates[key]


@contextlib.contextmanager
def _bwrap(
    plan: Plan, command: tuple[str, ...], contents: dict[str, bytes], *modules: ModuleType
) -> Iterator[tuple[list[str], list[int]]]:
    """Yield the command that runs the last of `modules` in a new sandbox, and the descriptors that it reads."""
    contents = contents | {layout.SUPERVISOR: as_bytecode(process_tree, *modules)}
    with contextlib.ExitStack() as stack:
        files = {path: stack.enter_context(memory_file(data)) for path, data in contents.items()}
        argv = [command[0], *layout.arguments(plan.workdir, plan.disk, plan.open_network, plan.read_only, files)]
        argv += [*command[1:], *([] if plan.open_network else ["--unshare-net"])]
        yield [*argv, str(BASE_PYTHON), "-IS", layout.SUPERVISOR], list(files.values())


_lock = threading.Lock()
_templates: dict[object, _Template] = {}  # the least recently used comes first
