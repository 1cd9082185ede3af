"""Folders that a host's workers make once, and that its sandboxes then read."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from envserver.workers.cache import cache_folder


def shared_root() -> Path:
    """Where to install programs that sandboxes run. Every sandbox can read it, so it must hold no secret or answer."""
    return cache_folder("shared")


def build_once(folder: Path, build: Callable[[Path], None]) -> None:
    """Unless `folder` is there, has `build` fill an empty one and renames that, so none is seen half made. Blocks."""
    if folder.is_dir():
        return
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        (draft := Path(scratch, "draft")).mkdir()  # the scratch folder itself is private to this user
        build(draft)
        try:
            draft.rename(folder)
        except OSError:
            if not folder.is_dir():  # otherwise another worker was quicker
                raise
