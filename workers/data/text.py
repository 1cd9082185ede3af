"""Reads the rows of a JSONL, JSON or CSV file. It keeps only their offsets, and reads each row on demand."""

import csv
import hashlib
import io
import json
import os
import re
import weakref
import zlib
from array import array
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, Protocol, TextIO

from envserver.workers.data.rows import SMALL, Column, column_key, names_of, no_column
from envserver.workers.errors import ConfigError

Piece = tuple[str, bool]
"""A stretch of the file, and whether it is a row. A file's pieces add up to the whole of it."""

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
TEXT_SUFFIXES = (".jsonl", ".ndjson", ".json", *_TABLE_SUFFIXES)
_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 50
_DECODER = json.JSONDecoder(strict=False)
_TRAILING_COMMA = re.compile(r",\s*[]}]")
_MOST_TRAILING_COMMAS = 20
_BETWEEN_OBJECTS = re.compile(r"(?:[\s,\ufeff]|(?:```|//|#)[^\r\n]*+[\r\n])*+")
"""Space, commas, comments, and the fence around text that was pasted from Markdown."""


class _Format(Protocol):
    def split(self, file: TextIO) -> Iterator[Piece]: ...

    def parse(self, text: str) -> Mapping[str, Any]: ...


class TextRows:
    def __init__(self, path: Path, columns: Sequence[Column], limit: int | None) -> None:
        self._path = path
        self._descriptor = os.open(path, os.O_RDONLY)  # kept, so that replacing the file does not change a task
        weakref.finalize(self, os.close, self._descriptor)
        head = os.pread(self._descriptor, 4, 0)
        self._encoding = json.detect_encoding(head)
        self._byte_order_mark = head[: len("".encode(self._encoding))]
        suffix = path.suffix.lower()
        self._format: _Format = _Table(columns) if suffix in _TABLE_SUFFIXES else _Json(by_line=suffix != ".json")
        self._starts, self._sizes, self._lines, self._checksums = array("Q"), array("I"), array("I"), array("I")
        self._index(limit)
        self.fingerprint = hashlib.sha256(self._checksums).hexdigest() if sum(self._sizes) > SMALL else None

    def __len__(self) -> int:
        return len(self._starts)

    def read(self, index: int) -> Mapping[str, Any]:
        data = os.pread(self._descriptor, self._sizes[index], self._starts[index])
        text = (self._byte_order_mark + data).decode(self._encoding, "replace")
        if zlib.crc32(text.encode(self._encoding)) != self._checksums[index]:
            raise ValueError("the file has changed since it was loaded")
        return self._format.parse(text)

    def locate(self, index: int) -> str:
        return f"{self._path}, line {self._lines[index]}"

    def _index(self, limit: int | None) -> None:
        start, line = len(self._byte_order_mark), 1
        raw = io.BufferedReader(io.FileIO(self._descriptor, closefd=False), 2**16)
        # Bad bytes are let through, to fail when their piece is encoded: by then their line is known.
        with io.TextIOWrapper(raw, self._encoding, "surrogateescape", newline="") as file:
            try:
                for text, is_row in self._format.split(file):
                    data = text.encode(self._encoding)
                    size = len(data) - len(self._byte_order_mark)
                    if is_row:
                        self._starts.append(start)
                        self._sizes.append(size)
                        self._lines.append(line)
                        self._checksums.append(zlib.crc32(data))
                        if len(self) == limit:
                            return
                    start += size
                    line += text.count("\n") or text.count("\r")
            except UnicodeError:
                raise ConfigError(f"{self._path}, line {line}: this is not UTF-8 text; save it as UTF-8") from None
            except ValueError as error:
                raise ConfigError(f"{self._path}, line {line}: {error}") from None


class _Json:
    """Reads JSON rows: an object on each line, objects one after another, or an array of them."""

    def __init__(self, by_line: bool) -> None:
        self._by_line = by_line

    def split(self, file: TextIO) -> Iterator[Piece]:
        head = file.read(4096)
        file.seek(0)
        if head.startswith("[", start := _skip(head)):
            yield file.read(start + 1), False
            yield from self._objects(file, closer="]")
        elif self._by_line:
            yield from ((line, line[0] == "{" or not _is_blank(line)) for line in file)
        else:
            yield from self._objects(file, closer="")

    def parse(self, text: str) -> Mapping[str, Any]:
        try:
            text = text.lstrip("\ufeff").strip()  # files that were joined keep their marks
            value, end = _decode(text, 0)
            if text[end:] not in ("", ","):
                raise json.JSONDecodeError("Extra data", text, end)
        except json.JSONDecodeError as error:
            raise ValueError(f"this is not a whole JSON object: {error.msg} (column {error.colno})") from None
        except RecursionError:
            raise ValueError("this JSON is nested too deeply") from None
        if not isinstance(value, dict):
            raise ValueError(f"a row is a JSON object, and this is {text.strip()[:40]!r}")
        return value

    @staticmethod
    def _objects(file: TextIO, closer: str) -> Iterator[Piece]:
        text, at = "", 0
        while True:
            yield text[at : (at := _skip(text, at))], False
            try:
                end = _decode(text, at)[1]
            except json.JSONDecodeError as error:
                if more := file.read(max(2**16, len(text) - at)):
                    text, at = text[at:] + more, 0
                    continue
                if text.startswith(closer, at) and _is_blank(text[at + len(closer) :]):
                    return
                yield text[at : error.pos], False
                cause = error.msg if text[at:] else "the array is never closed"
                raise ValueError(f"this is not valid JSON: {cause}") from None
            yield text[at:end], True
            at = end


