"""Fetches Harbor data sets and builds their images, once for all of a host's workers."""

import hashlib
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

import structlog

from envserver import ConfigError, build_once

log = structlog.get_logger()

_FETCH_TIMEOUT = 1800.0


def task_folders(root: Path) -> Iterator[Path]:
    """Yield every folder at or below `root` that holds a task.toml, in order of name."""
    for folder, inner, files in os.walk(root, followlinks=True):
        inner[:] = [] if "task.toml" in files else sorted(name for name in inner if not name.startswith("."))
        if "task.toml" in files:
            yield Path(folder)


def checkout(url: str, revision: str | None) -> Path:
    """Return a folder with this revision's files. A branch is fetched once, and is not updated.

    No sandbox can read the folder, which matters because a data set holds its tests.
    """

    def clone(draft: Path) -> None:
        log.info("fetching tasks", url=url)
        draft.mkdir()
        fetch = ["fetch", "-q", "--depth=1", "--", url, revision or "HEAD"]
        for words in (["init", "-q"], fetch, ["checkout", "-q", "FETCH_HEAD"]):
            if problem := _problem(["git", "-C", str(draft), *words], _FETCH_TIMEOUT):
                raise ConfigError(f"cannot fetch {url}: {problem}; to use a copy, pass --taskset.data FOLDER")

    return build_once("harbor/" + hashlib.sha256(f"{url} {revision}".encode()).hexdigest()[:16], clone)


def built_image(context: Path, timeout: float) -> str:
    """Build `context`'s Dockerfile, unless Docker has an image of the same files, and return the image's tag."""
    digest = _content_digest(context)
    tag = f"envserver-harbor:{digest}"

    def build(_: Path) -> None:  # it leaves no file, since Docker holds the image and may have lost it by next time
        if _problem(["docker", "image", "inspect", tag], timeout):
            log.info("building an image", folder=str(context))
            if problem := _problem(["docker", "build", "--force-rm", "-q", "-t", tag, str(context)], timeout):
                raise ConfigError(f"cannot build {context / 'Dockerfile'}: {problem}")

    build_once(f"harbor/{digest}", build)
    return tag


def _content_digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        with path.open("rb") as file:
            content = hashlib.file_digest(file, "sha256").hexdigest()
        digest.update(repr((str(path.relative_to(folder)), path.stat().st_mode & 0o100, content)).encode())
    return digest.hexdigest()[:16]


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
