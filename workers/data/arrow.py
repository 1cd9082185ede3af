"""Reads rows from an Arrow table or a Parquet file."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from envserver.workers.cache import build_once
from envserver.workers.data.rows import SMALL
from envserver.workers.errors import ConfigError

_BATCH = 1000


class ArrowRows:
    def __init__(self, source: str, table: pa.Table, fingerprint: str | None) -> None:
        self._source = source
        self._table = table
        self.fingerprint = fingerprint if table.nbytes > SMALL else None

    def __len__(self) -> int:
        return len(self._table)

    def read(self, index: int) -> Mapping[str, Any]:
        row: Mapping[str, Any] = self._table.slice(index, 1).to_pylist()[0]
        return row

    def locate(self, index: int) -> str:
        return f"{self._source}, row {index}"


def parquet_rows(path: Path, limit: int | None) -> ArrowRows:
    try:
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            if (table := _first_rows(file, limit)) is not None:
                return ArrowRows(str(path), table, None)
            with path.open("rb") as content:
                fingerprint = hashlib.file_digest(content, "sha256").hexdigest()
            return ArrowRows(str(path), _mapped(file, fingerprint), fingerprint)
    except pa.ArrowException as error:
        raise ConfigError(f"cannot read {path} as Parquet: {' '.join(str(error).split())}") from None


def _first_rows(file: pq.ParquetFile, limit: int | None) -> pa.Table | None:
    """Read up to `limit` rows. With no limit read all, or return None if they are too many for each worker to hold."""
    batches, rows, size = [], 0, 0
    for batch in file.iter_batches(min(limit or _BATCH, _BATCH), use_threads=False):
        batches.append(batch)
        rows, size = rows + len(batch), size + batch.nbytes
        if limit is None and size > SMALL:
            return None
        if limit is not None and rows >= limit:
            break
    return pa.Table.from_batches(batches, file.schema_arrow).slice(0, limit)


def _mapped(file: pq.ParquetFile, fingerprint: str) -> pa.Table:
    """Unpack a Parquet file into an Arrow file that all workers map, since Parquet cannot be read a row at a time."""

    def unpack(draft: Path) -> None:
        with pa.ipc.new_stream(str(draft), file.schema_arrow) as writer:
            for batch in file.iter_batches(_BATCH, use_threads=False):
                writer.write_batch(batch)

    cached = build_once(f"data/{fingerprint}.arrow", unpack)
    return pa.ipc.open_stream(pa.memory_map(str(cached))).read_all()
