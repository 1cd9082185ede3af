"""Runs each sandbox as a container, on the Docker Engine of the worker's own Linux host."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from pydantic import ByteSize, Field, NonNegativeInt, PositiveInt

from envserver.workers.cache import shared_root
from envserver.workers.errors import ConfigError, SandboxError
from envserver.workers.runtimes import network, process_tree
from envserver.workers.runtimes.base import (
    FEW_CAPABILITIES,
    Network,
    Runtime,
    RuntimeConfig,
    Sandbox,
    Snapshot,
    suggest_runtime,
)
from envserver.workers.runtimes.docker import engine, supervisor
from envserver.workers.runtimes.host_python import standalone_command
from envserver.workers.runtimes.process import Process
from envserver.workers.runtimes.supervisor import program
from envserver.workers.runtimes.supervisor.client import SupervisorClient

T = TypeVar("T")

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_SMALLEST_MEMORY, _SMALLEST_DISK = 32 << 20, 1 << 20
_POLL_INTERVAL = 1.0
_threads = ThreadPoolExecutor(engine.CONNECTIONS, "docker")  # slow calls would fill the loop's own few threads


class DockerConfig(RuntimeConfig):
    image: str = "python:3.12-slim"
    """Container image. It needs /bin/sh and the basic file tools."""
    memory: ByteSize = Field(ByteSize(4 << 30), gt=0)
    """Memory for all processes together."""
    processes: PositiveInt = 1024
    """Most processes and threads at once."""
    network: Network = "proxy"
    """What can be reached: none, proxy (the worker's proxy and tools alone) or open (Docker's bridge)."""
    most_warm: NonNegativeInt = 8
    """Most sandboxes that each worker keeps started ahead of need, if rollouts have to wait for starts."""
    pull: bool = True
    """Pull an image that the Engine lacks."""
    largest_file: ByteSize = Field(ByteSize(4 << 30), gt=0)
    """Size at which a write to any one file fails."""
    disk_in_memory: bool = False
    """Enforce `disk` on any storage driver: the image is read-only, and the workdir and /tmp are kept in memory."""


class DockerRuntime(Runtime[DockerConfig]):
    """A Docker container: any image, no network but the proxy, and limits on CPU, memory, processes and disk."""

    def __init__(self, config: DockerConfig, sandbox: Sandbox) -> None:
        super().__init__(config, sandbox)
        self._name = str(self.label)
        self._in_memory = config.disk_in_memory and self.sandbox.disk is not None
        self._supervisor: SupervisorClient | None = None
        self._env: dict[str, str] = {}
        self._has_volumes = False

    @classmethod
    def check(cls, config: DockerConfig, sandbox: Sandbox) -> None:
        if sys.platform != "linux":
            raise ConfigError(f"the docker runtime needs a Linux host; {suggest_runtime('sandbox')}")
        if (sandbox.memory or config.memory) < _SMALLEST_MEMORY or (sandbox.disk or _SMALLEST_DISK) < _SMALLEST_DISK:
            raise ConfigError("a container needs at least 32MiB of memory and 1MiB of disk; a bare number counts bytes")
        trial = cls(config, sandbox)
        try:
            with _listening(trial._name):
                try:
                    trial._create()
                finally:
                    engine.remove(trial._name)
        except (SandboxError, OSError, subprocess.SubprocessError) as error:
            raise ConfigError(_with_remedy(" ".join(str(error).split()))) from None

    async def start(self) -> None:
        began = time.time()
        with _listening(self._name) as listener:
            image = await _call(self._create)
            # The workdir in memory will cover the image's, so that one's files are fetched now and put back below.
            covered = await _call(engine.archive, self._name, self.workdir) if self._in_memory else None
            await _call(engine.start, self._name)
            connection = await self._accept(listener)
        self._supervisor = SupervisorClient(connection, lambda: _call(engine.ran_out_of_memory, self._name, began))
        try:
            await self._supervisor.configure(image.user, self.workdir, str(shared_root()))
        except SandboxError:
            raise SandboxError(f"cannot make {self.workdir} for the image's user {image.user or 'root'!r}") from None
        self._env = {"PATH": _PATH, "LANG": "C.UTF-8"} | image.env
        if self._in_memory:
            self._env["HOME"] = "/tmp"
        if covered:
            await self._store('cd "$1" && exec tar -xof - --strip-components=1', self.workdir, covered)

    async def stop(self) -> None:
        client, self._supervisor = self._supervisor, None
        if client:
            await client.close()
            if await _call(engine.removes_itself, self._name):
                return
        await self.remove(self.config, self._name)

    async def _spawn(
        self, argv: Sequence[str], stdin: bytes, env: Mapping[str, str], cwd: str, output_limit: int
    ) -> Process:
        return await self._connected().spawn(argv, stdin, {**self._env, **env}, cwd, output_limit)

    async def kill_all(self) -> bool:
        return await self._connected().kill_all()

    async def snapshot(self) -> Snapshot | None:
        if self._in_memory or self._has_volumes:  # a commit leaves out whatever is mounted
            return None
        tag = f"{engine.SNAPSHOTS}:{self._name}"
        return Snapshot(tag, await _call(engine.commit, self._name), partial(self.remove, self.config, tag))

    async def reach(self, port: int) -> str:
        network.require_route(self.sandbox)
        return await self._connected().reach(port)

    async def expose(self, port: int) -> str:
        return await self._connected().expose(port)

    async def share(self, folder: Path) -> str:
        folder = folder.absolute()
        return str(folder) if folder.is_relative_to(shared_root()) else await super().share(folder)

    @classmethod
    async def existing(cls, config: DockerConfig) -> Mapping[str, str]:
        def names() -> set[str]:
            return engine.labelled() | {path.stem for path in Path(tempfile.gettempdir()).glob("envserver-*.sock")}

        return {name: name.rpartition(":")[2] for name in await _call(names) | await _call(engine.snapshots)}

    @classmethod
    async def remove(cls, config: DockerConfig, sandbox_id: str) -> None:
        if sandbox_id.startswith(f"{engine.SNAPSHOTS}:"):
            await _call(engine.remove_snapshot, sandbox_id)
        else:
            await _call(engine.remove, sandbox_id)
            _socket_path(sandbox_id).unlink(missing_ok=True)

    async def _bytes_written(self) -> int:
        return await _call(engine.bytes_written, self._name)

    def _shell(self, script: str) -> list[str]:
        return [program.BASH_OR_SH, "-c", "--", script]

    def _connected(self) -> SupervisorClient:
        if not self._supervisor:
            raise SandboxError("the sandbox has been stopped", retryable=False)
        return self._supervisor

    async def _accept(self, listener: socket.socket) -> socket.socket:
        accepting = asyncio.ensure_future(asyncio.get_running_loop().sock_accept(listener))
        try:
            while not (await asyncio.wait([accepting], timeout=_POLL_INTERVAL))[0]:
                if not await _call(engine.is_running, self._name):
                    raise SandboxError("the container ended as it started")
            return accepting.result()[0]
        finally:
            if accepting.cancel():
                await asyncio.wait([accepting])

    def _create(self) -> engine.Image:
        """Create the container, without starting it, and return its image's settings. Blocks."""
        name = self.sandbox.image or self.config.image
        image = engine.image(name, self.config.pull)
        self.workdir = self.sandbox.workdir or image.workdir.rstrip("/") or self.workdir
        self._has_volumes = image.has_volumes
        self._host_folder = None if self._in_memory else engine.storage_folder()
        if self._in_memory and shared_root().is_relative_to(self.workdir):
            raise SandboxError(f"with disk-in-memory, the workdir cannot hold {shared_root()}", retryable=False)
        settings = {
            "Image": self.origin.place if self.origin else name,
            "Entrypoint": standalone_command(shared_root(), process_tree, program, supervisor),
            "User": "0:0",
            "WorkingDir": "/",
            "Hostname": "sandbox",
            # Skipping the Engine's network set-up halves a start, but leaves /etc/hosts for us to write.
            "NetworkDisabled": self.sandbox.network != "open" and not self._in_memory,
            "Env": ["LD_PRELOAD=", "LC_ALL=C"],  # for the supervisor alone
            "Healthcheck": {"Test": ["NONE"]},
            "HostConfig": self._confinement() | self._limits(),
        }
        if ignored := [warning for warning in engine.create(self._name, settings) if "discarded" in warning]:
            raise SandboxError(f"Docker cannot enforce a limit: {ignored[0]}", retryable=False)
        return image

    def _confinement(self) -> dict[str, Any]:
        mounts = {str(shared_root()): shared_root(), supervisor.SOCKET_PATH: _socket_path(self._name)}
        return {
            "Mounts": [
                {"Type": "bind", "Source": str(source), "Target": target, "ReadOnly": True}
                for target, source in mounts.items()
            ],
            "NetworkMode": "bridge" if self.sandbox.network == "open" else "none",
            **({} if self.sandbox.usual_capabilities else {"CapDrop": ["ALL"], "CapAdd": FEW_CAPABILITIES}),
            "SecurityOpt": ["no-new-privileges"],
            "AutoRemove": True,
            "Init": False,
            "LogConfig": {"Type": "none"},
        }

    def _limits(self) -> dict[str, Any]:
        disk = int(self.sandbox.disk or 0)
        memory = (self.sandbox.memory or self.config.memory) + (disk if self._in_memory else 0)
        largest = int(self.config.largest_file)
        limits: dict[str, Any] = {
            "Memory": memory,
            "MemorySwap": memory,
            "NanoCpus": round((self.sandbox.cpus or 0) * 1e9),
            "PidsLimit": self.sandbox.processes,
            "Ulimits": [{"Name": "fsize", "Soft": largest, "Hard": largest}, {"Name": "core", "Soft": 0, "Hard": 0}],
        }
        if not self._in_memory:
            return limits | ({"StorageOpt": {"size": str(disk)}} if disk else {})
        sizes = {"/tmp": disk // 4, str(PurePosixPath(self.workdir)): disk * 5 // 8}
        folders = {path: f"exec,mode=1777,size={size}" for path, size in sizes.items()}
        return limits | {"ReadonlyRootfs": True, "Tmpfs": folders, "ShmSize": disk // 8}


def _with_remedy(problem: str) -> str:
    if "storage-opt" in problem.lower():
        return f"{problem}; this storage driver cannot limit a disk, but --runtime.disk-in-memory can"
    if "bind source path does not exist" in problem:
        return f"{problem}; the Engine must see {shared_root()} and {tempfile.gettempdir()} at the same paths"
    return problem


def _socket_path(name: str) -> Path:
    return Path(tempfile.gettempdir(), f"{name}.sock")


@contextlib.contextmanager
def _listening(name: str) -> Iterator[socket.socket]:
    """Listen on the socket that a container's supervisor connects to, once, before any command runs."""
    path = _socket_path(name)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        folder = os.open(path.parent, os.O_PATH)
        try:
            listener.bind(f"/proc/self/fd/{folder}/{path.name}")  # an address holds only 107 bytes
        finally:
            os.close(folder)
        try:
            path.chmod(0o600)
            listener.listen(1)
            listener.setblocking(False)
            yield listener
        finally:
            path.unlink(missing_ok=True)


async def _call(function: Callable[..., T], *arguments: object) -> T:
    return await asyncio.get_running_loop().run_in_executor(_threads, function, *arguments)
