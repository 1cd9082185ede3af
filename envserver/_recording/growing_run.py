"""Appends to a saved run that has no planned end."""

import contextlib
import fcntl
import os
from pathlib import Path
from typing import Literal, Self

from envserver._evaluation.saved_run import METADATA, RESULTS, Metadata, now, read_metadata, write_metadata
from envserver.protocol import messages as wire
from envserver.protocol.catalog import Endpoint
from envserver.workers.errors import ConfigError

_WRITERS = {"eval": "`envserver eval`", "recorded": "`serve --record`", "saved": "save_rollouts"}


class GrowingRun:
    """Opens a run of this kind, or starts one in a new or empty folder, and locks it until it is closed."""

    def __init__(self, folder: Path, kind: Literal["recorded", "saved"]) -> None:
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        self._earlier(kind)  # before anything is made in a folder that is not ours
        with contextlib.ExitStack() as on_failure:
            self._results = on_failure.enter_context((folder / RESULTS).open("a+b", buffering=0))
            try:  # a trainer's ranks take turns, but a server keeps its lock
                fcntl.flock(self._results, fcntl.LOCK_EX | (fcntl.LOCK_NB if kind == "recorded" else 0))
            except BlockingIOError:
                raise ConfigError(f"another server is recording to {folder}") from None
            earlier = self._earlier(kind)
            self.metadata = earlier or _new_metadata(kind)
            if not earlier:
                self.save_metadata()
            on_failure.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._results.close()

    @property
    def size(self) -> int:
        return os.fstat(self._results.fileno()).st_size

    def append(self, lines: bytes) -> None:
        """Writes all of the lines or, if it raises, none."""
        if (before := self.size) and os.pread(self._results.fileno(), 1, before - 1) != b"\n":
            lines = b"\n" + lines  # a killed writer's last line must not take the next one with it
        rest = memoryview(lines)
        try:
            while rest:
                rest = rest[self._results.write(rest) :]
        except BaseException:
            self._results.truncate(before)
            raise

    def save_metadata(self) -> None:
        write_metadata(self._folder, self.metadata)

    def _earlier(self, kind: str) -> Metadata | None:
        names = {path.name for path in self._folder.iterdir()} - {f"{METADATA}.tmp", "lost+found"}
        if METADATA not in names:
            if names - {RESULTS} or (names and (self._folder / RESULTS).stat().st_size and not self._begun()):
                raise ConfigError(f"{self._folder} holds other files; choose a new or empty folder")
            return None
        if (metadata := read_metadata(self._folder)).kind != kind:
            raise ConfigError(f"{self._folder} holds a run of {_WRITERS[metadata.kind]}; choose another folder")
        return metadata

    def _begun(self) -> bool:
        """Returns whether another writer has started the run since the folder was listed."""
        return (self._folder / METADATA).exists()


def _new_metadata(kind: Literal["recorded", "saved"]) -> Metadata:
    unknown = wire.ServerInfo(wire.VERSION, {}, Endpoint("", token_ids=True), 0)
    return Metadata(kind=kind, started=now(), taskset="", model="", expected_rollouts=0, settings={}, server=unknown)
