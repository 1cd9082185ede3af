"""What the providers' stand-ins run commands on: a root folder of its own, and no network, through bubblewrap."""

import asyncio
import contextlib
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

IMAGE_WITHOUT_PYTHON, IMAGE_WITHOUT_PYTHON_OR_TAR = "no-python", "no-python-or-tar"
IMAGE_WITH_OLD_PYTHON, IMAGE_WITH_WORKDIR = "old-python", "in-project"
_PYTHONS = ("/bin/python3", "/usr/bin/python3", "/usr/local/bin/python3")
_HIDDEN = {IMAGE_WITHOUT_PYTHON: _PYTHONS, IMAGE_WITHOUT_PYTHON_OR_TAR: (*_PYTHONS, "/bin/tar", "/usr/bin/tar")}


def require_machines():
    if not shutil.which("bwrap") or not Path("/usr/bin/python3").exists():
        pytest.skip("the providers' stand-ins need bubblewrap and /usr/bin/python3")


class Machine:
    def __init__(self, image):
        self.root = tempfile.mkdtemp(prefix="stand-in-")
        self.image = image
        self.workdir = "/project" if image == IMAGE_WITH_WORKDIR else "/"
        if image == IMAGE_WITH_OLD_PYTHON:  # it fails the test of its version, as a real one would
            Path(self.root, "venv").mkdir()
            Path(self.root, "venv/python3").write_text("#!/bin/sh\necho Python 3.7; exit 1")
            Path(self.root, "venv/python3").chmod(0o755)
        self.processes = []
        self.running = True

    async def execute(self, *argv):
        words = f"--unshare-all --die-with-parent --bind {self.root} / --proc /proc --dev /dev --dir /tmp".split()
        for folder in ("/usr", "/bin", "/lib", "/lib64", "/etc/alternatives"):
            words += ["--ro-bind-try", folder, folder]
        for program in filter(Path.exists, map(Path, _HIDDEN.get(self.image, ()))):
            words += ["--ro-bind", "/etc/passwd", str(program.with_name(program.resolve().name))]
        words += ["--dir", self.workdir, "--chdir", self.workdir]
        pipe = subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            shutil.which("bwrap"),
            *words,
            *argv,
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            env={"PATH": "/venv:/usr/bin:/bin"},
        )
        self.processes.append(process)
        return process

    async def destroy(self):
        self.running = False
        for process in self.processes:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            process.stdin.close()
            await process.wait()
        shutil.rmtree(self.root, ignore_errors=True)


async def chunks(reader):
    while data := await reader.read(1 << 16):
        yield data
