"""Where each rollout lies in results.jsonl, and the few figures that the viewer sorts, filters and plots by."""

import hashlib
import math
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np
from msgspec import Raw
from numpy.typing import NDArray

from envserver._viewer.column import Column
from envserver.protocol.output import POLICY, RolloutOutput

_STEP_BYTES = 32 << 20
_TAIL_BYTES = 4096
# Ids are held as their hash(), which is 64 bits wide and keyed anew in each process.
_ENTRY = np.dtype(
    [
        ("offset", "i8"),
        ("line", "i8"),
        ("id", "i8"),
        ("group", "i8"),
        ("taskset", "i4"),
        ("task", "i8"),
        ("version", "i8"),
        ("reward", "f8"),
        ("seconds", "f8"),
        ("tokens", "i8"),
        ("turns", "i8"),
        ("stop", "i4"),
        ("error", "i4"),
        ("truncated", "?"),
        ("in_share", "?"),
    ]
)
_VALUE = np.dtype([("row", "i4"), ("value", "f8")])

Entries = NDArray[np.void]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
Numbers = NDArray[np.intp]


class SavedRollout(RolloutOutput, kw_only=True):
    branches: list[Raw] = []  # type: ignore[assignment]  # noqa: RUF012
    """Most of a line's bytes, so they are parsed only to be shown."""
    request: dict[str, Any] | None = None
    outside_share: bool = False
    """Recorded only because it failed."""

    def __post_init__(self) -> None:
        """Leaves the branches unparsed."""

    @property
    def sampled_tokens(self) -> int:
        return sum(turn.usage.completion_tokens for turn in self.trajectory)

    @property
    def task_number(self) -> int:
        """The example's id or, since an inline task's id is only its place in one call, a negative digest of it."""
        if self.inline_task is None:
            return self.example_id
        fields = msgspec.json.encode(self.inline_task, order="sorted")
        return -1 - int.from_bytes(hashlib.blake2b(fields, digest_size=6).digest())


class RunChanged(Exception):
    """The file no longer holds what was indexed."""


_decode = msgspec.json.Decoder(SavedRollout).decode


