"""Read the rows of a Parquet, JSON Lines, CSV or TSV file."""

from __future__ import annotations

import csv
import io
import json
import os
import re
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from itertools import islice, zip_longest
from typing import Any, Protocol

from ..common import from_msgpack, to_msgpack
from ..samples.fields import check_column_names
from ..storage.access import Access, DownloadState, label, scheme
from .footers import check_extra

Record = dict[str, Any]

SUFFIXES = (".parquet", ".jsonl", ".ndjson", ".csv", ".tsv")  # also with .gz after them
OTHER_SUFFIXES = tuple(  # of tables that are not read
    f".{name}" for name in "xlsx xls ods arrow feather npy npz pt pth pkl pickle h5 hdf5 db sqlite safetensors".split()
)

_ROWS_AT_A_TIME = 1 << 14


class TableFile(Protocol):
    def scan(self, column: str | None) -> Iterator[Record]:
        """Every row. It may leave out all but the `column`, whose name is in lower case."""

    def take(self, numbers: list[int]) -> list[Record]: ...


def has_suffix(url: str, suffixes: str | tuple[str, ...]) -> bool:
    return label(url).lower().removesuffix(".gz").endswith(suffixes)


def check_readable(url: str) -> None:
    if has_suffix(url, ".parquet"):
        check_extra()


def read_rows(url: str, access: Access, progress: Callable[[], None]) -> TableFile:
    if has_suffix(url, ".parquet") and not scheme(url):
        return ParquetRows(os.path.join(access.folder, url))
    stored = read_whole(url, access, progress)
    if has_suffix(url, (".csv", ".tsv")):
        return DelimitedRows(stored, "," if has_suffix(url, ".csv") else "\t", progress)
    return ParquetRows(stored) if has_suffix(url, ".parquet") else JsonRows(stored)


def read_whole(url: str, access: Access, progress: Callable[[], None]) -> bytes:
    whole, line = io.BytesIO(), 0
    for chunk in inflated_chunks(url, access):
        whole.write(chunk)
        progress()
        line += len(chunk)
        if (end := max(chunk.rfind(b"\n"), chunk.rfind(b"\r"))) >= 0:
            line = len(chunk) - end - 1
        if line > MAX_LINE and not has_suffix(url, ".parquet"):
            raise ValueError(f"it has a line of over {MAX_LINE:,} bytes, which is a fixed limit.")
    return whole.getvalue()


def inflated_chunks(url: str, access: Access) -> Generator[bytes, None, None]:
    from ..storage.compression import decompressed
    from ..storage.fetch import fetch

    with closing(fetch(url, 0, access, DownloadState())) as stored:
        yield from decompressed(stored)[1]


class ParquetRows:
    def __init__(self, stored: str | bytes) -> None:
        import pyarrow.parquet

        file = pyarrow.parquet.ParquetFile(stored if isinstance(stored, str) else pyarrow.BufferReader(stored))
        self._table = file.read().combine_chunks()  # taking from many chunks would join them every time
        check_column_names(self._table.column_names)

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
                check_column_names(list(names := record.keys()))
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
        check_column_names([name for name in self._names if name], HEADER)

    def scan(self, column: str | None) -> Iterator[Record]:
        return map(self._record, self._rows)

    def take(self, numbers: list[int]) -> list[Record]:
        return [self._record(self._rows[number]) for number in numbers]

    def _record(self, row: bytes) -> Record:
        cells = zip_longest(self._names, from_msgpack(row))
        return {name: Text(cell) if cell else None for name, cell in cells if name}


# CSV and TSV files and plain lists, as people save them. What has one meaning is read, and the rest is refused.

MAX_LINE = 1 << 26  # also of a cell
MAX_COLUMNS = 100_000
HEADER = "The first line must be a header with the columns' names."

_QUOTES = "A cell that holds a quote or the separator must be in quotes, with its own quotes doubled."
_SEPARATORS = ",;\t|"
_MOST_TITLE_LINES = 10


def read_list(stored: bytes | bytearray) -> list[str]:
    """An entry for each line that is not blank, without the quotes and empty cells that a spreadsheet adds."""
    entries = []
    with _long_cells():
        for line in io.StringIO(_text(stored), newline=None):
            filled = [cell for cell in next(csv.reader([line.rstrip(";\n")]), []) if cell.strip()]
            entries += filled if len(filled) < 2 else [line.rstrip("\n")]
    return entries


