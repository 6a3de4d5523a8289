"""Read the rows of a Parquet or JSON Lines file."""

from __future__ import annotations

import importlib.util
import json
import os
from collections.abc import Callable, Iterator
from typing import Any

from ..errors import missing_extra
from ..storage.access import Access, Transfer
from ..storage.urls import label, scheme

Record = dict[str, Any]

SUFFIXES = (".parquet", ".jsonl", ".jsonl.gz", ".ndjson")
OTHER_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".arrow", ".feather")  # tables that are not read

_ROWS_AT_A_TIME = 1 << 14


def check_readable(url: str) -> None:
    """Without importing pyarrow, since only the reader needs it."""
    if _is_parquet(url) and importlib.util.find_spec("pyarrow") is None:
        raise missing_extra("Joining a Parquet table", "parquet")


def read_rows(url: str, access: Access, progress: Callable[[], None]) -> ParquetRows | JsonRows:
    if not _is_parquet(url):
        return JsonRows(_contents(url, access, progress))
    return ParquetRows(_contents(url, access, progress) if scheme(url) else os.path.join(access.folder, url))


def _is_parquet(url: str) -> bool:
    return label(url).lower().endswith(".parquet")


def _contents(url: str, access: Access, progress: Callable[[], None]) -> bytes:
    from ..storage.compression import decompressed
    from ..storage.fetch import fetch

    chunks = []
    for chunk in decompressed(fetch(url, 0, access, Transfer()))[1]:
        chunks.append(chunk)
        progress()
    return b"".join(chunks)


class ParquetRows:
    def __init__(self, stored: str | bytes) -> None:
        import pyarrow.parquet

        file = pyarrow.parquet.ParquetFile(stored if isinstance(stored, str) else pyarrow.BufferReader(stored))
        self._table = file.read().combine_chunks()  # taking from many chunks would join them every time
        _check_names(self._table.column_names)

    def scan(self, column: str | None) -> Iterator[Record]:
        """Every row. If there is such a column, the others are left out."""
        table = self._table.select([column]) if column in self._table.column_names else self._table
        for batch in table.to_batches(_ROWS_AT_A_TIME):
            yield from batch.to_pylist()

    def take(self, numbers: list[int]) -> list[Record]:
        records: list[Record] = self._table.take(numbers).to_pylist()
        return records


class JsonRows:
    """Each line is parsed by itself. Columns would give all rows one type, and so change their values."""

    def __init__(self, stored: bytes) -> None:
        self._lines = stored.splitlines()
        self._filled = [line for line in self._lines if line.strip(b" \t\xef\xbb\xbf")]

    def scan(self, column: str | None) -> Iterator[Record]:
        names: Any = None
        for line in self._filled:
            try:
                if not isinstance(record := json.loads(line.decode("utf-8-sig")), dict):
                    raise ValueError(f"it is a {type(record).__name__}")
            except ValueError as error:
                cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
                raise ValueError(
                    f"line {self._lines.index(line) + 1} is no JSON object ({cause}). "
                    "Save it as UTF-8, with one object on each line."
                ) from None
            if record.keys() != names:
                _check_names(list(names := record.keys()))
            yield record

    def take(self, numbers: list[int]) -> list[Record]:
        return [json.loads(self._filled[number]) for number in numbers]


def _check_names(names: list[str]) -> None:
    lowered = [name.lower() for name in names]
    if alike := [name for name in names if lowered.count(name.lower()) > 1]:
        raise ValueError(f"its columns {alike} would be one field, since case does not count. Rename one.")
