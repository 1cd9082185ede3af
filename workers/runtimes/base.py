"""Defines the interface of every runtime. One instance is one sandbox, used by one rollout."""

import asyncio
import contextlib
import io
import os
import sys
import tarfile
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar, Generic, Literal

from pydantic import ByteSize, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from typing_extensions import TypeVar

from envserver.workers.errors import HostError, SandboxError
from envserver.workers.options import Options
from envserver.workers.runtimes import host_health
from envserver.workers.runtimes.labels import Label
from envserver.workers.runtimes.process import CANNOT_RUN, KILLED, CommandResult, Process, Unstarted
from envserver.workers.runtimes.work import changes
from envserver.workers.timing.time_limit import TimeLimit

Network = Literal["none", "proxy", "open"]
Command = str | Sequence[str]
T = TypeVar("T")

READ_LIMIT = 16 << 20
WORK_LIMIT = 256 << 20
FEW_CAPABILITIES = ("CHOWN", "DAC_OVERRIDE", "FOWNER", "KILL", "SETGID", "SETUID")  # what apt and pip need
_LONGEST_ARGUMENT = 32 << 10  # Linux takes 128 KiB, and a provider may quote it again
_FILE_TIMEOUT = 300.0
_NOT_UPLOADED = frozenset({".git", ".venv"})


class Sandbox(Options):
    """Describes the sandbox that a task needs. Unset fields come from the runtime's configuration."""

    image: str | None = None
    """Container image."""
    workdir: str | None = Field(None, pattern="^/")
    """Absolute path of the folder where commands start."""
    cpus: PositiveFloat | None = None
    """CPU cores."""
    memory: ByteSize | None = Field(None, gt=0)
    """Memory for all processes together, such as 512MiB."""
    processes: PositiveInt | None = None
    """Most processes and threads at once."""
    disk: ByteSize | None = Field(None, gt=0)
    """Room for written files, such as 1GiB."""
    network: Network | None = None
    """What can be reached: none, proxy (the worker's proxy and tools alone) or open."""
    isolated: bool = False
    """Refuse a runtime that does not keep commands away from the host."""
    usual_capabilities: bool = False
    """Give a container's root all of Docker's default capabilities, as sshd needs, not just those for apt and pip."""


class RuntimeConfig(Sandbox):
    """Sets the defaults for every sandbox of a runtime, and how its pool starts and removes them."""

    output_limit: ByteSize = Field(ByteSize(1 << 20), gt=0)
    """Bytes kept of each of a command's two streams: half from the start, half from the end."""
    warm: NonNegativeInt = 0
    """Sandboxes that each worker keeps started ahead of need, at least."""
    most_warm: NonNegativeInt = 0
    """Most sandboxes that each worker keeps started ahead of need, if rollouts have to wait for starts."""
    concurrent_starts: PositiveInt = 16
    """Most sandboxes of this runtime that each worker starts at once."""
    starts_per_second: PositiveFloat | None = None
    """Most starts a second by each worker."""
    start_timeout: PositiveFloat = 600.0
    """Seconds that one try at starting a sandbox may take."""
    capacity_wait: NonNegativeFloat = 3600.0
    """Seconds that a sandbox waits for room, as under a full quota."""
    snapshot_space: ByteSize = Field(ByteSize(10 << 30), ge=0)
    """Disk for each worker's snapshots of a taskset's set-up step. With 0, the step runs in every sandbox."""
    lease: PositiveFloat = 6 * 3600.0
    """Seconds after which a provider, or a server on another host, may remove a sandbox."""
    reap_interval: PositiveFloat = 30.0
    """Seconds between searches for sandboxes whose owner has died."""

    def resolve(self, asked: Sandbox) -> Sandbox:
        values = {name: getattr(asked, name) or getattr(self, name) for name in Sandbox.model_fields}
        return asked.model_copy(update=values)


class WriteError(OSError):
    """Raised when a working sandbox refuses a file, as when its disk is full. A policy can cause this."""


class NoCapacity(SandboxError):
    """Raised when a provider has no room for a sandbox yet. The start waits and is tried again, and uses no retry."""

    def __init__(self, message: str) -> None:
        super().__init__(message, retryable=False)


@dataclass(frozen=True)
class Snapshot:
    """Holds a sandbox's files, for others of the same kind to start from."""

    place: str
    """An image's tag or a path, for the runtime that made it."""
    size: int
    remove: Callable[[], Awaitable[object]]


ConfigT = TypeVar("ConfigT", bound=RuntimeConfig, default=Any)


