"""Runs commands as the worker's own user, in a temporary folder. This is no isolation: see `sandbox` and `docker`."""

import asyncio
import errno
import os
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from envserver.workers.errors import ConfigError, HostError, SandboxError
from envserver.workers.runtimes import host_health, network
from envserver.workers.runtimes.base import (
    READ_LIMIT,
    Runtime,
    RuntimeConfig,
    Sandbox,
    WriteError,
    start_on_first_use,
    suggest_runtime,
)
from envserver.workers.runtimes.pipes import Pipes, when_ended
from envserver.workers.runtimes.process import CANNOT_RUN, NOT_FOUND, Process, Unstarted
from envserver.workers.runtimes.process_tree import MARK
from envserver.workers.runtimes.subprocess import cleanup

_INHERITED = ("PATH", "LANG", "LC_ALL", "TZ", "USER", "LOGNAME")
_HOST_EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN)


class SubprocessConfig(RuntimeConfig):
    pass_env: tuple[str, ...] = ()
    """Names of the worker's environment variables that commands get, besides PATH, the locale and the user's name."""


class SubprocessRuntime(Runtime[SubprocessConfig]):
    """Commands run on the host in a temporary folder, with no isolation."""

    isolates = False

    def __init__(self, config: SubprocessConfig, sandbox: Sandbox) -> None:
        super().__init__(config, sandbox)
        self._root = f"{tempfile.gettempdir()}/{self.label}"
        self.workdir = f"{self._root}/work"
        self._has_folders = False
        self._making_folders = threading.Lock()  # a taskset may read `workdir` in its own threads
        self._env: dict[str, str] = {}
        self._commands = 0
        self._bystanders: cleanup.Processes = frozenset()
        self._running: set[_Child] = set()
        self._pipes: set[Pipes] = set()
        self._stopped = False

    @property
    def workdir(self) -> str:
        self._ensure_folders()
        return self._workdir

    @workdir.setter
    def workdir(self, path: str) -> None:
        self._workdir = path

    @classmethod
    def check(cls, config: SubprocessConfig, sandbox: Sandbox) -> None:
        if sandbox.image:
            raise ConfigError(
                f"the subprocess runtime cannot run the image {sandbox.image!r}; {suggest_runtime('docker')}"
            )
        asked = [name for name in ("workdir", "cpus", "memory", "processes", "disk") if getattr(sandbox, name)]
        if sandbox.network not in (None, "open"):
            asked.append("network")
        if asked:
            raise ConfigError(
                f"the subprocess runtime cannot set {', '.join(asked)}; {suggest_runtime('sandbox or docker')}"
            )
        if not shutil.which("bash"):
            raise ConfigError("the subprocess runtime needs bash on PATH")

    start = start_on_first_use

    @property
    def _has_nothing_to_destroy(self) -> bool:
        return not self._has_folders and type(self).stop is SubprocessRuntime.stop

    async def stop(self) -> None:
        with self._making_folders:
            self._stopped = True
        if not self._has_folders:
            return
        await asyncio.gather(*(child.kill() for child in self._running))
        for pipes in list(self._pipes):
            pipes.close()
        await asyncio.to_thread(cleanup.remove, Path(self._root), self._bystanders)

    async def kill_all(self) -> bool:
        await asyncio.gather(*(child.kill() for child in self._running))
        await asyncio.to_thread(cleanup.kill, f"{self._root}/", self._bystanders)
        return not await asyncio.to_thread(cleanup.any_alive, f"{self._root}/", self._bystanders)

    async def _bytes_written(self) -> int:
        return await asyncio.to_thread(host_health.bytes_in, self._root)

    async def _spawn(
        self, argv: Sequence[str], stdin: bytes, env: Mapping[str, str], cwd: str, output_limit: int
    ) -> Process:
        if self._stopped:
            raise SandboxError("the sandbox has been stopped", retryable=False)
        self._ensure_folders()
        self._commands += 1
        child = _Child(output_limit, f"{self._root}/{self._commands}/", self._bystanders)
        try:
            pipes = Pipes(child, stdin, self._pipes.discard)
            self._pipes.add(pipes)
            child.start(argv, {**self._env, **env}, cwd, pipes, self._running.discard)
        except OSError as error:
            if error.errno in _HOST_EXHAUSTED:
                raise SandboxError(f"cannot start a process: {error}") from None
            return Unstarted(NOT_FOUND if error.errno == errno.ENOENT else CANNOT_RUN, str(error))
        self._running.add(child)
        return child

    def _ensure_folders(self) -> None:
        """Make the folders at their first use: a harness that only calls the model needs none."""
        with self._making_folders:
            if not (self._has_folders or self._stopped):
                self._make_folders()

    def _make_folders(self) -> None:
        self._host_folder = tempfile.gettempdir()
        self._env = {name: os.environ[name] for name in (*_INHERITED, *self.config.pass_env) if name in os.environ}
        self._env |= {"HOME": f"{self._root}/home", "TMPDIR": f"{self._root}/tmp"}
        try:
            cleanup.remove_after_this_process(f"{self._host_folder}/{self.label.owner}")
            self._bystanders = cleanup.bystanders()
            Path(self._root).mkdir(mode=0o700)
            self._has_folders = True
            for folder in (self._workdir, self._env["HOME"], self._env["TMPDIR"]):
                Path(folder).mkdir(mode=0o700)
        except OSError as error:
            self._host_fault = f"cannot make a temporary folder: {error}"
            raise HostError(self._host_fault) from None

    async def expose(self, port: int) -> str:
        return network.loopback_url(port)

    async def reach(self, port: int) -> str:
        return network.loopback_url(port)

    @classmethod
    async def existing(cls, config: SubprocessConfig) -> Mapping[str, str]:
        folders = await asyncio.to_thread(cleanup.folders, Path(tempfile.gettempdir()))
        return {str(folder): folder.name for folder in folders}

    @classmethod
    async def remove(cls, config: SubprocessConfig, sandbox_id: str) -> None:
        await asyncio.to_thread(cleanup.remove, Path(sandbox_id))

    async def read(self, path: str, limit: int = READ_LIMIT) -> bytes:
        if (own := self._resolve_inside(path)) is None:
            raise FileNotFoundError(f"{path!r} is outside the sandbox's folder")
        return await super().read(own, limit)

    async def share(self, folder: Path) -> str:
        return str(folder.absolute())

    def _shell(self, script: str) -> list[str]:
        return ["bash", "-c", "--", script]

    async def write(self, path: str, data: bytes | str) -> None:
        await super().write(self._writable(path), data)

    async def _unpack(self, archive: bytes, folder: str) -> None:
        await super()._unpack(archive, self._writable(folder))

    def _writable(self, path: str) -> str:
        if (own := self._resolve_inside(path)) is None:
            raise WriteError(f"{path!r} is outside the sandbox's folder")
        return own

    def _resolve_inside(self, path: str) -> str | None:
        """Return the path with its links followed, or None if that is outside the sandbox's folder."""
        try:
            real = Path(os.path.realpath(self._absolute(path)))
        except ValueError:
            return None
        root = Path(self._root)
        return str(real) if real.is_relative_to(root.parent.resolve() / root.name) else None


