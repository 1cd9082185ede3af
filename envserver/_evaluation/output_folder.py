"""Writes the folder of an evaluation, and picks it up again after a kill."""

import fcntl
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

from envserver._evaluation.lines import to_line
from envserver._evaluation.saved_run import (
    METADATA,
    RESULTS,
    Metadata,
    now,
    read_metadata,
    read_rows,
    replace_with,
    write_metadata,
)
from envserver._evaluation.summary import ResultRow, Summary
from envserver.protocol.output import RolloutOutput
from envserver.workers.errors import ConfigError

_FREE_TO_CHANGE = (
    *("output", "resume", "pass_reward", "priority", "server", "key", "model", "inference_url"),
    *("workers", "max_workers", "worker", "broker", "retries"),
    *("inference.api_key_var", "inference.startup_wait", "inference.outage_wait", "inference.health_wait"),
)
"""Options that may differ when a run is resumed. The model is compared as the server reports it."""


class OutputFolder:
    """Saves a run. It checks the folder at once, so that a refusal is quick, and writes only from `begin` on."""

    def __init__(
        self, folder: Path, resume: bool, settings: dict[str, Any], defaults: dict[str, Any], closing: ExitStack
    ) -> None:
        """`defaults` stand in for the options that did not exist when an earlier run was saved."""
        self._folder = folder
        self._closing = closing
        self._earlier = self._find_earlier_run(resume)
        if self._earlier and self._earlier.kind != "eval":
            raise ConfigError(f"{folder} holds a training run, not an evaluation; choose another --output")
        if self._earlier:
            before, after = _decisive(self._earlier.settings), _decisive(settings)
            # A run on a --server saves none of the server's options, so there an absent one need not be new.
            if settings.get("server") or not self._earlier.settings.get("server"):
                before = {flag: value for flag, value in _decisive(defaults).items() if flag in after} | before
            self._refuse_changes(before, after)

    def begin(self, metadata: Metadata, group_size: int) -> list[ResultRow]:
        """Locks the folder, writes the metadata, and returns the rows already there.

        Rollouts that were scored together are kept only if all `group_size` of them are there.
        """
        self._folder.mkdir(parents=True, exist_ok=True)
        self._results = self._open_locked(self._folder / RESULTS)
        if self._find_earlier_run(resume=bool(self._earlier)) != self._earlier:
            raise ConfigError(f"another evaluation has written to {self._folder}")
        if self._earlier:
            self._refuse_changes(_served(self._earlier), _served(metadata))
            metadata.started = self._earlier.started
        self._metadata = metadata
        write_metadata(self._folder, self._metadata)
        return self._keep_whole_rows(group_size)

    def write(self, output: RolloutOutput) -> None:
        self._results.write(to_line(output))
        self._results.flush()

    def finish(self, summary: Summary) -> None:
        os.fsync(self._results.fileno())
        self._metadata.summary, self._metadata.finished = summary, now()
        write_metadata(self._folder, self._metadata)

    def _find_earlier_run(self, resume: bool) -> Metadata | None:
        names = {path.name for path in self._folder.iterdir()} if self._folder.exists() else set()
        if RESULTS in names and not (self._folder / RESULTS).stat().st_size:
            names -= {RESULTS, f"{METADATA}.tmp"}  # all that a run leaves if it is killed as it begins
        if names and not resume:
            advice = "add --resume to finish its run, or " if METADATA in names else ""
            raise ConfigError(f"{self._folder} is not empty; {advice}choose another --output")
        return read_metadata(self._folder) if names else None

    def _refuse_changes(self, before: dict[str, Any], after: dict[str, Any]) -> None:
        # As text, since a plugin's option is 5 from a file and "5" from a flag.
        changed = (name for name in before | after if str(before.get(name)) != str(after.get(name)))
        if changes := "; ".join(f"{name} was {before.get(name)}, and is now {after.get(name)}" for name in changed):
            raise ConfigError(f"cannot resume {self._folder}: {changes}")

    def _open_locked(self, path: Path) -> BinaryIO:
        file = self._closing.enter_context(path.open("ab"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"another evaluation is writing to {self._folder}") from None
        return file

    def _keep_whole_rows(self, group_size: int) -> list[ResultRow]:
        found = [(line.endswith(b"\n"), row) for line, row in read_rows(self._folder, ResultRow)]
        sizes = Counter(row.group_id for _, row in found if row)
        kept = {row.rollout_id: row for _, row in found if row and sizes[row.group_id] >= group_size}
        if len(kept) < len(found) or not all(ended for ended, _ in found):
            self._rewrite_results(set(kept))
        return list(kept.values())

    def _rewrite_results(self, rollout_ids: set[str]) -> None:
        draft = self._folder / f"{RESULTS}.tmp"
        self._results = self._open_locked(draft)
        self._results.truncate(0)
        for line, row in read_rows(self._folder, ResultRow):
            if row and row.rollout_id in rollout_ids:
                rollout_ids.remove(row.rollout_id)
                self._results.write(line.rstrip() + b"\n")
        replace_with(self._results, draft, RESULTS)


def _decisive(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings that affect the results, by flag."""
    return dict(_leaves((), settings))


def _leaves(key: tuple[str, ...], value: Any) -> Iterator[tuple[str, Any]]:
    if ".".join(key) in _FREE_TO_CHANGE:
        return
    if not isinstance(value, dict):
        yield "--" + ".".join(key).replace("_", "-").removesuffix(".name"), value
        return
    for name, inner in value.items():
        yield from _leaves((*key, name), inner)


def _served(metadata: Metadata) -> dict[str, Any]:
    # Not its code: that changes with an upgrade or a fix, and each row names its own.
    taskset = metadata.server.tasksets[metadata.taskset]
    names = ("size", "scores_groups", "harness", "runtime", "fingerprint")
    return {"the model": metadata.model} | {f"the taskset's {name}": getattr(taskset, name) for name in names}
