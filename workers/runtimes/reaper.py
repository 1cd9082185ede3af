"""Removes sandboxes whose owner has died."""

import asyncio
import contextlib
import fcntl
import functools
import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import structlog

from envserver.workers import plugins
from envserver.workers.cache import cache_folder
from envserver.workers.errors import ConfigError, SandboxError
from envserver.workers.runtimes.base import Runtime, RuntimeConfig
from envserver.workers.runtimes.labels import Label

log = structlog.get_logger()


@dataclass(frozen=True)
class Orphan:
    runtime: str
    id: str
    """A folder, a container's id or a provider's."""
    reason: str
    error: str | None = None
    """Why it could not be removed."""


@dataclass(frozen=True)
class RuntimeKind:
    """Pairs a runtime's class with its parsed configuration."""

    name: str
    cls: type[Runtime]
    config: RuntimeConfig

    @classmethod
    def find(cls, name: str, options: dict[str, Any]) -> "RuntimeKind":
        found: type[Runtime] = plugins.find("runtime", name, Runtime)  # type: ignore[type-abstract]
        return cls(name, found, plugins.type_argument(found, RuntimeConfig).parse(options, "runtime"))


async def collect(remove: bool, runtimes: Mapping[str, dict[str, Any]] | None = None) -> list[Orphan]:
    """Lists the orphans of `runtimes` ({name: options}), and removes them if told to.

    By default it looks at every local runtime that works here.
    """
    if runtimes is not None:
        kinds = [RuntimeKind.find(name, options) for name, options in runtimes.items()]
        return [orphan for kind in kinds for orphan in await sweep(kind, remove)]
    orphans = []
    for name in sorted(plugins.installed("runtime")):
        with contextlib.suppress(ConfigError, SandboxError):  # its extra is not installed, or its daemon is down
            if not (kind := RuntimeKind.find(name, {})).cls.remote:
                orphans += await sweep(kind, remove)
    return orphans


async def sweep(kind: RuntimeKind, remove: bool) -> list[Orphan]:
    orphans = []
    for sandbox_id, text in sorted((await kind.cls.existing(kind.config)).items()):
        if (label := Label.parse(text)) and (reason := label.why_orphaned()):
            failure = None
            try:
                if remove:
                    await kind.cls.remove(kind.config, sandbox_id)
            except (SandboxError, OSError) as error:
                failure = str(error)
            orphans.append(Orphan(kind.name, sandbox_id, reason, failure))
    return orphans


async def reap_forever(kind: RuntimeKind) -> None:
    while True:
        try:
            for orphan in await sweep(kind, remove=True) if _is_elected(kind) else ():
                event = "could not remove an orphaned sandbox" if orphan.error else "removed an orphaned sandbox"
                log.warning(event, runtime=kind.name, id=orphan.id, reason=orphan.error or orphan.reason)
        except Exception as error:
            log.warning("could not look for orphaned sandboxes", runtime=kind.name, error=str(error))
        await asyncio.sleep(kind.config.reap_interval)


def _is_elected(kind: RuntimeKind) -> bool:
    """Return True in just one of the workers that share a parent process, since a search lists everybody's sandboxes.

    The winner holds a lock on one byte of a file, which passes to another worker when it dies.
    """
    search = f"{Label.new(0).host} {os.getppid()} {kind.name} {kind.config!r}"
    place = int.from_bytes(hashlib.sha256(search.encode()).digest()[:7])
    try:
        fcntl.lockf(_lock_file(), fcntl.LOCK_EX | fcntl.LOCK_NB, 1, place)
    except BlockingIOError:
        return False
    except OSError:  # with no locks on this file system, every worker searches
        pass
    return True


@functools.cache
def _lock_file() -> int:
    path = cache_folder("reapers.lock")
    path.parent.mkdir(parents=True, exist_ok=True)
    return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
