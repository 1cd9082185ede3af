"""Installs an agent once per host, with no root, as a folder that works wherever it is mounted or copied."""

import asyncio
import contextlib
import fcntl
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

import structlog

from envserver.workers.errors import ConfigError
from envserver.workers.plugins import missing_extra
from envserver.workers.runtimes.base import uninterrupted
from envserver.workers.runtimes.host_python import shared_libraries
from envserver.workers.runtimes.shared_folder import shared_root

log = structlog.get_logger()

PACKAGES = "packages"
PYTHON = "python/bin/python3"
LIBRARIES = "python/lib"

_DESCRIBE = "import json, os, sys; print(json.dumps([sys.executable, os.__file__, sys.version, sys.version_info[:2]]))"
_GLIBC = re.compile(r"ld-|lib(c|m|dl|rt|util|pthread|resolv)\.so")  # must match the image's own loader
_NOT_COPIED = shutil.ignore_patterns("site-packages", "dist-packages", "test", "idlelib", "config-*", "*.opt-?.pyc")


@dataclass(frozen=True)
class Interpreter:
    program: Path
    stdlib: Path
    build: str
    version: tuple[int, ...]

    @classmethod
    async def at(cls, program: str) -> "Interpreter":
        answer = await _run(f"{program} is not a Python that runs", [program, "-IS", "-c", _DESCRIBE])
        executable, module, build, version = json.loads(answer.splitlines()[-1])
        return cls(Path(executable).resolve(), Path(module).parent, build, tuple(version))


async def install(name: str, pins: Path, python: Interpreter | None = None) -> Path:
    """A folder with exactly the wheels in `pins`, and a copy of `python`, since an image may have none."""
    recipe = await asyncio.to_thread(pins.read_text) + (python.build if python else "")
    folder = shared_root() / "agents" / f"{name}-{hashlib.sha256(recipe.encode()).hexdigest()[:12]}"
    if folder.exists():
        return folder
    try:
        async with _lock(folder.with_suffix(".lock")) as lock:
            if not folder.exists():
                log.info("installing an agent, which happens once", agent=name, folder=str(folder))
                await _build(folder, pins, python, lock)
    except OSError as error:
        raise ConfigError(f"cannot install {name} in {folder.parent}: {error}") from None
    return folder


async def _build(folder: Path, pins: Path, python: Interpreter | None, lock: int) -> None:
    try:
        from uv import find_uv_bin
    except ImportError:
        raise missing_extra("installing an agent", "agents") from None
    draft = folder.with_suffix(".partial")
    await uninterrupted(asyncio.to_thread(shutil.rmtree, draft, ignore_errors=True))
    command = [find_uv_bin(), "pip", "install", "--quiet", "--no-deps", "--only-binary=:all:", "--link-mode=copy"]
    command += ["--target", str(draft / PACKAGES), "--requirements", str(pins), "--no-python-downloads"]
    command += ["--python", str(python.program), "--compile-bytecode"] if python else ["--python", sys.executable]
    await _run(f"cannot install {pins.stem}", command, lock)
    if python:
        await uninterrupted(asyncio.to_thread(_copy, python, draft))
    draft.rename(folder)


def _copy(python: Interpreter, folder: Path) -> None:
    stdlib = folder / LIBRARIES / python.stdlib.name
    shutil.copytree(python.stdlib, stdlib, ignore=_NOT_COPIED)
    (folder / PYTHON).parent.mkdir()
    shutil.copy(python.program, folder / PYTHON)
    extensions = [path for path in python.stdlib.glob("lib-dynload/*.so") if not path.name.startswith("_tkinter")]
    for library in shared_libraries([python.program, *extensions]):
        if not _GLIBC.match(library.name):
            shutil.copy(library, folder / LIBRARIES)


@contextlib.asynccontextmanager
async def _lock(path: Path) -> AsyncIterator[int]:
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_CREAT | os.O_RDWR, 0o600)
    try:
        while True:  # polled, because a thread that waits for it cannot be cancelled
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            await asyncio.sleep(0.1)
        yield descriptor
    finally:
        os.close(descriptor)


async def _run(failure: str, command: list[str], *locks: int) -> str:
    """The child holds `locks` too, so that nobody builds beside it if this worker is killed."""
    try:
        child = await asyncio.create_subprocess_exec(
            *command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, pass_fds=locks
        )
    except OSError as error:
        raise ConfigError(f"{failure}: {error.strerror}") from None
    try:
        output = (await child.communicate())[0].decode(errors="replace")
    finally:
        if child.returncode is None:
            child.kill()
    if child.returncode:
        raise ConfigError(f"{failure}: {' '.join(output.split())[-600:]}")
    return output
