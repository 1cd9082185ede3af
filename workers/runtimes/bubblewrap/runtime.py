"""Runs the `sandbox` runtime's commands in Linux namespaces, where they see only the host's programs."""

import asyncio
import contextlib
import functools
import math
import os
import platform
import random
import secrets
import socket
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from pydantic import ByteSize, DirectoryPath, Field, PositiveInt

from envserver.workers.cache import shared_root
from envserver.workers.errors import ConfigError, SandboxError
from envserver.workers.runtimes import network, process_tree
from envserver.workers.runtimes.base import Network, Runtime, RuntimeConfig, Sandbox, suggest_runtime
from envserver.workers.runtimes.bubblewrap import host, layout, seccomp
from envserver.workers.runtimes.host_python import BASE_PYTHON, as_bytecode
from envserver.workers.runtimes.pipes import when_ended
from envserver.workers.runtimes.process import Process
from envserver.workers.runtimes.supervisor import program
from envserver.workers.runtimes.supervisor.client import SupervisorClient, memory_file

_UNUSED_USERS = range(0x7000_0000, 0x7FFE_0000)
_STOP_TIMEOUT = 30.0


class BubblewrapConfig(RuntimeConfig):
    memory: ByteSize = Field(ByteSize(2 << 30), gt=0)
    """Memory for all processes together."""
    processes: PositiveInt = 512
    """Most processes and threads at once."""
    disk: ByteSize = Field(ByteSize(1 << 30), gt=0)
    """Room for written files, which are kept in memory."""
    network: Network = "proxy"
    """What can be reached: none, proxy (the worker's proxy and tools alone) or open (the host's network)."""
    read_only: tuple[DirectoryPath, ...] = ()
    """More host folders that every sandbox can read, at the same paths."""


class BubblewrapRuntime(Runtime[BubblewrapConfig]):
    """A bubblewrap sandbox: no network, a private file system, and limits on memory, processes and disk."""

    def __init__(self, config: BubblewrapConfig, sandbox: Sandbox) -> None:
        super().__init__(config, sandbox)
        self._read_only = tuple(folder.absolute() for folder in config.read_only)
        self._supervisor: SupervisorClient | None = None
        self._bwrap: subprocess.Popen[bytes] | None = None
        self._ended = asyncio.Event()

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

    async def start(self) -> None:
        # The kernel counts processes by user, and never limits root's.
        user = secrets.choice(_UNUSED_USERS) if host.is_root() else None
        await asyncio.to_thread(shared_root().mkdir, parents=True, exist_ok=True)
        self._bwrap = bwrap = self._launch(user)
        when_ended(bwrap, self._ended.set)
        cores = sorted(os.sched_getaffinity(0))
        cores = random.SystemRandom().sample(cores, min(len(cores), math.ceil(self.sandbox.cpus or len(cores))))
        memory, processes = int(self.sandbox.memory or self.config.memory), self.sandbox.processes
        folders = [self.workdir, layout.HOME]
        try:
            await self._connected().configure(user, folders, memory, processes, cores, _seccomp_program())
        except SandboxError:
            await self._ended.wait()
            complaint = (await asyncio.to_thread(bwrap.communicate))[1].decode(errors="replace").strip()
            raise SandboxError(f"bubblewrap did not start: {complaint[-500:]}") from None

    async def stop(self) -> None:
        supervisor, self._supervisor = self._supervisor, None
        if supervisor:
            await supervisor.close()
        if self._bwrap:
            try:
                async with asyncio.timeout(_STOP_TIMEOUT):
                    await self._ended.wait()
            except TimeoutError:
                self._bwrap.kill()
                await self._ended.wait()
            with self._bwrap:  # closes its pipe, and collects its exit status
                pass

    async def _spawn(
        self, argv: Sequence[str], stdin: bytes, env: Mapping[str, str], cwd: str, output_limit: int
    ) -> Process:
        path = f"{BASE_PYTHON.parent}:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        variables = {"PATH": path, "HOME": layout.HOME, "USER": "sandbox", "LANG": "C.UTF-8", **env}
        return await self._connected().spawn(argv, stdin, variables, cwd, output_limit)

    async def kill_all(self) -> bool:
        return await self._connected().kill_all()

    async def reach(self, port: int) -> str:
        network.require_route(self.sandbox)
        return network.loopback_url(port) if self.sandbox.network == "open" else await self._connected().reach(port)

    async def expose(self, port: int) -> str:
        return network.loopback_url(port) if self.sandbox.network == "open" else await self._connected().expose(port)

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

    def _connected(self) -> SupervisorClient:
        if not self._supervisor:
            raise SandboxError("the sandbox has been stopped", retryable=False)
        return self._supervisor

    def _launch(self, user: int | None) -> "subprocess.Popen[bytes]":
        uid, gid = (user, user) if user else (os.getuid(), os.getgid())
        open_network = self.sandbox.network == "open"
        contents = {
            layout.SUPERVISOR: as_bytecode(process_tree, program),
            "/etc/passwd": f"sandbox:x:{uid}:{gid}::{layout.HOME}:/bin/bash\n".encode(),
            "/etc/group": f"sandbox:x:{gid}:\n".encode(),
        }
        if not open_network:
            contents["/etc/hosts"] = b"127.0.0.1 localhost sandbox\n"
        own_end, its_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._supervisor = SupervisorClient(own_end)
        with its_end, contextlib.ExitStack() as stack:
            files = {path: stack.enter_context(memory_file(data)) for path, data in contents.items()}
            disk = self.sandbox.disk or self.config.disk
            argv = [*host.command(), *([] if open_network else ["--unshare-net"])]
            argv += layout.arguments(self.workdir, disk, open_network, self._read_only, files)
            return subprocess.Popen(
                [*argv, str(BASE_PYTHON), "-IS", layout.SUPERVISOR],
                stdin=its_end.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                pass_fds=tuple(files.values()),
                env={},
                start_new_session=True,
            )


@functools.cache
def _seccomp_program() -> bytes:
    return seccomp.program(platform.machine())


@functools.cache
def _make_readable(folder: Path) -> None:
    """Let every user read a shared folder, since a root worker's commands run as another user."""
    if host.is_root():
        parents = [parent for parent in folder.parents if parent.is_relative_to(shared_root())]
        subprocess.run(["chmod", "-R", "a+rX", folder], check=False, capture_output=True)
        subprocess.run(["chmod", "a+rX", folder, *parents], check=False, capture_output=True)
