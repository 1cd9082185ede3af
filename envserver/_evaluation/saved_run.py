"""The format of a saved run's folder, which `eval --output`, `serve --record` and `save_rollouts` write."""

import os
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from envserver._evaluation.summary import Summary
from envserver.protocol.messages import ServerInfo
from envserver.workers.errors import ConfigError
from envserver.workers.serializable import to_serializable

FORMAT_VERSION = 1
METADATA = "metadata.json"
RESULTS = "results.jsonl"

R = TypeVar("R")


class Recording(Struct):
    share: float
    dropped: dict[str, int]
    """Rollouts that were meant to be saved and were not, by cause."""


class Metadata(Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    kind: Literal["eval", "recorded", "saved"] = "eval"
    started: str
    """ISO 8601, in UTC."""
    finished: str | None = None
    taskset: str
    model: str
    expected_rollouts: int
    settings: dict[str, Any]
    server: ServerInfo
    summary: Summary | None = None
    """None until the run has finished."""
    recording: Recording | None = None


class SavedBranch(Struct):
    token_ids: list[Annotated[int, Meta(ge=0, lt=2**31)]]
    loss_mask: list[Annotated[int, Meta(ge=0, le=1)]]
    logprobs: list[float]

    def __post_init__(self) -> None:
        if not len(self.token_ids) == len(self.loss_mask) == len(self.logprobs):
            raise ValueError("its ids, mask and logprobs differ in length")


class _Versioned(Struct):
    format_version: int


def run_folder(path: Path) -> Path:
    """Returns the run's folder, given that folder or one of its files."""
    return path.parent if path.name in (RESULTS, METADATA) and path.is_file() else path


def read_metadata(folder: Path) -> Metadata:
    path = folder / METADATA
    try:
        text = path.read_bytes()
        if (version := msgspec.json.decode(text, type=_Versioned).format_version) != FORMAT_VERSION:
            raise ConfigError(f"{path} has format version {version}, and this envserver reads {FORMAT_VERSION}")
        return msgspec.json.decode(text, type=Metadata)
    except (FileNotFoundError, NotADirectoryError):
        raise ConfigError(f"{folder} holds no run: it has no {METADATA}") from None
    except ValueError as error:
        raise ConfigError(f"{path} is not the metadata of a run: {error}") from None


def write_metadata(folder: Path, metadata: Metadata) -> None:
    draft = folder / f"{METADATA}.tmp"
    with draft.open("wb") as file:
        file.write(msgspec.json.format(msgspec.json.encode(to_serializable(msgspec.to_builtins(metadata)))) + b"\n")
        replace_with(file, draft, METADATA)


def replace_with(file: BinaryIO, draft: Path, name: str) -> None:
    """Gives a draft its final name, once it is safely on the disk."""
    file.flush()
    os.fsync(file.fileno())
    draft.replace(draft.with_name(name))


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def read_rows(folder: Path, row_type: type[R]) -> Iterator[tuple[bytes, R | None]]:
    """Yields each line of the results, with its row as a `dict` or as a Struct of the fields wanted.

    A damaged line, such as the last of a killed run, has None for its row.
    """
    decoder = msgspec.json.Decoder(row_type)
    with (folder / RESULTS).open("rb") as lines:
        for line in lines:
            try:
                row = decoder.decode(line)
            except (ValueError, RecursionError):
                row = None
            yield line, row