class _Table:
    """Reads delimited text. The header is the first line to name the wanted columns, or else to have two cells."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self._wanted = columns
        self._delimiter = ","
        self._header: list[str] = []
        csv.field_size_limit(2**31 - 1)

    def split(self, file: TextIO) -> Iterator[Piece]:
        top = list(islice(file, _HEADER_WITHIN))
        if not "".join(top).strip(_DELIMITERS + " \r\n"):
            return
        at = self._find_header(top)
        yield "".join(top[:at]), False
        self._check_header()
        yield top[at], False
        lines: list[str] = []

        def remembered() -> Iterator[str]:
            for line in chain(top[at + 1 :], file):
                lines.append(line)
                yield line

        try:
            for cells in csv.reader(remembered(), delimiter=self._delimiter, skipinitialspace=True, strict=True):
                cells = _trimmed(cells)
                yield "".join(lines), cells not in ([], ["```"], self._header)
                lines.clear()
        except csv.Error as error:
            raise ValueError(f'a quoted cell is not closed properly ({error}); write a quote in one as ""') from None

    def parse(self, text: str) -> Mapping[str, Any]:
        cells = self._cells(text, self._delimiter)
        if len(cells) > len(self._header):
            raise ValueError(
                f"this row has {len(cells)} cells and the header has {len(self._header)}; "
                f"put quotes around a cell that holds {self._delimiter!r}"
            )
        cells += [""] * (len(self._header) - len(cells))
        return {name: cell for name, cell in zip(self._header, cells, strict=True) if name}

    def _find_header(self, lines: list[str]) -> int:
        wanted = [_header_keys(column) for column in self._wanted]
        readings = [(n, mark, self._cells(line, mark)) for n, line in enumerate(lines) for mark in _DELIMITERS]
        keys = [set(map(column_key, cells)) for _, _, cells in readings]
        found = [
            (sum(bool(names & named) for names in wanted), len(cells) > 1)
            for (_, _, cells), named in zip(readings, keys, strict=True)
        ]
        number = next(n for (n, _, cells), count in zip(readings, found, strict=True) if cells and count == max(found))
        _, _, self._delimiter, self._header = max(
            (count, len(cells), mark, cells)
            for (n, mark, cells), count in zip(readings, found, strict=True)
            if n == number
        )
        return number

    def _check_header(self) -> None:
        keys = [column_key(name) for name in self._header]
        for column in self._wanted:
            if _header_keys(column).isdisjoint(keys):
                raise no_column(column, self._header)
            if keys.count(column_key(name := names_of(column)[0])) > 1:
                raise ValueError(f"the header has two columns called {name!r}")

    @staticmethod
    def _cells(text: str, delimiter: str) -> list[str]:
        lines = io.StringIO(text, newline=None)
        return _trimmed(next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True), []))


def _decode(text: str, at: int) -> tuple[Any, int]:
    """Return the JSON value that starts at `at`, and where it ends. A comma before a closing bracket is forgiven."""
    for _ in range(_MOST_TRAILING_COMMAS):
        try:
            return _DECODER.raw_decode(text, at)
        except json.JSONDecodeError as error:
            comma = text.rfind(",", at, error.pos + 1)
            closer = _TRAILING_COMMA.match(text, comma) if comma >= 0 else None
            if not closer or closer.end() <= error.pos:
                raise
            text = f"{text[:comma]} {text[comma + 1 :]}"
    return _DECODER.raw_decode(text, at)


def _header_keys(column: Column) -> set[str]:
    """Return what a header may call a column. A nested one is in the cell that its name begins with."""
    return {column_key(part) for name in names_of(column) for part in (name, name.partition(".")[0])}


def _skip(text: str, at: int = 0) -> int:
    gap = _BETWEEN_OBJECTS.match(text, at)
    return gap.end() if gap else at


def _is_blank(text: str) -> bool:
    return _skip(text + "\n") > len(text)


def _trimmed(cells: list[str]) -> list[str]:
    """Drop the empty cells that a spreadsheet pads a row with."""
    while cells and not cells[-1].strip():
        cells.pop()
    return cells
