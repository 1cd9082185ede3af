"""Keeps files that can be made again, and builds each of them once on a host."""

import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path


def cache_folder(name: str | Path) -> Path:
    """Return a path in envserver's cache, which may not exist yet.

    Links are resolved, so that a sandbox can mount it at the same path.
    """
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve() / "envserver" / name


def shared_root() -> Path:
    """Return the folder for programs that sandboxes run. Every sandbox can read it: put no secret or answer there."""
    return cache_folder("shared")


def build_once(name: str | Path, build: Callable[[Path], object]) -> Path:
    """Return the path of a cached file or folder, calling `build` to make it if no worker on this host has yet.

    `name` is relative to envserver's cache, and should hold a digest of whatever the result depends on. `build` is
    given a temporary path to create, which is renamed when it returns, so nobody sees a half-made result. Other
    callers block meanwhile. If `build` raises or creates nothing, the next caller runs it again.
    """
    path = cache_folder(name)
    if path.exists():
        return path
    from filelock import FileLock  # slow to import, and seldom needed

    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock", mode=0o600):  # a sandbox that could open the lock could hold it
        if path.exists():
            return path
        drafts = Path(f"{path}.partial")
        shutil.rmtree(drafts, ignore_errors=True)
        drafts.mkdir(exist_ok=True)
        try:
            # Each try has a folder of its own, since the child of a killed worker may still be writing to the last.
            draft = Path(tempfile.mkdtemp(dir=drafts), path.name)
            build(draft)
            if draft.exists():
                draft.rename(path)
        finally:
            shutil.rmtree(drafts, ignore_errors=True)
    return path
