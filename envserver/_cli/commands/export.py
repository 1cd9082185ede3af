"""`envserver export`."""

import math
from collections.abc import Collection
from typing import Literal, Self

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from envserver._broker.config import Folder
from envserver._cli.commands import Command
from envserver._evaluation.saved_run import RESULTS, read_metadata, run_folder
from envserver._viewer import export
from envserver._viewer.index import Index, Numbers, read_whole
from envserver._viewer.overview import contents
from envserver._viewer.selection import Selection, select
from envserver.workers.errors import ConfigError
from envserver.workers.options import Options

_WRITERS = {".jsonl": export.write_jsonl, ".parquet": export.write_parquet}


class ExportSettings(Options):
    dir: Folder
    """A saved or recorded run."""
    output: Folder
    """A new file, whose name ends in .jsonl or .parquet."""
    taskset: str | None = None
    """Only this taskset's rollouts."""
    agent: str | None = None
    """Only this agent's conversations, chosen by its own reward."""
    min_reward: float | None = None
    """Only rollouts with at least this reward."""
    max_reward: float | None = None
    """Only rollouts with at most this reward."""
    min_version: NonNegativeInt | None = Field(None, le=2**62)
    """Only from this policy version on."""
    max_version: NonNegativeInt | None = Field(None, le=2**62)
    """Only up to this policy version."""
    metric: str | None = None
    """The metric that --min-metric and --max-metric bound."""
    min_metric: float | None = None
    """Only rollouts with at least this value of --metric."""
    max_metric: float | None = None
    """Only rollouts with at most this value of --metric."""
    text: str | None = None
    """Only rollouts that hold this text, in any letter case."""
    within: Literal["all", "replies"] = "all"
    """Where --text is looked for."""
    truncated: bool = False
    """Also the rollouts that a limit cut short."""
    best: PositiveInt | None = None
    """Only this many of each task: those with the highest rewards, and of equals the newest."""

    @model_validator(mode="after")
    def _can_work(self) -> Self:
        if self.output.suffix.lower() not in _WRITERS:
            raise ValueError(f"--output must end in {' or '.join(_WRITERS)}")
        if (self.metric is None) != (self.min_metric is None and self.max_metric is None):
            raise ValueError("--metric goes with --min-metric or --max-metric")
        return self


def _run(settings: ExportSettings) -> None:
    folder, output = run_folder(settings.dir), settings.output
    read_metadata(folder)
    if output.exists():
        raise ConfigError(f"{output} exists; choose another --output")
    index = read_whole(folder / RESULTS)
    _check_names(index, settings)
    rows = _chosen(index, settings)
    if not len(rows):
        raise ConfigError(f"none of the {len(index.entries):,} rollouts of {folder} matches")
    chats = (row for rollout in index.read(index.entries[rows]) for row in export.chat_rows(rollout, settings.agent))
    output.parent.mkdir(parents=True, exist_ok=True)
    draft = output.with_name(f"{output.name}.tmp")
    try:
        count = _WRITERS[output.suffix.lower()](chats, draft)
        draft.replace(output)
    finally:
        draft.unlink(missing_ok=True)
    damaged = f"; {len(index.damaged):,} damaged lines were left out" if index.damaged else ""
    print(f"wrote {count:,} conversations, from {len(rows):,} of {len(index.entries):,} rollouts, to {output}{damaged}")


def _check_names(index: Index, settings: ExportSettings) -> None:
    found = contents(index)
    known: dict[str, Collection[str]] = {"taskset": found.tasksets, "agent": found.agents, "metric": found.metrics}
    for option, names in known.items():
        if (name := getattr(settings, option)) not in (None, *names):
            raise ConfigError(f"this run has no {option} {name!r}; it has {', '.join(names) or 'none'}")
    by_reward = settings.best or settings.min_reward is not None or settings.max_reward is not None
    if by_reward and len(found.agents) > 1 and not settings.agent:
        raise ConfigError(f"each agent has its own reward, so choose one with --agent: {', '.join(found.agents)}")


def _chosen(index: Index, settings: ExportSettings) -> Numbers:
    shared = {name: getattr(settings, name) for name in Selection.__struct_fields__ if name in dict(settings)}
    least = -math.inf if settings.min_reward is None else settings.min_reward  # which leaves out the unscored
    selection = Selection(**shared, min=least, max=settings.max_reward, only=None if settings.truncated else "whole")
    matches, _ = select(index, selection, search_seconds=math.inf)
    if settings.best:
        return export.best_of_each_task(index, matches, settings.agent, settings.best)
    return np.flatnonzero(matches)


COMMAND = Command(ExportSettings, _run, argument="dir", short={"o": "output"})
