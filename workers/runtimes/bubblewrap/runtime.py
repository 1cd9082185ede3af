"""Runs the `sandbox` runtime's commands in Linux namespaces, where they see only the host's programs."""

import asyncio
import contextlib
import functools
import os
import secrets
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from pydantic import ByteSize, DirectoryPath, Field, NonNegativeInt, PositiveInt

from envserver.workers.cache import shared_root
from envserver.workers.errors import ConfigError, SandboxError
from envserver.workers.runtimes.base import Network, RuntimeConfig, Sandbox, Snapshot, suggest_runtime
from envserver.workers.runtimes.bubblewrap import host, layout
from envserver.workers.runtimes.bubblewrap.launch import Plan, can_fork, launch
from envserver.workers.runtimes.host_python import BASE_PYTHON
from envserver.workers.runtimes.process import Process
from envserver.workers.runtimes.supervisor.child import ChildRuntime
from envserver.workers.runtimes.supervisor.client import memory_file

_UNUSED_USERS = range(0x7000_0000, 0x7FFE_0000)
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# All that the sandbox's user owns on the private file system, less the folders on which others are mounted.
_PACK = """set -o pipefail
find . -xdev -mindepth 1 -user "$(id -u)" ! -type s -printf '%D %p\\0' | sed -zn "s/^$(stat -c %d .) //p" |
    tar --create --format=posix --sparse --null --no-recursion --files-from=-"""
_UNPACK = "tar --extract --preserve-permissions --no-same-owner --delay-directory-restore"


class BubblewrapConfig(RuntimeConfig):
    memory: ByteSize = Field(ByteSize(2 << 30), gt=0)
    """Memory for all processes together."""
    processes: PositiveInt = 512
    """Most processes and threads at once."""
    disk: ByteSize = Field(ByteSize(1 << 30), gt=0)
    """Room for written files, which are kept in memory."""
    network: Network = "proxy"
    """What can be reached: none, proxy (the worker's proxy and tools alone) or open (the host's network)."""
    most_warm: NonNegativeInt = 8
    """Most sandboxes that each worker keeps started ahead of need, if rollouts have to wait for starts."""
    read_only: tuple[DirectoryPath, ...] = ()
    """More host folders that every sandbox can read, at the same paths."""


class BubblewrapRuntime(ChildRuntime[BubblewrapConfig]):
    """A bubblewrap sandbox: no network, a private file system, and limits on memory, processes and disk."""

    def __init__(self, config: BubblewrapConfig, sandbox: Sandbox) -> None:
        super().__init__(config, sandbox)
        self._read_only = tuple(folder.absolute() for folder in config.read_only)

    @classmethod
    def check(cls, config: BubblewrapConfig, sandbox: Sandbox) -> None:
        if sandbox.image:
            raise ConfigError(
                f"the sandbox runtime cannot run the image {sandbox.image!r}; {suggest_runtime('docker')}"
            )
        if problem := host.problem():
            raise ConfigError(f"the sandbox runtime cannot work here: {problem}; or {suggest_runtime('docker')}")
        if any(size and size < host.SMALLEST_LIMIT for size in (sandbox.disk, sandbox.memory)):
            raise ConfigError("a sandbox's memory and disk are at least 1MiB; a bare number counts bytes")
        for folder in (*map(Path, ("/etc", "/proc", "/dev", "/usr")), *layout.mounted(config.read_only)):
            if sandbox.workdir and Path(sandbox.workdir).is_relative_to(folder):
                raise ConfigError(
                    f"workdir {sandbox.workdir} is read-only in the sandbox runtime; use --runtime docker"
                )
        can_fork()  # now, so that no start blocks on it

    async def start(self) -> None:
        # The kernel counts processes by user, and never limits root's.
        user = secrets.choice(_UNUSED_USERS) if host.is_root() else None
        disk, open_network = int(self.sandbox.disk or self.config.disk), self.sandbox.network == "open"
        with self._connect() as connection:
            self._child = await launch(Plan(self.workdir, disk, open_network, self._read_only, user), connection)
        await self._configure("bubblewrap", user, [self.workdir, layout.HOME])
        if self.origin:
            with Path(self.origin.place).open("rb") as archive:
                await self._run_tar(_UNPACK, stdin=archive.fileno())

    async def _spawn(
        self, argv: Sequence[str], stdin: bytes, env: Mapping[str, str], cwd: str, output_limit: int
    ) -> Process:
        path = f"{BASE_PYTHON.parent}:{_SYSTEM_PATH}"
        variables = {"PATH": path, "HOME": layout.HOME, "USER": "sandbox", "SHELL": layout.SHELL, "LANG": "C.UTF-8"}
        return await self._connected().spawn(argv, stdin, {**variables, **env}, cwd, output_limit)

    async def snapshot(self) -> Snapshot:
        """Pack the files into a temporary file that has no name, and so cannot outlive the worker."""
        with contextlib.ExitStack() as stack:
            archive = stack.enter_context(tempfile.TemporaryFile())
            await self._run_tar(_PACK, stdout=archive.fileno())
            close = functools.partial(asyncio.to_thread, stack.pop_all().close)
        return Snapshot(f"/proc/self/fd/{archive.fileno()}", os.fstat(archive.fileno()).st_size, close)

    async def _run_tar(self, script: str, stdin: int | None = None, stdout: int | None = None) -> None:
        with memory_file(b"") as log:
            streams = [stdin or log, stdout or log, log]
            if await self._connected().run_on_files(self._shell(script), {"PATH": _SYSTEM_PATH}, streams):
                raise SandboxError(f"cannot copy a snapshot: {os.pread(log, 500, 0).decode(errors='replace')}")

    async def share(self, folder: Path) -> str:
        folder = folder.absolute()
        if folder.is_relative_to(shared_root()):
            await asyncio.to_thread(_make_readable, folder)
            return str(folder)
        # A prefix such as /usr is not mounted itself, but its bin, lib and the like are.
        if any(folder.is_relative_to(seen) or folder / "lib" == seen for seen in layout.mounted(self._read_only)):
            return str(folder)
        return await super().share(folder)

    def _shell(self, script: str) -> list[str]:
        return ["bash", "-c", "--", script]


@functools.cache
def _make_readable(folder: Path) -> None:
    """Let every user read a shared folder, since a root worker's commands run as another user."""
    if host.is_root():
        parents = [parent for parent in folder.parents if parent.is_relative_to(shared_root())]
        subprocess.run(["chmod", "-R", "a+rX", folder], check=False, capture_output=True)
        subprocess.run(["chmod", "a+rX", folder, *parents], check=False, capture_output=True)
