"""A small image made from this machine's own files, so that the tests need no registry."""

import contextlib
import fcntl
import functools
import hashlib
import io
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

import pytest

from envserver.workers.runtimes.host_python import shared_libraries

PYTHON = Path("/usr/bin/python3")
PROGRAMS = """
awk basename bash cat chmod chown cmp cp cut date dd df diff dirname du echo env expr false find git grep gzip head id
kill ln ls mkdir mkfifo mktemp mv nl nohup nproc od printenv printf ps pwd python3 readlink realpath rm rmdir sed seq
setsid sh sleep sort stat stty tac tail tar tee test timeout tmux touch tr true uname uniq wc which whoami xargs yes
""".split()  # noqa: SIM905
# Programs in shared_root() were built for this machine, and may load these.
LIBRARIES = "libdl.so.2 libpthread.so.0 librt.so.1 libutil.so.1 libgcc_s.so.1 libstdc++.so.6".split()  # noqa: SIM905
DATA = ["/usr/lib/locale/C.utf8", "/lib/terminfo"]
FILES = {
    "etc/passwd": "root:x:0:0::/home/root:/bin/bash\nagent:x:1000:1000::/home/agent:/bin/bash\n",
    "etc/group": "root:x:0:\nagent:x:1000:\nstaff:x:50:agent\n",
    "project/README": "from the image\n",
}
FOLDERS = {"tmp": 0o1777, "var": 0o755, "root": 0o700, "home/root": 0o700, "home/agent": 0o777}


@contextlib.contextmanager
def docker_options():
    """The docker runtime's options for the test image."""
    yield {"image": base_image(), "pull": False, "disk_in_memory": True}


@functools.cache
def base_image(*changes):
    """The image's tag. `changes` are Dockerfile instructions. Skips the test where Docker does not work."""
    pytest.importorskip("docker")
    if not shutil.which("docker") or docker("version", check=False).returncode:
        pytest.skip("Docker is not running")
    if not PYTHON.exists():
        pytest.skip(f"the test image is made from {PYTHON}")
    programs = [Path(path) for name in PROGRAMS if (path := shutil.which(name, path="/usr/bin:/bin"))]
    recipe = Path(__file__).read_bytes() + repr((programs, changes)).encode()
    tag = f"envserver-test:{hashlib.sha256(recipe).hexdigest()[:12]}"
    with Path(tempfile.gettempdir(), "test-image.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if docker("image", "inspect", tag, check=False).returncode:
            docker("import", *(f"--change={change}" for change in changes), "-", tag, stdin=_root(programs))
    return tag


def docker(*arguments, stdin=None, check=True):
    return subprocess.run(["docker", *arguments], input=stdin, capture_output=True, check=check)


def _root(programs):
    stdlib = Path(subprocess.check_output([PYTHON, "-c", "import os; print(os.__file__)"], text=True)).parent
    needed = shared_libraries([*programs, *stdlib.glob("lib-dynload/*.so")])
    libc_folder = next(path.parent for path in needed if path.name.startswith("libc."))
    left_out = ("test", "tests", "idlelib", "tkinter", "ensurepip", "lib2to3", "pydoc_data", "config-", "sitecustomize")

    def keep(entry):
        return None if Path(entry.name).name.startswith(left_out) else entry

    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", dereference=True) as archive:
        for program in programs:
            archive.add(program, f"usr/bin/{program.name}")
        for path in (*needed, *(libc_folder / name for name in LIBRARIES), *map(Path, DATA)):
            if path.exists():
                archive.add(path)
        archive.add(stdlib, filter=keep)
        _add(archive, "bin", tarfile.SYMTYPE, link="usr/bin")
        _add(archive, "usr/bin/python", tarfile.SYMTYPE, link="python3")
        for name, mode in FOLDERS.items():
            _add(archive, name, tarfile.DIRTYPE, mode)
        for name, text in FILES.items():
            _add(archive, name, tarfile.REGTYPE, data=text.encode())
    return buffer.getvalue()


def _add(archive, name, kind, mode=0o644, link="", data=b""):
    entry = tarfile.TarInfo(name)
    entry.type, entry.mode, entry.linkname, entry.size = kind, mode, link, len(data)
    archive.addfile(entry, io.BytesIO(data))
