"""Runs each sandbox as an Apptainer container, as an ordinary user, such as on a Slurm node."""

import asyncio
import functools
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pydantic import ByteSize, DirectoryPath, Field, NonNegativeInt, PositiveInt

from envserver.workers.cache import shared_root
from envserver.workers.errors import ConfigError, SandboxError
from envserver.workers.runtimes import process_tree
from envserver.workers.runtimes.apptainer import images, supervisor
from envserver.workers.runtimes.base import Network, RuntimeConfig, Sandbox, Snapshot, suggest_runtime
from envserver.workers.runtimes.blocking import run_blocking
from envserver.workers.runtimes.bubblewrap import host
from envserver.workers.runtimes.host_python import standalone_command
from envserver.workers.runtimes.process import Process
from envserver.workers.runtimes.supervisor import linux, program, seccomp
from envserver.workers.runtimes.supervisor.child import ChildRuntime, Program

_ISOLATION = """--userns --fakeroot --ignore-fakeroot-command --ignore-subuid --containall --no-init --no-eval
--no-mount home,tmp,cwd,sys,hostfs,bind-paths --hostname sandbox --cwd /"""
_SNAPSHOT = ".snapshot"
_threads = ThreadPoolExecutor(16, "apptainer")  # a conversion takes minutes, and would fill the loop's own few threads


class ApptainerConfig(RuntimeConfig):
    image: str = "python:3.12-slim"
    """A Docker reference, a SIF file or a folder. It needs /bin/sh and the basic file tools."""
    memory: ByteSize = Field(ByteSize(4 << 30), gt=0)
    """Memory for all processes together."""
    processes: PositiveInt = 1024
    """Most processes and threads at once."""
    network: Network = "proxy"
    """What can be reached: none, proxy (the worker's proxy and tools alone) or open (the host's network)."""
    most_warm: NonNegativeInt = 8
    """Most sandboxes that each worker keeps started ahead of need, if rollouts have to wait for starts."""
    sif_folder: DirectoryPath | None = None
    """Where to look first for a Docker reference, under the name that `apptainer pull` gives it."""
    pull: bool = True
    """Fetch a Docker reference that has no SIF file."""
    scratch: DirectoryPath | None = None
    """A folder on a local disk for the sandboxes' writable layers. By default, the temporary folder."""

    @property
    def layers(self) -> Path:
        return (self.scratch or Path(tempfile.gettempdir())).resolve() / f"envserver-apptainer-{os.getuid()}"


