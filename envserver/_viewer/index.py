"""Where each rollout lies in results.jsonl, and the few figures that the table sorts and filters by."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np
from numpy.typing import NDArray

from envserver.protocol.output import RolloutOutput

_STEP_BYTES = 32 << 20
_TAIL_BYTES = 4096
# Ids are held as their hash(), which is 64 bits wide and keyed anew in each process.
_ENTRY = np.dtype(
    [
        ("offset", "i8"),
        ("line", "i8"),
        ("id", "i8"),
        ("group", "i8"),
        ("task", "i8"),
        ("reward", "f8"),
        ("seconds", "f8"),
        ("tokens", "i8"),
        ("turns", "i4"),
        ("stop", "i4"),
        ("error", "i4"),
        ("truncated", "?"),
    ]
)

Entries = NDArray[np.void]


class SavedRollout(RolloutOutput, kw_only=True):
    branches: list[msgspec.Raw] = []  # type: ignore[assignment]  # noqa: RUF012
    """Most of a line's bytes, so they are parsed only to be shown."""

    @property
    def sampled_tokens(self) -> int:
        return sum(turn.usage.completion_tokens for turn in self.trajectory)


class RunChanged(Exception):
    """The file no longer holds what was indexed."""


_decode = msgspec.json.Decoder(SavedRollout).decode


@dataclass
class Index:
    """Indexes a run's results file. It never changes, so threads may share it: `caught_up` returns a new one."""

    path: Path
    entries: Entries = field(default_factory=lambda: np.empty(0, _ENTRY))
    names: dict[str, int] = field(default_factory=lambda: {"": 0})
    """The number that stands for each stop condition and error type; 0 is none."""
    damaged: list[int] = field(default_factory=list)
    """Line numbers."""
    half_written: bool = False
    """The last line has no end, and is read again next time."""
    loading: bool = False
    """There is more to read."""
    size: int = 0
    position: int = 0
    _lines: int = 0
    _identity: tuple[int, bytes] = (0, b"")

    def caught_up(self) -> "Index":
        """Returns an index with one more step of the file read. It starts again if the file was rewritten."""
        try:
            file = self.path.open("rb")
        except FileNotFoundError:
            return Index(self.path)
        with file:
            base = self if _identity(file, self.position) == self._identity else Index(self.path)
            index = Index(self.path, base.entries, dict(base.names), list(base.damaged))
            index.position, index._lines = base.position, base._lines
            index._read_on(file)
            return index

    def read(self, entries: Entries) -> Iterator[SavedRollout]:
        try:
            for entry in entries:
                with self.path.open("rb") as file:
                    yield _read(file, entry)
        except (FileNotFoundError, ValueError, RecursionError):
            raise RunChanged from None

    def find(self, rollout_id: str) -> Entries:
        found: Entries = self.entries[self.entries["id"] == hash(rollout_id)][:1]
        return found

    def _read_on(self, file: BinaryIO) -> None:
        packed, step_end = bytearray(), file.seek(self.position) + _STEP_BYTES
        while self.position < step_end and (line := file.readline()):
            ended = line.endswith(b"\n")
            try:
                packed += self._entry(_decode(line)) if not line.isspace() else b""
            except (ValueError, OverflowError, RecursionError):
                if not ended:
                    self.half_written = True
                    break
                self.damaged.append(self._lines + 1)
            self.position += len(line)
            self._lines += ended
        if packed:
            self.entries = np.concatenate([self.entries, np.frombuffer(packed, _ENTRY)])
        self.loading = self.position >= step_end
        self.size = os.fstat(file.fileno()).st_size
        self._identity = _identity(file, self.position)

    def _entry(self, rollout: SavedRollout) -> bytes:
        values = (
            self.position,
            self._lines + 1,
            hash(rollout.rollout_id),
            hash(rollout.group_id),
            rollout.example_id,
            math.nan if rollout.reward is None else rollout.reward,
            rollout.timing.total,
            rollout.sampled_tokens,
            len(rollout.trajectory),
            self.names.setdefault(rollout.stop_condition or "", len(self.names)),
            self.names.setdefault(rollout.error.type if rollout.error else "", len(self.names)),
            rollout.is_truncated,
        )
        return np.array(values, _ENTRY).tobytes()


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
