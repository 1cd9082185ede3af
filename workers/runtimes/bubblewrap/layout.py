"""Decides which of the host's files a bubblewrap sandbox sees."""

import contextlib
import functools
import os
import re
import site
import sys
import tempfile
from pathlib import Path

from envserver.workers.cache import shared_root

HOME, SHELL = "/var/home", "/bin/bash"
SUPERVISOR = "/etc/init.pyc"

_PROGRAM_FOLDERS = ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "share")
_SETTINGS = ("alternatives", "ld.so.cache", "localtime", "os-release", "ssl/certs", "protocols", "services")
_NETWORK_SETTINGS = ("resolv.conf", "hosts")
_LARGEST_SHM = 64 << 20
_MOUNT_TABLE = Path("/proc/self/mounts")
_ESCAPE = re.compile(rb"\\([0-7]{3})")  # how the kernel lists a space in a path


@functools.cache
def _programs() -> tuple[Path, ...]:
    """List the folders of the system's programs, and of the Python that the worker's own is based on."""
    prefixes = {Path("/"), Path("/usr"), Path("/usr/local"), Path(sys.base_prefix), Path(sys.base_prefix).resolve()}
    return tuple(sorted(path for prefix in prefixes for name in _PROGRAM_FOLDERS if (path := prefix / name).is_dir()))


def mounted(read_only: tuple[Path, ...]) -> list[Path]:
    return [*_programs(), shared_root(), *read_only]


def sizes(disk: int) -> tuple[int, int]:
    """Divide a disk between / and /dev/shm."""
    shm = min(_LARGEST_SHM, disk // 8)
    return disk - shm, shm


def fingerprint(folders: list[str], open_network: bool) -> tuple[object, ...]:
    """Return a value that changes when the host replaces a path that a sandbox mounts, or mounts something below it."""
    paths = (*folders, *_settings(open_network))
    found: list[object] = [*_mounts_below(paths, _MOUNT_TABLE.read_bytes())]
    for path in paths:
        with contextlib.suppress(OSError):
            status = os.stat(path)  # noqa: PTH116
            found.append((path, status.st_dev, status.st_ino))
    return tuple(found)


@functools.lru_cache(maxsize=8)
def _mounts_below(paths: tuple[str, ...], table: bytes) -> list[bytes]:
    below = tuple(os.fsencode(f"{path}/") for path in paths)
    points = (_ESCAPE.sub(lambda code: bytes([int(code[1], 8)]), line.split(b" ")[1]) for line in table.splitlines())
    return [point for point in points if point.startswith(below)]


def arguments(
    workdir: str, disk: int, open_network: bool, read_only: tuple[Path, ...], files: dict[str, int]
) -> list[str]:
    """Return bwrap's mount arguments. `files` maps paths in /etc to descriptors that hold their contents."""
    root, shm = sizes(disk)
    words = f"--perms 1777 --size {root} --tmpfs / --proc /proc --dev /dev".split()
    words += f"--perms 1777 --size {shm} --tmpfs /dev/shm --perms 1777 --dir /tmp".split()
    words += ["--dir", HOME, "--dir", workdir]
    folders = mounted(read_only)
    # A mount point cannot be renamed but its parents can, which would let a command plant its own `python`.
    writable = {Path(path).parts[1] for path in ("/tmp", "/dev", HOME, f"{workdir}/_")}
    fixed = sorted(
        {"/etc"} | {f"/{path.parts[1]}" for path in folders if path.parts[2:] and path.parts[1] not in writable}
    )
    for top in fixed:
        words += ["--tmpfs", top]
    hidden = _hidden()
    # bwrap would make a mount's missing parents private to the worker's user.
    parents = {parent for path in (*folders, Path("/etc/ssl/certs")) for parent in path.parents[:-1]}
    for parent in sorted(parents):
        words += ["--dir", str(parent)]
    for folder in sorted([*folders, *hidden]):
        words += ["--tmpfs", str(folder)] if folder not in folders else ["--ro-bind", str(folder), str(folder)]
    for setting in _settings(open_network):
        words += ["--ro-bind-try", setting, setting]
    for path, descriptor in files.items():
        words += ["--perms", "0644", "--file", str(descriptor), path]
    for sealed in ("/dev", *fixed, *map(str, hidden)):
        words += ["--remount-ro", sealed]
    return words


def _settings(open_network: bool) -> list[str]:
    return [f"/etc/{name}" for name in (*_SETTINGS, *(_NETWORK_SETTINGS if open_network else ()))]


@functools.cache
def _hidden() -> tuple[Path, ...]:
    """List the folders inside mounted ones that may hold tasksets, answers or keys, under each of their names."""
    packages = site.getsitepackages([sys.prefix, sys.base_prefix])
    project = Path(__file__).resolve().parents[3]
    places = (*map(Path, packages), project, Path.cwd(), Path.home(), Path(tempfile.gettempdir()))
    private = {place.resolve() for place in places}
    found = {
        folder / path.relative_to(folder.resolve())
        for folder in _programs()
        for path in private
        if folder.resolve() in path.parents and path.is_dir() and path != Path(os.__file__).resolve().parent
    }
    return tuple(sorted(path for path in found if found.isdisjoint(path.parents)))