class Runtime(ABC, Generic[ConfigT]):
    """Runs commands, and reads and writes files, in one sandbox.

    A failure of the sandbox raises SandboxError. Whatever a command does, even to its sandbox, is a result.
    """

    isolates: ClassVar[bool] = True
    remote: ClassVar[bool] = False
    """Whether sandboxes live with a provider. `envserver gc` asks a provider only when told to."""
    _host_folder: str | None = None
    """A folder on the file system of the worker's host that takes this sandbox's writes, if any does."""
    origin: Snapshot | None = None
    """The snapshot whose files `start` puts in the sandbox. The pool sets it."""

    def __init__(self, config: ConfigT, sandbox: Sandbox) -> None:
        """Record the settings, with no I/O. `start` makes the sandbox."""
        self.config = config
        self._asked = sandbox
        self.label = Label.new(config.lease)
        self.workdir = sandbox.workdir or config.workdir or "/workspace"
        self._made_at = time.monotonic()
        self._host_fault: str | None = None
        self._kills_for_memory: int | None = None

    @cached_property
    def sandbox(self) -> Sandbox:
        """What was asked for, with the runtime's defaults filled in."""
        return self.config.resolve(self._asked)

    @property
    def _has_nothing_to_destroy(self) -> bool:
        return False

    # Each runtime implements these.

    @classmethod
    @abstractmethod
    def check(cls, config: ConfigT, sandbox: Sandbox) -> None:
        """Raises ConfigError if `sandbox`, with the defaults filled in, cannot work here. May block."""

    @abstractmethod
    async def start(self) -> None:
        """Makes the sandbox, marked with `str(self.label)`, and `self.workdir` in it. Only a time-out cancels it."""

    @abstractmethod
    async def stop(self) -> None:
        """Destroys the sandbox and all in it. Safe to repeat, and after a start that failed half way."""

    @abstractmethod
    async def _spawn(
        self, argv: Sequence[str], stdin: bytes, env: Mapping[str, str], cwd: str, output_limit: int
    ) -> Process:
        """Starts a program, with `env` added to the sandbox's own variables, in the absolute folder `cwd`."""

    @abstractmethod
    async def expose(self, port: int) -> str:
        """Return the base URL by which the worker reaches `port` in the sandbox."""

    @abstractmethod
    async def reach(self, port: int) -> str:
        """Return the base URL by which a program in the sandbox reaches `port` on the worker's loopback."""

    async def kill_all(self) -> bool:
        """Kill every process that commands have started, detached ones too. Files stay, and new commands can run.

        Return False if a process would not die, or if commands have broken the sandbox too badly to tell.
        """
        raise NotImplementedError(f"{type(self).__name__} cannot kill all of its processes")

    async def _bytes_written(self) -> int:
        """Measure what this sandbox holds on the file system of `_host_folder`."""
        return 0

    async def snapshot(self) -> Snapshot | None:
        """Save the sandbox's files, or return None if that cannot be done. Only `stop` may be called afterwards."""
        return None

    @classmethod
    async def existing(cls, config: ConfigT) -> Mapping[str, str]:
        """List every server's sandboxes, as {id for `remove`: label}. Empty where none can outlive its worker."""
        return {}

    @classmethod
    async def remove(cls, config: ConfigT, sandbox_id: str) -> None:
        """Destroy a sandbox that `existing` listed. Another worker may be doing the same."""
        raise NotImplementedError(f"{cls.__name__} lists sandboxes, so it must be able to remove them")

    # These are built on the methods above.

    async def run(
        self,
        command: Command,
        *,
        stdin: bytes = b"",
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        """Runs a shell script (a str) or a program. A time-out or cancellation kills all that it started."""
        process = await self.background(command, stdin=stdin, env=env, cwd=cwd)
        exit_code = await self._finish(process, timeout)
        return CommandResult(
            exit_code=KILLED if exit_code is None else exit_code,
            stdout=str(process.stdout),
            stderr=str(process.stderr),
            timed_out=exit_code is None,
            truncated=bool(process.stdout.dropped or process.stderr.dropped),
        )

    async def background(
        self, command: Command, *, stdin: bytes = b"", env: Mapping[str, str] | None = None, cwd: str | None = None
    ) -> Process:
        """Starts a command that runs until it ends, is killed, or the sandbox stops."""
        words = [_encodable(word) for word in ([command] if isinstance(command, str) else command)]
        env = {name: _encodable(value) for name, value in (env or {}).items()}
        if not words or any("\0" in word for word in (*words, *env.values(), cwd or "")):
            return Unstarted(CANNOT_RUN, "a command cannot be empty or hold a NUL character")
        if isinstance(command, str):
            try:
                words = self._shell(await self._shortened(words[0]))
            except WriteError as error:
                return Unstarted(CANNOT_RUN, str(error))
        if self._kills_for_memory is None and not self.remote:
            self._kills_for_memory = host_health.kills_for_memory()
        return await self._spawn(words, stdin, env, self._absolute(cwd or "."), self.config.output_limit)

    async def read(self, path: str, limit: int = READ_LIMIT) -> bytes:
        """Return a file's first `limit` bytes. Raise FileNotFoundError unless it is a readable regular file."""
        script = f'test -f "$1" && exec head -c {limit:d} "$1"'
        process = await self._spawn_on_file(script, self._absolute(path), b"", limit)
        if await self._finish(process, _FILE_TIMEOUT) != 0:
            raise FileNotFoundError(f"no readable file {path!r} in the sandbox")
        return bytes(process.stdout)

    async def write(self, path: str, data: bytes | str) -> None:
        """Writes a file, making its folders."""
        script = 'mkdir -p "${1%/*}/" && { test -f "$1" || rm -f "$1"; } && exec cat >"$1"'
        await self._store(
            script, self._absolute(path), data.encode(errors="replace") if isinstance(data, str) else data
        )

    async def upload(self, source: Path, path: str = ".") -> None:
        """Copies a host folder's contents, less .git and .venv, into the folder `path`; or a host file to `path`."""
        if await asyncio.to_thread(source.is_dir):
            await self._unpack(await asyncio.to_thread(_archive, source, _NOT_UPLOADED), self._absolute(path))
        else:
            target = PurePosixPath(self._absolute(source.name if path == "." else path))
            await self._unpack(await asyncio.to_thread(_archive, source, frozenset(), target.name), str(target.parent))

    async def share(self, folder: Path) -> str:
        """Makes installed programs usable inside, at the same path if possible, and returns that path.

        This copies them. Local runtimes mount `shared_root()` read-only instead, so a folder in it costs nothing.
        """
        inside = str(folder.absolute())
        archive = await asyncio.to_thread(_archive, folder, frozenset())
        try:
            await self._unpack(archive, inside)
        except WriteError:
            await self._unpack(archive, inside := f"/tmp/shared{inside}")
        return inside

    async def copy_from(
        self, source: "Runtime", paths: Sequence[str] = (".",), *, exclude: Sequence[str] = (), limit: int = WORK_LIMIT
    ) -> list[str]:
        """Copy the policy's work at `paths` from its sandbox to this fresh one, and return what was left out.

        It kills the processes in `source` first. Version control, installed packages, the files that decide how tests
        run, and links that lead out stay behind, unless `paths` names them. Raise WriteError, which is the policy's
        doing, if more than `limit` bytes have changed or the work cannot be read.
        """
        if isinstance(paths, str) or any(not self._absolute(path).strip("/") for path in paths):
            raise ValueError("paths must be a list of files and folders, and cannot hold /")
        try:
            ours = await self._output(changes.LIST, paths, b"", changes.LARGEST_LISTING)
        except WriteError as error:
            raise SandboxError(f"a fresh sandbox needs find, stat and xargs: {error}", retryable=False) from None
        if not await source.kill_all():
            raise WriteError("the agent's processes could not be ended")
        theirs = await source._output(changes.LIST, paths, b"", changes.LARGEST_LISTING)
        work = await asyncio.to_thread(changes.Changes, ours, theirs, self.workdir, paths, exclude)
        size = sum(entry.size for entry in work.files.values())
        link_size = sum(entry.size + 1 for entry in work.links.values())
        if size + link_size > limit:
            raise WriteError(f"the work is {size + link_size} bytes, which is over the limit of {limit}")
        contents = await source._output(changes.READ_FILES, (), changes.names(work.files), size) if size else b""
        links = await source._output(changes.READ_LINKS, (), changes.names(work.links), link_size) if link_size else b""
        if (len(contents), len(links)) != (size, link_size):
            raise WriteError("the work changed while it was read")
        originals = dict.fromkeys(work.settings, b"")
        for path in originals.keys() & work.removed():
            with contextlib.suppress(FileNotFoundError):
                originals[path] = await self.read(path)
        archive = await asyncio.to_thread(work.archive, contents, links, originals)
        if removed := work.removed():
            await self._store("exec xargs -0 rm -rf", self.workdir, changes.nul_separated(removed))
        await self._store("exec tar -xpof -", self.workdir, archive)
        return work.left_out

    async def _output(self, script: str, arguments: Sequence[str], stdin: bytes, limit: int) -> bytes:
        """Run a script that reads files, with the workdir as its first argument, and return all that it prints."""
        argv = ["/bin/sh", "-c", script, "sh", self.workdir, *arguments]
        process = await self._spawn(argv, stdin, {}, "/", max(limit, 2000))
        if await self._finish(process, _FILE_TIMEOUT) != 0 or process.stdout.dropped:
            reason = "there is too much of it" if process.stdout.dropped else str(process.stderr)[-300:]
            raise WriteError(f"cannot read the work in the sandbox: {reason}")
        return bytes(process.stdout)

    async def rule_out_host(self, exit_code: int = 0) -> None:
        """Raise HostError if the worker's host has failed this sandbox, now or earlier.

        `run` calls this after each command. After a background one, pass its exit code.
        """
        if not self.remote:
            self._host_fault = self._host_fault or await self._find_host_fault(exit_code)
        if self._host_fault:
            raise HostError(self._host_fault)

    async def _find_host_fault(self, exit_code: int) -> str | None:
        if host_health.all_were_signalled(self._made_at):
            return host_health.STOPPED
        if host_health.may_be_signalled(exit_code) and await host_health.signal_follows(self._made_at):
            return host_health.STOPPED
        folder = self._host_folder
        if folder and host_health.disk_is_full(folder):
            if not host_health.could_have_filled(folder, await self._bytes_written()):
                return f"the disk that holds {folder} is full or read-only"
            self._host_folder = None  # it is the policy's doing, even if its files go later
        if exit_code and self.sandbox.memory:  # with no limit, the policy may have taken the memory itself
            was_killed = exit_code == KILLED and host_health.kills_for_memory() > (self._kills_for_memory or 0)
            if was_killed or host_health.memory_is_short():
                return "the worker's host is out of memory"
        return None

    async def _finish(self, process: Process, timeout: float | None) -> int | None:
        exit_code = await _wait_or_kill(process, timeout)
        await self.rule_out_host(exit_code or 0)
        return exit_code

    def _absolute(self, path: str) -> str:
        return str(PurePosixPath(self.workdir, _encodable(path)))

    def _shell(self, script: str) -> list[str]:
        either = 'if command -v bash >/dev/null; then exec bash -c -- "$1"; else exec sh -c -- "$1"; fi'
        return ["/bin/sh", "-c", either, "sh", script]

    async def _shortened(self, script: str) -> str:
        """Return a script that fits in one argument. A longer one is written to a file, and run from there."""
        if len(data := script.encode()) <= _LONGEST_ARGUMENT:
            return script
        path = f'"${{TMPDIR:-/tmp}}/script-{os.urandom(8).hex()}"'
        await self._store(f"exec cat >{path}", "a long script", data)
        return f'eval "$(cat {path}; rm -f {path})"'

    async def _unpack(self, archive: bytes, folder: str) -> None:
        await self._store('mkdir -p "$1" && cd "$1" && exec tar -xof -', folder, archive)

    async def _store(self, script: str, target: str, data: bytes) -> None:
        process = await self._spawn_on_file(script, target, data, 2000)
        if await self._finish(process, _FILE_TIMEOUT) != 0:
            raise WriteError(f"cannot write {target} in the sandbox: {process.tail(300)}")

    async def _spawn_on_file(self, script: str, path: str, stdin: bytes, output_limit: int) -> Process:
        """Start a shell script that reads or writes `path`.

        Files are handled by a command inside, so a link can lead nowhere that the policy could not go itself.
        """
        if "\0" in path:
            return Unstarted(CANNOT_RUN, "a path cannot hold a NUL character")
        return await self._spawn(["/bin/sh", "-c", script, "sh", path], stdin, {}, "/", output_limit)


async def start_on_first_use(self: Runtime) -> None:
    """The `start` of a runtime that makes nothing in advance. Its pool need not call it."""


def has_nothing_to_destroy(runtime: Runtime) -> bool:
    """Whether a runtime that starts on first use was never used."""
    return runtime._has_nothing_to_destroy


def suggest_runtime(on_linux: str) -> str:
    """Return advice on which runtime to use instead. The local isolating runtimes need Linux."""
    return f"use --runtime {on_linux if sys.platform == 'linux' else 'modal or prime'}"


async def uninterrupted(work: Awaitable[T]) -> T:
    """Finishes `work` even if the caller is cancelled meanwhile, and then passes the cancellation on."""
    task = asyncio.ensure_future(work)
    cancelled = None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        raise cancelled from (None if task.cancelled() else task.exception())
    return task.result()


async def _wait_or_kill(process: Process, timeout: float | None) -> int | None:
    """Wait for a process, and return its exit code. After a time-out, kill it and return None."""
    try:
        async with TimeLimit(timeout):
            return await process.wait()
    except TimeoutError:
        await uninterrupted(process.kill())
        await process.wait()  # raises if it was the sandbox that had stopped answering, which is no time-out
        return None
    except asyncio.CancelledError:
        await uninterrupted(process.kill())
        raise


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()  # a model's JSON can hold a lone surrogate


def _archive(source: Path, left_out: frozenset[str], name: str = ".") -> bytes:
    def keep(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
        return None if PurePosixPath(entry.name).name in left_out else entry

    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        if name == ".":
            for child in sorted(source.iterdir()):
                archive.add(child, child.name, filter=keep)
        else:
            archive.add(source.resolve(), name)
    return buffer.getvalue()
