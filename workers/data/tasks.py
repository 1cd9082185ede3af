"""Turns the rows of a file or a hub data set into tasks."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from envserver.workers.data.config import DataConfig
from envserver.workers.data.rows import Row, Rows, no_column
from envserver.workers.data.text import TEXT_SUFFIXES, TextRows
from envserver.workers.errors import ConfigError
from envserver.workers.options import describe

T = TypeVar("T")

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_SUFFIXES = (*TEXT_SUFFIXES, ".parquet")


def tasks_from_rows(config: DataConfig, make_task: Callable[[Row], T], columns: Sequence[str]) -> Sequence[T]:
    """Make a task of each row of `config.data`, up to `config.limit`. Large data stays on disk until needed.

    Every row must have `columns`. A ValueError from `make_task` is reported with the row's file and line.
    """
    if config.limit == 0:
        return []
    rows = _open(config, columns)
    if not len(rows):
        raise ConfigError(f"{config.data} has no rows")
    tasks = _Tasks(rows, make_task, columns)
    return tasks if rows.fingerprint else [tasks[index] for index in range(len(tasks))]


class _Tasks(Sequence[T]):
    def __init__(self, rows: Rows, make_task: Callable[[Row], T], columns: Sequence[str]) -> None:
        self._rows = rows
        self._make_task = make_task
        self._columns = columns
        self.fingerprint = rows.fingerprint

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        chosen = range(len(self))[index]
        return [self._task(one) for one in chosen] if isinstance(chosen, range) else self._task(chosen)

    def _task(self, index: int) -> T:
        try:
            row = Row(self._rows.read(index))
            for column in self._columns:
                if column not in row:
                    raise no_column(column, row)
            return self._make_task(row)
        except ValueError as error:
            cause = describe(error) if isinstance(error, ValidationError) else error
            raise ConfigError(f"{self._rows.locate(index)}: {cause}") from None


def _open(config: DataConfig, columns: Sequence[str]) -> Rows:
    path = Path(config.data).expanduser()
    suffix = path.suffix.lower()
    if not path.is_file() and suffix not in _SUFFIXES and _HUB_ID.fullmatch(config.data) and not path.is_dir():
        from envserver.workers.data.hub import hub_rows

        return hub_rows(config)
    _check_file(config, path)
    try:
        if suffix == ".parquet":
            from envserver.workers.data.arrow import parquet_rows

            return parquet_rows(path, config.limit)
        return TextRows(path, columns, config.limit)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error}") from None


def _check_file(config: DataConfig, path: Path) -> None:
    if path.is_dir():
        raise ConfigError(f"--taskset.data: {path.absolute()} is a folder; name a file in it")
    if not path.is_file():
        raise ConfigError(f"--taskset.data: there is no file at {path.absolute()}")
    if path.suffix.lower() not in _SUFFIXES:
        raise ConfigError(f"--taskset.data: cannot read {path}; save it as one of {', '.join(_SUFFIXES)}")
    for option in ("subset", "split", "revision"):
        if getattr(config, option) not in (None, type(config).model_fields[option].default):
            raise ConfigError(f"--taskset.{option} is for hub data sets, and {path} is a file")
