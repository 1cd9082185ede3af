"""Installs the released commit outside the checkout, and runs programs on it or on today's code."""

import fcntl
import hashlib
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from dataclasses import dataclass
from pathlib import Path

from envserver.workers.cache import cache_folder
from tests.support.server import TIMEOUT, Command, Serve

COMMIT = "f0839de47fadb71d4d43ee9defce05cc36a19417"
ROOT = Path(__file__).parents[2]
HERE = Path(__file__).parent


@dataclass(frozen=True)
class Version:
    """One installed envserver. Its programs run in `folder`, so that `-m` cannot find the checkout."""

    python: Path
    folder: Path

    def run(self, *arguments):
        """Runs Python to its end, and returns what it printed."""
        argv = [self.python, *map(str, arguments)]
        done = subprocess.run(argv, cwd=self.folder, capture_output=True, text=True, timeout=2 * TIMEOUT)
        assert done.returncode == 0, done.stderr[-6000:]
        return done.stdout

    def command(self, *arguments):
        return Command(*arguments, python=self.python, cwd=self.folder)

    def serve(self, *flags):
        return Serve(*flags, python=self.python, cwd=self.folder)


def has_commit():
    command = ["git", "cat-file", "-e", f"{COMMIT}^{{commit}}"]
    return bool(shutil.which("git")) and subprocess.run(command, cwd=ROOT, capture_output=True).returncode == 0


def install():
    """Returns a cached virtual environment that has the release, with its source tree in `source`."""
    ours = sysconfig.get_path("purelib")
    folder = cache_folder("released") / f"{COMMIT[:7]}-{hashlib.sha256((ours + sys.version).encode()).hexdigest()[:12]}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "complete").exists():
            _build(folder, ours)
            (folder / "complete").touch()
    return folder


def _build(folder, dependencies):
    venv.create(folder, clear=True, symlinks=True)
    source = folder / "source"
    source.mkdir()
    with tempfile.NamedTemporaryFile() as archive:
        subprocess.run(["git", "archive", "--output", archive.name, COMMIT], cwd=ROOT, check=True)
        subprocess.run(["tar", "-xf", archive.name, "-C", source], check=True)
    uv = [sys.executable, "-m", "uv", "pip", "install", "-q", "--no-deps", "--compile-bytecode"]
    subprocess.run([*uv, "-p", folder / "bin/python", source], cwd=folder, check=True)
    # A folder named in a .pth file comes after the release on the path, and its own .pth files are not run. So
    # the release shares our dependencies, but not the editable install of today's code.
    [site] = folder.glob("lib/python*/site-packages")
    (site / "dependencies.pth").write_text(f"{dependencies}\n")
