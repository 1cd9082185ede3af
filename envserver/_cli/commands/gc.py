"""`envserver gc`."""

import asyncio

from pydantic import Field

from envserver._cli.commands import Command
from envserver._cli.terminal import one_line
from envserver.workers.config import Choice
from envserver.workers.errors import ConfigError, SandboxError
from envserver.workers.options import Options
from envserver.workers.runtimes.reaper import collect


class GcSettings(Options):
    dry_run: bool = False
    """List the sandboxes, and remove none."""
    runtime: Choice = Field(default_factory=Choice)
    """The runtime to look in, with its --runtime.* options. By default, every local one that works here."""


def _run(settings: GcSettings) -> int:
    runtime = settings.runtime
    if runtime.options and not runtime.name:
        raise ConfigError("--runtime.* options need --runtime NAME")
    try:
        orphans = asyncio.run(collect(not settings.dry_run, {runtime.name: runtime.options} if runtime.name else None))
    except SandboxError as error:
        raise ConfigError(f"runtime {runtime.name}: {error}") from None
    for orphan in orphans:
        verb = "could not remove" if orphan.error else "would remove" if settings.dry_run else "removed"
        print(one_line(f"{verb} {orphan.runtime} {orphan.id}: {orphan.error or orphan.reason}"))
    if not orphans:
        print("no orphaned sandboxes")
    return int(any(orphan.error for orphan in orphans))


COMMAND = Command(GcSettings, _run)