class ApptainerRuntime(ChildRuntime[ApptainerConfig]):
    """An Apptainer container: any image, with no daemon and no root, and limits on memory and processes."""

    @classmethod
    def check(cls, config: ApptainerConfig, sandbox: Sandbox) -> None:
        if sys.platform != "linux" or platform.machine() not in seccomp.MACHINES:
            raise ConfigError(f"the apptainer runtime needs Linux on x86_64 or aarch64; {suggest_runtime('docker')}")
        if host.is_root():  # commands would be the host's root to the kernel's own files
            raise ConfigError("the apptainer runtime does not isolate root; run the worker as an ordinary user")
        if not shutil.which("apptainer"):
            raise ConfigError("apptainer is not on PATH; load its module, or install version 1.4 or later")
        if sandbox.disk:
            raise ConfigError("the apptainer runtime cannot limit a disk; use --runtime docker")
        if host.kernel_version() < [5, 14]:
            raise ConfigError("the apptainer runtime needs Linux 5.14, to mount a layer and to limit processes")

        async def try_out() -> None:
            trial = cls(config, sandbox)
            try:
                await trial.start()
            finally:
                await trial.stop()

        try:
            run_blocking(try_out())
        except (SandboxError, OSError) as error:
            remedy = "; --runtime.scratch must be on a local disk" if "mount overlay" in str(error) else ""
            raise ConfigError(f"{' '.join(str(error).split())}{remedy}") from None

    async def start(self) -> None:
        argv = await asyncio.get_running_loop().run_in_executor(_threads, self._prepare)
        # Apptainer reads its own options from variables too, and passes APPTAINERENV_* on.
        with self._connect() as connection:
            self._child = Program(argv, {"PATH": os.environ["PATH"], "HOME": str(self._layer)}, connection)
        await self._configure("Apptainer")

    async def stop(self) -> None:
        await super().stop()
        await self.remove(self.config, str(self._layer))

    async def snapshot(self) -> Snapshot:
        """Keep the writable layer, which later sandboxes mount read-only beneath their own."""
        await super().stop()
        kept = self._layer.rename(f"{self._layer}{_SNAPSHOT}")
        size = await asyncio.to_thread(_disk_use, kept)
        return Snapshot(str(kept), size, functools.partial(self.remove, self.config, str(kept)))

    async def _spawn(
        self, argv: Sequence[str], stdin: bytes, env: Mapping[str, str], cwd: str, output_limit: int
    ) -> Process:
        return await self._connected().spawn(argv, stdin, env, cwd, output_limit)

    async def share(self, folder: Path) -> str:
        folder = folder.absolute()
        return str(folder) if folder.is_relative_to(shared_root()) else await super().share(folder)

    @classmethod
    async def existing(cls, config: ApptainerConfig) -> Mapping[str, str]:
        layers = await asyncio.to_thread(lambda: list(config.layers.glob("envserver-*")))
        return {str(layer): layer.name.removesuffix(_SNAPSHOT) for layer in layers}

    @classmethod
    async def remove(cls, config: ApptainerConfig, sandbox_id: str) -> None:
        await asyncio.get_running_loop().run_in_executor(_threads, _remove_folder, Path(sandbox_id))

    async def _bytes_written(self) -> int:
        return await asyncio.to_thread(_disk_use, self._layer)

    @property
    def _layer(self) -> Path:
        return self.config.layers / str(self.label)

    def _shell(self, script: str) -> list[str]:
        return [program.BASH_OR_SH, "-c", "--", script]

    def _prepare(self) -> list[str]:
        """Convert the image if need be, make the layer's folder, and return Apptainer's command. Blocks."""
        config, shared = self.config, shared_root()
        image = images.prepare(self.sandbox.image or config.image, config.sif_folder, config.pull)
        self.workdir = self.sandbox.workdir or image.workdir.rstrip("/") or self.workdir
        config.layers.mkdir(mode=0o700, exist_ok=True)
        if config.layers.lstat().st_uid != os.getuid():
            raise SandboxError(f"{config.layers} belongs to another user; set --runtime.scratch", retryable=False)
        self._layer.mkdir()
        self._host_folder = str(config.layers)
        binds = [f"{shared}:{shared}:ro", f"{image.root}:{supervisor.IMAGE}:ro", f"{self._layer}:{supervisor.LAYER}"]
        if self.origin:
            binds.append(f"{self.origin.place}:{supervisor.ORIGIN}:ro")
        argv = ["apptainer", "--silent", "exec", *_ISOLATION.split(), *(f"--bind={bind}" for bind in binds)]
        argv += [] if self.sandbox.network == "open" else ["--net", "--network=none"]
        python = standalone_command(shared, process_tree, program, linux, supervisor)
        return [*argv, str(image.root), *python, str(shared), self.workdir]


def _disk_use(folder: Path) -> int:
    report = subprocess.run(["du", "-sk", folder], capture_output=True, text=True).stdout
    return int(report.partition("\t")[0] or 0) << 10


def _remove_folder(folder: Path) -> None:
    """Remove a layer, whatever modes and depth commands gave its folders."""
    if folder.exists():
        script = 'chmod -R u+rwX "$1"; exec rm -rf "$1"'
        complaint = subprocess.run(["sh", "-c", script, "sh", folder], capture_output=True).stderr
        if folder.exists():
            raise SandboxError(f"cannot remove {folder}: {complaint.decode(errors='replace')[-200:]}")