@dataclass(eq=False)
class Index:
    """Indexes a run's results file. It never changes, so threads may share it: `caught_up` returns a new one."""

    path: Path
    names: dict[str, int] = field(default_factory=lambda: {"": 0})
    """The number that stands for each taskset, stop condition and error type; 0 is none."""
    metrics: dict[str, Column] = field(default_factory=dict)
    agents: dict[str, Column] = field(default_factory=dict)
    """The rewards of the rollouts whose agents have names."""
    damaged: list[int] = field(default_factory=list)
    """Line numbers."""
    half_written: bool = False
    """The last line has no end, and is read again next time."""
    loading: bool = False
    """There is more to read."""
    size: int = 0
    position: int = 0
    origin: object = field(default_factory=object)
    """Shared by the indexes of a file for as long as it only grows."""
    _entries: Column = field(default_factory=lambda: Column(np.empty(0, _ENTRY)))
    _versions: dict[str, int] = field(default_factory=dict)
    """By taskset, the policy version of its latest rollout that had a turn."""
    _lines: int = 0
    _identity: tuple[int, bytes] = (0, b"")

    @property
    def entries(self) -> Entries:
        return self._entries.items

    @cached_property
    def task_numbers(self) -> Numbers:
        """Numbers each entry's task from 0. Tasks of different tasksets differ, whatever their ids."""
        return number_pairs(self.entries["taskset"], self.entries["task"])

    @cached_property
    def group_numbers(self) -> Numbers:
        return np.unique(self.entries["group"], return_inverse=True)[1]

    def name_of(self, number: int) -> str:
        return self._names_in_order[number]

    @cached_property
    def _names_in_order(self) -> list[str]:
        return list(self.names)

    def rewards(self, agent: str | None) -> Floats:
        """Returns each entry's reward, or that agent's. NaN stands for none."""
        return self.entries["reward"] if agent is None else self._spread(self.agents.get(agent))

    def metric(self, name: str) -> Floats:
        return self._spread(self.metrics.get(name))

    def caught_up(self) -> "Index":
        """Returns an index with one more step of the file read. It starts again if the file was rewritten."""
        try:
            file = self.path.open("rb")
        except FileNotFoundError:
            return Index(self.path)
        with file:
            base = self if _identity(file, self.position) == self._identity else Index(self.path)
            if base is self and not self.loading and os.fstat(file.fileno()).st_size == self.size == self.position:
                return self  # with all that has been worked out from it
            index = Index(self.path, dict(base.names), dict(base.metrics), dict(base.agents), list(base.damaged))
            index.position, index.origin, index._entries = base.position, base.origin, base._entries
            index._versions, index._lines = dict(base._versions), base._lines
            index._read_on(file)
            return index

    def read(self, entries: Entries) -> Iterator[SavedRollout]:
        try:
            with self.path.open("rb") as file:
                for entry in entries:
                    yield _read(file, entry)
        except (FileNotFoundError, ValueError, RecursionError):
            if len(entries):
                raise RunChanged from None

    def find(self, rollout_id: str) -> Numbers:
        """Returns the rollout's place among the entries, or nothing."""
        return np.flatnonzero(self.entries["id"] == hash(rollout_id))[:1]

    def _spread(self, column: Column | None) -> Floats:
        values = np.full(len(self.entries), np.nan)
        if column:
            values[column.items["row"]] = column.items["value"]
        return values

    def _read_on(self, file: BinaryIO) -> None:
        entries: list[tuple[Any, ...]] = []
        metrics, agents = defaultdict[str, list[Any]](list), defaultdict[str, list[Any]](list)
        step_end = file.seek(self.position) + _STEP_BYTES
        while self.position < step_end and (line := file.readline()):
            ended = line.endswith(b"\n")
            try:
                if not line.isspace():
                    row, rollout = self._entries.length + len(entries), _decode(line)
                    entries.append(self._entry(rollout))
                    for name, value in rollout.metrics.items():
                        metrics[name].append((row, value))
                    for name, value in named_rewards(rollout).items():
                        agents[name].append((row, value))
            except (ValueError, RecursionError):
                if not ended:
                    self.half_written = True
                    break
                self.damaged.append(self._lines + 1)
            self.position += len(line)
            self._lines += ended
        self._entries = self._entries.extended(entries)
        for columns, new in ((self.metrics, metrics), (self.agents, agents)):
            for name, values in new.items():
                columns[name] = (columns.get(name) or Column(np.empty(0, _VALUE))).extended(values)
        self.loading = self.position >= step_end
        self.size = os.fstat(file.fileno()).st_size
        self._identity = _identity(file, self.position)

    def _entry(self, rollout: SavedRollout) -> tuple[Any, ...]:
        task, tokens, version = rollout.task_number, rollout.sampled_tokens, rollout.policy_version
        if max(abs(task), abs(tokens), abs(version)) >= 2**63:
            raise ValueError("a number is out of range")
        if rollout.trajectory:
            self._versions[rollout.task] = version
        elif not version:  # it failed before any policy took part, so it is counted with its neighbours
            version = self._versions.get(rollout.task, 0)
        names = self.names
        return (
            self.position,
            self._lines + 1,
            hash(rollout.rollout_id),
            hash((rollout.task, rollout.group_id)),
            names.setdefault(rollout.task, len(names)),
            task,
            version,
            math.nan if rollout.reward is None else rollout.reward,
            rollout.timing.total,
            tokens,
            len(rollout.trajectory),
            names.setdefault(rollout.stop_condition or "", len(names)),
            names.setdefault(rollout.errors[-1].type, len(names)) if rollout.errors else 0,
            rollout.is_truncated,
            not rollout.outside_share,
        )


def named_rewards(rollout: RolloutOutput) -> dict[str, float]:
    """Returns the rewards by agent, or nothing for a taskset that does not name its agents."""
    return {} if (rewards := rollout.rewards).keys() == {POLICY} else rewards


def read_whole(path: Path) -> Index:
    index = Index(path).caught_up()
    while index.loading:
        index = index.caught_up()
    return index


def number_pairs(first: NDArray[Any], second: NDArray[Any]) -> Numbers:
    """Numbers the distinct pairs from 0, in their sorted order. `first` holds small numbers that are not negative."""
    distinct, ranks = np.unique(second, return_inverse=True)
    return np.unique(first.astype(np.int64) * len(distinct) + ranks, return_inverse=True)[1]


def _identity(file: BinaryIO, position: int) -> tuple[int, bytes]:
    """Returns the file's inode and the last bytes read. Appending changes neither."""
    start = max(0, position - _TAIL_BYTES)
    return os.fstat(file.fileno()).st_ino, os.pread(file.fileno(), position - start, start)


def _read(file: BinaryIO, entry: np.void) -> SavedRollout:
    file.seek(entry["offset"])
    rollout = _decode(file.readline())
    if hash(rollout.rollout_id) != entry["id"]:
        raise RunChanged
    return rollout