class _Child(Process):
    def __init__(self, output_limit: int, mark: str, bystanders: cleanup.Processes) -> None:
        super().__init__(output_limit)
        self._mark = mark
        self._bystanders = bystanders
        self._ended = asyncio.Event()

    def start(
        self, argv: Sequence[str], env: dict[str, str], cwd: str, pipes: Pipes, on_end: Callable[["_Child"], None]
    ) -> None:
        stdin, stdout, stderr = pipes.child_ends
        env[MARK] = self._mark
        try:
            # Popen uses vfork. The event loop's own way forks, which takes longer the larger the worker is.
            self._popen = subprocess.Popen(
                argv, stdin=stdin, stdout=stdout, stderr=stderr, env=env, cwd=cwd, start_new_session=True
            )
        finally:
            pipes.handed_over()

        def ended() -> None:
            self._popen.wait()
            pipes.drain()
            self._ended.set()
            on_end(self)

        when_ended(self._popen, ended)

    async def wait(self) -> int:
        await self._ended.wait()
        code = self._popen.returncode
        return code if code >= 0 else 128 - code

    async def kill(self) -> None:
        running = self._popen.returncode is None  # once it has been waited for, its number may be another's
        await asyncio.to_thread(cleanup.kill, self._mark, self._bystanders, self._popen.pid if running else None)
        await self._ended.wait()
