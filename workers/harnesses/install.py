"""Installs an agent once per host, with no root, as a folder that works wherever it is mounted or copied."""

import asyncio
import contextlib
import hashlib
import subprocess
import sys
import threading
from pathlib import Path

import structlog

from envserver.workers.cache import build_once, shared_root
from envserver.workers.errors import ConfigError
from envserver.workers.plugins import missing_extra
from envserver.workers.runtimes import host_python
from envserver.workers.runtimes.host_python import Interpreter

log = structlog.get_logger()

# Paths inside an installed agent's folder.
PACKAGES = "packages"
PYTHON = f"python/{host_python.PROGRAM}"
LIBRARIES = f"python/{host_python.LIBRARIES}"


async def install(name: str, pins: Path, python: Interpreter | None = None) -> Path:
    """Return a folder with exactly the wheels in `pins`, and with a copy of `python`, since an image may have none."""
    recipe = await asyncio.to_thread(pins.read_text) + (python.build if python else "")
    folder = shared_root() / "agents" / f"{name}-{hashlib.sha256(recipe.encode()).hexdigest()[:12]}"
    cancelled = threading.Event()

    def build(draft: Path) -> None:
        log.info("installing an agent, which happens once", agent=name, folder=str(folder))
        _install_wheels(pins, draft / PACKAGES, python, cancelled)
        if python:
            host_python.copy_python(python, draft / "python")

    try:
        return await asyncio.to_thread(build_once, folder, build)
    except OSError as error:
        raise ConfigError(f"cannot install {name} in {folder.parent}: {error}") from None
    finally:
        cancelled.set()


def _install_wheels(pins: Path, target: Path, python: Interpreter | None, cancelled: threading.Event) -> None:
    """Run uv, and kill it if `cancelled` is set, so that a worker that is told to stop does not wait for a download."""
    try:
        from uv import find_uv_bin
    except ImportError:
        raise missing_extra("installing an agent", "agents") from None
    command = [find_uv_bin(), "pip", "install", "--quiet", "--no-deps", "--only-binary=:all:", "--link-mode=copy"]
    command += ["--target", str(target), "--requirements", str(pins), "--no-python-downloads"]
    command += ["--python", str(python.program), "--compile-bytecode"] if python else ["--python", sys.executable]
    output = b""
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as uv:
        while uv.returncode is None and not cancelled.is_set():
            with contextlib.suppress(subprocess.TimeoutExpired):
                output = uv.communicate(timeout=0.1)[0]
        uv.kill()
    if uv.returncode:
        raise ConfigError(f"cannot install {pins.stem}: {' '.join(output.decode(errors='replace').split())[-600:]}")
