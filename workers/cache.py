"""Where envserver keeps what it can make again."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path:
    """It may not exist yet. Links are resolved, so that a sandbox can mount it at the same path."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve() / "envserver" / name
