"""Defines a row of data, and the interface of every source of rows."""

import decimal
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol

SMALL = 16 * 2**20
"""Data of up to this many bytes is turned into tasks at start-up, so that a bad row is reported then."""


def column_key(name: str) -> str:
    """Normalise a column's name, so that `Final Answer `, `final_answer` and `final-answer` are equal."""
    return "_".join(name.casefold().replace("-", " ").replace("_", " ").split())


def no_column(name: str, known: Iterable[str]) -> ValueError:
    names = ", ".join(repr(column[:40]) for column in list(known)[:30])
    return ValueError(f"there is no column {name!r}; the columns are: {names or 'none'}")


class Row(Mapping[str, Any]):
    """Maps one row's columns to values. A column is found whatever the letter case and spacing of its name."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values

    def __getitem__(self, column: str) -> Any:
        if column in self._values:
            return self._values[column]
        names = [name for name in self._values if column_key(name) == column_key(column)]
        if len(names) > 1:
            raise ValueError(f"the columns {names[0]!r} and {names[1]!r} both match {column!r}")
        if not names:
            raise KeyError(column)
        return self._values[names[0]]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def text(self, column: str) -> str:
        """Return a column's value as stripped text. Raise ValueError if it is missing or empty."""
        if column not in self:
            raise no_column(column, self)
        value = self[column]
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
