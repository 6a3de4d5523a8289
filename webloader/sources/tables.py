"""Read the rows of a Parquet, JSON Lines, CSV or TSV file."""

from __future__ import annotations

import importlib.util
import io
import json
import os
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from itertools import zip_longest
from typing import Any, Protocol

from ..common.codec import from_msgpack, to_msgpack
from ..errors import ShardError, missing_extra
from ..storage.access import Access, Transfer, Unreadable
from ..storage.urls import label, scheme
from .delimited import HEADER, MAX_LINE, read_table

Record = dict[str, Any]

SUFFIXES = (".parquet", ".jsonl", ".ndjson", ".csv", ".tsv")  # also with .gz after them
OTHER_SUFFIXES = tuple(  # of tables that are not read
    f".{name}" for name in "xlsx xls ods arrow feather npy npz pt pth pkl pickle h5 hdf5 db sqlite safetensors".split()
)

_ROWS_AT_A_TIME = 1 << 14


class Rows(Protocol):
    def scan(self, column: str | None) -> Iterator[Record]:
        """Every row. It may leave out all but the `column`, whose name is in lower case."""

    def take(self, numbers: list[int]) -> list[Record]: ...


def has_suffix(url: str, suffixes: str | tuple[str, ...]) -> bool:
    return label(url).lower().removesuffix(".gz").endswith(suffixes)


def is_table(name: str, access: Access) -> bool:
    """A .json file may be JSON Lines, as NeMo names them, or else a manifest of partner shards."""
    if not has_suffix(name, ".json"):
        return has_suffix(name, SUFFIXES)
    from ..storage.specs import matches
    from .manifest import read_manifest

    url, head = matches(name, access)[0], b""
    with suppress(Unreadable, ValueError, IndexError), closing(_chunks(url, access)) as chunks:
        while head.lstrip().count(b"\n") < 2 and len(head) <= MAX_LINE and (chunk := next(chunks, b"")):
            head += chunk
        first, *others = head.strip().splitlines()
        if not isinstance(json.loads(first), dict):
            return False
        try:
            return bool(others) or not read_manifest(url, access)
        except ShardError:
            return True
    return False


def check_readable(url: str) -> None:
    """Without importing pyarrow, since only the reader needs it."""
    if has_suffix(url, ".parquet") and importlib.util.find_spec("pyarrow") is None:
        raise missing_extra("Reading a Parquet table", "parquet")


def read_rows(url: str, access: Access, progress: Callable[[], None]) -> Rows:
    if has_suffix(url, ".parquet") and not scheme(url):
        return ParquetRows(os.path.join(access.folder, url))
    stored = read_whole(url, access, progress)
    if has_suffix(url, (".csv", ".tsv")):
        return DelimitedRows(stored, "," if has_suffix(url, ".csv") else "\t", progress)
    return ParquetRows(stored) if has_suffix(url, ".parquet") else JsonRows(stored)


def read_whole(url: str, access: Access, progress: Callable[[], None]) -> bytes:
    whole, line = io.BytesIO(), 0
    for chunk in _chunks(url, access):
        whole.write(chunk)
        progress()
        line += len(chunk)
        if (end := max(chunk.rfind(b"\n"), chunk.rfind(b"\r"))) >= 0:
            line = len(chunk) - end - 1
        if line > MAX_LINE and not has_suffix(url, ".parquet"):
            raise ValueError(f"it has a line of over {MAX_LINE:,} bytes, which is a fixed limit.")
    return whole.getvalue()


def _chunks(url: str, access: Access) -> Generator[bytes, None, None]:
    from ..storage.compression import decompressed
    from ..storage.fetch import fetch

    with closing(fetch(url, 0, access, Transfer())) as stored:
        yield from decompressed(stored)[1]


class ParquetRows:
    def __init__(self, stored: str | bytes) -> None:
        import pyarrow.parquet

        file = pyarrow.parquet.ParquetFile(stored if isinstance(stored, str) else pyarrow.BufferReader(stored))
        self._table = file.read().combine_chunks()  # taking from many chunks would join them every time
        _check_names(self._table.column_names)

    def scan(self, column: str | None) -> Iterator[Record]:
        named = [name for name in self._table.column_names if name.lower() == column]
        table = self._table.select(named) if named else self._table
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


class Text(str):
    """A cell of a CSV or TSV file. It has no type, so its column's name decides, as a member's does."""


class DelimitedRows:
    """An empty cell is a null."""

    def __init__(self, stored: bytes, separator: str, progress: Callable[[], None]) -> None:
        def packed(cells: list[str]) -> bytes:  # which takes a fraction of the memory
            progress()
            return to_msgpack(cells)

        self._names, self._rows = read_table(stored, separator, packed)
        _check_names([name for name in self._names if name], HEADER)

    def scan(self, column: str | None) -> Iterator[Record]:
        return map(self._record, self._rows)

    def take(self, numbers: list[int]) -> list[Record]:
        return [self._record(self._rows[number]) for number in numbers]

    def _record(self, row: bytes) -> Record:
        cells = zip_longest(self._names, from_msgpack(row))
        return {name: Text(cell) if cell else None for name, cell in cells if name}


def _check_names(names: list[str], advice: str = "") -> None:
    counts = Counter(name.lower() for name in names)
    if alike := [name for name in names if counts[name.lower()] > 1][:6]:
        raise ValueError(
            f"its columns {alike} would be one field, since case does not count. Rename one. {advice}".strip()
        )