def read_table(stored: bytes, separator: str, add: Callable[[list[str]], Any]) -> tuple[list[str], list[Any]]:
    """The columns' names, and what `add` makes of each row's cells. `separator` is what the file's name suggests."""
    text = _text(stored)
    with _long_cells():
        title_lines, dialect = _layout(text, separator)
        try:
            return _table(text, title_lines, dialect, add)
        except ValueError:
            # Many programs write tabs and never quote. If every line has all its tabs, that is the one reading.
            tabs = {line.count("\t") for line in _lines(text, title_lines) if line.strip()}
            if dialect["delimiter"] != "\t" or len(tabs) > 1:
                raise
            return _table(text, title_lines, dialect | {"quoting": csv.QUOTE_NONE}, add)


def _text(stored: bytes | bytearray) -> str:
    try:
        if b"\0" not in stored[:4]:
            return stored.decode("utf-8-sig")
        cause = "it looks like UTF-16"
    except UnicodeDecodeError as error:
        line = stored.count(b"\n", 0, error.start) + 1
        cause = f"line {line} is not UTF-8"
    raise ValueError(f'{cause}. Save it as UTF-8, which a spreadsheet calls "CSV UTF-8".')


@contextmanager
def _long_cells() -> Iterator[None]:
    before = csv.field_size_limit(MAX_LINE)
    try:
        yield
    except csv.Error as error:
        raise ValueError(f"{error}. {_QUOTES}") from None
    finally:
        csv.field_size_limit(before)


def _lines(text: str, first: int = 0) -> Iterator[str]:
    return islice(io.StringIO(text, newline=""), first, None)


def _layout(text: str, usual: str) -> tuple[int, dict[str, Any]]:
    """How many lines lie above the header, and the dialect. The header is the first line that names several columns."""
    stated = re.match(r'"?sep=(.)"?[\r\n]', text, re.IGNORECASE)  # Excel's
    separators = stated[1] if stated else usual + _SEPARATORS
    for number, line in enumerate(islice(_lines(text), _MOST_TITLE_LINES)):
        for separator in () if line.startswith("# ") else separators:
            if line.count(separator) >= MAX_COLUMNS:
                raise ValueError(f"its header has over {MAX_COLUMNS:,} columns, which is a fixed limit.")
            names = [name for name in next(csv.reader([line], delimiter=separator), []) if name.strip()]
            if len(names) > 1:
                return number, {"delimiter": separator, "skipinitialspace": all(n[0] == " " for n in names[1:])}
    return int(bool(stated)), {"delimiter": separators[0]}


def _table(
    text: str, title_lines: int, dialect: dict[str, Any], add: Callable[[list[str]], Any]
) -> tuple[list[str], list[Any]]:
    reader = csv.reader(_lines(text, title_lines), strict=True, **dialect)
    filled = (cells for cells in reader if any(map(str.strip, cells)))
    rows = []
    try:
        names = [name.strip() for name in next(filled, [])]
        nameless = [place for place, name in enumerate(names) if place and not name]  # pandas leaves the first so
        for cells in filled:
            if cells[-1].strip() == names[-1] and [cell.strip('\ufeff" ') for cell in cells] == names:
                continue  # files were joined with `cat`
            if any(map(str.strip, [*cells[len(names) :], *(cells[n] for n in nameless if n < len(cells))])):
                raise csv.Error(f"it has {len(cells)} cells, and text under no heading. {HEADER[:-1]}")
            if any("\n" in cell and _holds_rows(cells, n, dialect["delimiter"]) for n, cell in enumerate(cells)):
                raise csv.Error("a quote that ends there holds whole rows")
            rows.append(add(cells))
    except csv.Error as error:
        raise ValueError(f"line {title_lines + reader.line_num}: {error}. {_QUOTES}") from None
    return names, rows


def _holds_rows(cells: list[str], place: int, separator: str) -> bool:
    """Whether a cell of several lines comes from a stray quote: one of them starts or ends as its own row does."""
    if separator == "\t":
        return "\t" in cells[place]
    first, second, *_ = cells[place].replace("\r", "").split("\n")
    inner = (second if place else first).split(separator)
    edge = 0 if place else -1
    return len(inner) > 1 and inner[1][:1].strip() != "" and _shape(inner[edge]) == _shape(cells[edge])


def _shape(cell: str) -> str:
    return re.sub(r"[^\W\d_]+", "a", re.sub(r"\d+", "9", cell))
