"""Fetches Harbor data sets and builds their images, once for all of a host's workers."""

import fcntl
import hashlib
import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import structlog

from envserver import ConfigError

log = structlog.get_logger()

_FETCH_TIMEOUT = 1800.0


def task_folders(root: Path) -> Iterator[Path]:
    """Every folder at or below `root` that holds a task.toml, in order of name, found as they are asked for."""
    for folder, inner, files in os.walk(root, followlinks=True):
        inner[:] = [] if "task.toml" in files else sorted(name for name in inner if not name.startswith("."))
        if "task.toml" in files:
            yield Path(folder)


def checkout(url: str, revision: str | None) -> Path:
    """A branch is fetched once, and then stays as it was."""
    with _in_turn(hashlib.sha256(f"{url} {revision}".encode()).hexdigest()[:16]) as folder:
        if not folder.exists():
            log.info("fetching tasks", url=url)
            partial = folder.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            fetch = ["fetch", "-q", "--depth=1", "--", url, revision or "HEAD"]
            for words in (["init", "-q"], fetch, ["checkout", "-q", "FETCH_HEAD"]):
                if problem := _problem(["git", "-C", str(partial), *words], _FETCH_TIMEOUT):
                    raise ConfigError(f"cannot fetch {url}: {problem}; to use a copy, pass --taskset.data FOLDER")
            partial.rename(folder)
    return folder


def built_image(context: Path, timeout: float) -> str:
    """The tag of the image that `context`'s Dockerfile makes. It is built again only when a file changes."""
    digest = _content_digest(context)
    tag = f"envserver-harbor:{digest}"
    with _in_turn(digest):
        if _problem(["docker", "image", "inspect", tag], timeout):
            log.info("building an image", folder=str(context))
            if problem := _problem(["docker", "build", "--force-rm", "-q", "-t", tag, str(context)], timeout):
                raise ConfigError(f"cannot build {context / 'Dockerfile'}: {problem}")
    return tag


def _content_digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        with path.open("rb") as file:
            content = hashlib.file_digest(file, "sha256").hexdigest()
        digest.update(repr((str(path.relative_to(folder)), path.stat().st_mode & 0o100, content)).encode())
    return digest.hexdigest()[:16]


@contextmanager
def _in_turn(name: str) -> Iterator[Path]:
    """A path in the cache, for one worker at a time. No sandbox can read it, since a data set holds its tests."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "envserver" / "harbor"
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield cache / name


def _problem(argv: list[str], timeout: float) -> str | None:
    env = os.environ | {"GIT_TERMINAL_PROMPT": "0"}
    try:
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, env=env, timeout=timeout)
    except subprocess.TimeoutExpired:
        return f"{argv[0]} did not finish in {timeout:g} s"
    except FileNotFoundError:
        return f"{argv[0]} is not on PATH"
    said = " ".join(done.stderr.decode(errors="replace").split())[-500:]
    return f"{argv[0]} exited with code {done.returncode}: {said}" if done.returncode else None
