"""Turns the rows of a file or a hub data set into tasks."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import structlog
from pydantic import ValidationError

from envserver.workers.data.config import DataConfig
from envserver.workers.data.rows import Column, Row, Rows, names_of, no_column
from envserver.workers.data.text import TEXT_SUFFIXES, TextRows
from envserver.workers.errors import ConfigError
from envserver.workers.options import describe

log = structlog.get_logger()
T = TypeVar("T")

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_SUFFIXES = (*TEXT_SUFFIXES, ".parquet")
_BAD_ROWS_SHOWN = 10
_LFS_POINTER = b"version https://git-lfs."


def tasks_from_rows(
    config: DataConfig,
    make_task: Callable[[Row], T],
    columns: Sequence[Column],
    check: Callable[[T], object] | None = None,
) -> Sequence[T]:
    """Make a task of each row of `config.data`, up to `config.limit`. Large data stays on disk until needed.

    Every row must have `columns`; a tuple is one column that may go by any of those names. If `make_task` raises
    ValueError, the row gets no id. If `check` does, the task keeps its id, and is never played. Either way a warning
    gives the row's file and line, and too many such rows are a ConfigError.
    """
    if config.limit == 0:
        return []
    rows = _open(config, columns)
    if not len(rows):
        raise ConfigError(f"{config.data} has no rows")
    tasks = _Tasks(rows, make_task, columns)
    return tasks if rows.fingerprint else _CheckedTasks(rows, tasks, check)


class _Tasks(Sequence[T]):
    """Makes each task when it is asked for."""

    def __init__(self, rows: Rows, make_task: Callable[[Row], T], columns: Sequence[Column]) -> None:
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
                if not any(name in row for name in names_of(column)):
                    raise no_column(column, row)
            return self._make_task(row)
        except ValueError as error:
            cause = describe(error) if isinstance(error, ValidationError) else error
            raise ConfigError(f"{self._rows.locate(index)}: {cause}") from None


class _CheckedTasks(list[T]):
    """Holds the tasks of all the rows that make one. `left_out` says, by id, why some must not be played."""

    def __init__(self, rows: Rows, tasks: _Tasks[T], check: Callable[[T], object] | None) -> None:
        self.left_out: dict[int, str] = {}
        unread: list[str] = []
        for index in range(len(rows)):
            try:
                self.append(task := tasks[index])
            except ConfigError as error:
                unread.append(str(error))
                continue
            try:
                if check:
                    check(task)
            except ValueError as error:
                self.left_out[len(self) - 1] = f"{rows.locate(index)}: {error}"
        _refuse_many(unread, len(rows), allowed=max(len(rows) // 20, min(3, len(rows) // 4)))
        _refuse_many([*self.left_out.values()], len(self), allowed=max(len(self) // 5, min(3, len(self) - 1)))
        if bad := [*unread, *self.left_out.values()]:
            log.warning(f"{len(bad)} of {len(rows)} rows are left out", first=bad[:_BAD_ROWS_SHOWN])


def _refuse_many(bad: list[str], rows: int, allowed: int) -> None:
    """Raise ConfigError if too many rows are bad, which means a wrong column or grader rather than a few slips."""
    if len(bad) > allowed:
        raise ConfigError(bad[0] + (f" ({len(bad)} of {rows} rows are bad)" if len(bad) > 1 else ""))


def _open(config: DataConfig, columns: Sequence[Column]) -> Rows:
    path = Path(config.data).expanduser()
    suffix = path.suffix.lower()
    if not path.is_file() and suffix not in _SUFFIXES and _HUB_ID.fullmatch(config.data) and not path.is_dir():
        from envserver.workers.data.hub import hub_rows

        return hub_rows(config)
    _check_file(config, path)
    try:
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise ConfigError(f"{path} is a Git LFS pointer, not the data; fetch that with `git lfs pull`")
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
