"""`envserver rescore`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from pydantic import PositiveInt

from envserver._broker.config import Folder
from envserver._cli.commands import Command
from envserver._cli.commands.one_taskset import one_taskset
from envserver._cli.commands.serverless import SERVER_ONLY, ServerlessSettings
from envserver._cli.terminal import clipped, one_line, table
from envserver._evaluation.saved_run import read_metadata, read_rows, run_folder
from envserver._recording.growing_run import GrowingRun
from envserver.workers.config import TasksetChoice
from envserver.workers.errors import ConfigError

if TYPE_CHECKING:
    from envserver._evaluation.rescoring import Changes


class RescoreSettings(ServerlessSettings):
    run: Folder | None = None
    """A saved or recorded run. It is not changed."""
    output: Folder | None = None
    """A new folder, for the run with its new scores."""
    taskset: TasksetChoice | None = None
    """Today's code for the run's tasks. Give it the same options and harness as the run had."""
    saved_as: str | None = None
    """In a run of several tasksets: the name of the one to score. By default, --taskset's."""
    concurrency: PositiveInt = 8
    """Rollouts replayed at once, or groups if the taskset has group rewards."""
    inference_url: str | None = None
    """An OpenAI-style base URL, ending in /v1, at which to ask a judge anew. Without it, its saved answers stand."""


class _Named(msgspec.Struct):
    task: str


def _saved_name(folder: Path, asked: str | None, label: str) -> str:
    names = sorted({row.task for _, row in read_rows(folder, _Named) if row})
    if not names:
        raise ConfigError(f"{folder} has no rollouts")
    if (name := asked or (names[0] if len(names) == 1 else label)) not in names:
        raise ConfigError(f"say which of the run's tasksets to score, with --saved-as: {', '.join(names)}")
    return name


def _report(changes: Changes) -> list[str]:
    counts = {"could not be scored": changes.failures.total(), "copied as they were": changes.kept}
    counts["damaged lines left out"] = changes.damaged
    others = "".join(f"; {count} {what}" for what, count in counts.items() if count)
    lines = [f"{changes.rescored} rollouts replayed, and {changes.changed} of their rewards changed{others}"]
    means = [
        (one_line(name), f"{before / count:.4g}", f"{after / count:.4g}")
        for name, (before, after, count) in sorted(changes.sums.items(), key=lambda item: item[0] != "reward")
        if name == "reward" or before != after
    ]
    lines += ["", table([("mean", "before", "after"), *means])] if means else []
    lines += ["", *(clipped(one_line(example), 600) for example in changes.examples)] if changes.examples else []
    if changes.failures["ReplayDiverged"]:
        lines += ["", "A replay needs the taskset options, harness and runtime that the run's metadata.json has."]
    return lines


def _run(settings: RescoreSettings) -> int:
    # Imported here, since --help needs none of them.
    from envserver._cli.commands.in_process import run_in_process
    from envserver._evaluation.rescoring import Rescorer
    from envserver.workers.running.environment import Environment
    from envserver.workers.running.services import Services

    if not settings.run or not settings.output:
        raise ConfigError("name a run and a new folder, as in `envserver rescore RUN --taskset NAME --output DIR`")
    folder, output = run_folder(settings.run), settings.output
    read_metadata(folder)
    if output.exists() and any(output.iterdir()):
        raise ConfigError(f"--output {output} is not empty")
    label, options = one_taskset(settings, "rescore", -1)
    saved_name = _saved_name(folder, settings.saved_as, label)
    sys.path.append(str(Path.cwd()))  # a taskset may be a module there
    environment = Environment(label, TasksetChoice.parse(options), settings)

    async def rescore(services: Services) -> Changes:
        rescorer = Rescorer(environment, services, saved_name, settings.concurrency)
        with GrowingRun(output, "saved") as run:
            await rescorer.rescore(folder, run.append)
        return rescorer.changes

    changes = run_in_process(environment, settings, rescore)
    print(*_report(changes), sep="\n")
    return int(bool(changes.failures))


COMMAND = Command(
    RescoreSettings,
    _run,
    argument="run",
    short={"o": "output"},
    withheld=SERVER_ONLY,
)
