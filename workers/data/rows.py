"""Defines a row of data, and the interface of every source of rows."""

import contextlib
import decimal
import json
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol

SMALL = 16 * 2**20
"""Data of up to this many bytes is turned into tasks at start-up, so that a bad row is reported then."""


Column = str | tuple[str, ...]
"""A column that rows must have: its name, or the names that it may go by."""


def names_of(column: Column) -> tuple[str, ...]:
    return (column,) if isinstance(column, str) else column


def column_key(name: str) -> str:
    """Normalise a column's name, so that `Final Answer `, `final_answer` and `final-answer` are equal."""
    return "_".join(name.casefold().replace("-", " ").replace("_", " ").split())


def no_column(column: Column, known: Iterable[str]) -> ValueError:
    names = ", ".join(repr(name[:40]) for name in list(known)[:30])
    return ValueError(f"there is no column {names_of(column)[0]!r}; the columns are: {names or 'none'}")


class Row(Mapping[str, Any]):
    """Maps one row's columns to values. A column is found whatever the letter case and spacing of its name.

    A dotted name, such as `reward_model.ground_truth`, reaches into a column that holds an object or a list.
    """

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values

    def __getitem__(self, column: str) -> Any:
        if column in self._values:
            return self._values[column]
        names = [name for name in self._values if column_key(name) == column_key(column)]
        if len(names) > 1:
            raise ValueError(f"the columns {names[0]!r} and {names[1]!r} both match {column!r}")
        if names:
            return self._values[names[0]]
        outer, _, inner = column.rpartition(".")
        nested = self[outer] if outer else None
        if isinstance(nested, str):  # a CSV cell holds an object as JSON
            with contextlib.suppress(ValueError, RecursionError):
                nested = json.loads(nested)
        if isinstance(nested, list):
            nested = {str(index): item for index, item in enumerate(nested)}
        if not isinstance(nested, dict):
            raise KeyError(column)
        return Row(nested)[inner]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def text(self, column: str) -> str:
        """Return a value, or a list's only item, as stripped text. Raise ValueError if it is missing or empty."""
        if column not in self:
            raise no_column(column, self)
        value = self[column]
        if isinstance(value, list) and len(value) == 1:
            value = value[0]
        if isinstance(value, list | dict | bytes):
            raise ValueError(f"column {column!r} holds {reprlib.repr(value)}, not text")
        if isinstance(value, float):
            value = format(decimal.Decimal(repr(value)), "f") if value == value else None  # NaN is pandas' empty cell
        if value is None or not (text := str(value).strip()):
            raise ValueError(f"column {column!r} is empty")
        return text


class Rows(Protocol):
    @property
    def fingerprint(self) -> str | None:
        """Return a digest of rows that are read on demand, or None if they are few enough to read at once."""

    def __len__(self) -> int: ...

    def read(self, index: int) -> Mapping[str, Any]:
        """Return a row's values. Raise ValueError if the row is not well formed."""

    def locate(self, index: int) -> str:
        """Say where a row is, such as its file and line, for an error message."""
