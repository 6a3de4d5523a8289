"""Join samples with the rows of tables, whose columns become fields."""

from __future__ import annotations

import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..errors import ShardError, raise_if_shortage
from ..storage.access import Access
from ..storage.urls import label
from ..tar.fields import extension, member_type
from ..tar.table import Layout, Table, encoded, text
from .keys import Keys
from .plan import prefix_of
from .source import KeyOf
from .tables import Record, Rows, Text, read_rows

_PATIENCE = 1000  # samples without a row, after which the keys are likely to be written differently
_LABELS = ("cls", "cls2", "class")
_WHOLE_NUMBER = re.compile(r"\s*(-?\d+)(?:\.0*)?\s*", re.ASCII).fullmatch
_loaded: dict[object, Columns] = {}  # a reader process keeps its tables from one epoch to the next


class TableJoin(NamedTuple):
    urls: tuple[str, ...]
    on: KeyOf
    token: str  # tells one loader's join from another's, since a function cannot be compared
    name: str = ""  # which its fields take as a prefix
    expands: bool = False  # whether each of a key's rows makes a sample

    def load(self, access: Access, progress: Callable[[], None]) -> Columns:
        if self.token not in _loaded:
            _loaded[self.token] = Columns(self, access, progress)
        return _loaded[self.token]

    def forget(self) -> None:
        _loaded.pop(self.token, None)

    def mismatch(self, *, ended: bool) -> str | None:
        """A warning if the keys of samples and rows do not fit. `ended` says that no more samples will come."""
        return _loaded[self.token].mismatch(ended=ended) if self.token in _loaded else None


class Columns:
    def __init__(self, join: TableJoin, access: Access, progress: Callable[[], None]) -> None:
        self._name, self._prefix = label(join.urls[0]), prefix_of(join.name)
        self._key_column = join.on.lower() if isinstance(join.on, str) else None
        self._files: list[Rows] = []
        self._starts = [0]  # each file's first row
        self.keys = Keys(self._read(join, access, progress), progress)
        if not join.expands and (row := self.keys.repeated()) is not None:
            problem = f"key {text(self.keys[row])!r} is repeated. Keep one row for each key, or pass expand='join'."
            raise ShardError(label(join.urls[self._file_of(row)]), problem)
        self._served = np.zeros(len(self.keys), np.uint32)  # for each row, a checksum of the shard that took it
        self._asked, self._first_asked, self._matched = 0, b"", False
        self._warning: str | None = None

    def _read(self, join: TableJoin, access: Access, progress: Callable[[], None]) -> Iterator[bytes]:
        for url in join.urls:
            self._starts.append(self._starts[-1])
            try:
                self._files.append(rows := read_rows(url, access, progress))
                for key in _keys(rows.scan(self._key_column), join.on, progress):
                    self._starts[-1] += 1
                    yield key
            except Exception as error:
                raise_if_shortage(error)
                raise ShardError(label(url), f"it cannot be joined: {error}") from error

    def joined(self, table: Table, has_decoder: Callable[[str], bool]) -> Table:
        """Bytes become members, to be decoded as any are. Other values stay what they are, and nulls are absent."""
        fields: list[Record | None] = [None] * len(table)
        for place, record in self._fields(table, has_decoder):
            fields[place] = record
        return table.extended(fields) if fields.count(None) < len(table) else table

    def rows_by_sample(self, table: Table, has_decoder: Callable[[str], bool]) -> list[list[Record]]:
        rows: list[list[Record]] = [[] for _ in range(len(table))]
        for place, record in self._fields(table, has_decoder):
            rows[place].append(record)
        return rows

    def _fields(self, table: Table, has_decoder: Callable[[str], bool]) -> Iterator[tuple[int, Record]]:
        for place, record in self._records(self._rows_of(table)):
            values = ((name.lower(), value) for name, value in record.items() if value is not None)
            named = ((self._prefix + name, value) for name, value in values if name != self._key_column)
            yield place, {field: _as_value(field, value, table.layouts[place], has_decoder) for field, value in named}

    def mismatch(self, *, ended: bool) -> str | None:
        if self._warning or self._matched or self._asked < (1 if ended else _PATIENCE):
            return self._warning
        examples = [text(self.keys[row]) for row in range(min(len(self.keys), 2))]
        return (
            f"None of the first {self._asked:,} samples has a row in {self._name}. Their keys are like "
            f"{text(self._first_asked)!r}, and its keys are like {examples}. "
            "If they should match, pass a function that gives the key as on=."
        )

    def _rows_of(self, table: Table) -> list[tuple[int, int]]:
        """Pairs of a sample's place and a row with its key."""
        places = np.flatnonzero(table.sound_rows).tolist() if table.faulty else range(len(table))
        wanted = [table.keys[place] for place in places]
        found = self.keys.find(wanted)
        self._first_asked = self._first_asked or next(iter(wanted), b"")
        self._asked, self._matched = self._asked + len(wanted), self._matched or bool(found)
        rows, matched = [(places[number], row) for number, row in found], {number for number, _ in found}
        if not self._warning:
            missed = [key for number, key in enumerate(wanted) if number not in matched]
            self._warning = self._near_miss(missed) or self._served_twice(table, rows)
        return rows

    def _near_miss(self, missed: list[bytes]) -> str | None:
        if not missed or (pair := self.keys.near_miss(missed)) is None:
            return None
        return (
            f"Sample {text(pair[0])!a} has no row in {self._name}, which has one for {text(pair[1])!a}. Keys must be "
            "the same text: save them so, or pass a function that gives the key as on=. stats().unmatched counts them."
        )

    def _served_twice(self, table: Table, rows: list[tuple[int, int]]) -> str | None:
        for place, row in rows:
            url = table.layouts[place].url
            shard = zlib.crc32(encoded(url)) or 1
            if self._served[row] not in (0, shard):
                return (
                    f"The row {text(self.keys[row])!r} of {self._name} serves a sample of {url} and one of another "
                    "shard. If keys start again in each shard, join partner shards instead, or make the keys unique."
                )
            self._served[row] = shard
        return None

    def _records(self, rows: list[tuple[int, int]]) -> Iterator[tuple[int, Record]]:
        places, numbers = np.array(rows, int).reshape(-1, 2).T
        files = self._file_of(numbers)
        for file in sorted(set(files.tolist())):
            records = self._files[file].take((numbers[files == file] - self._starts[file]).tolist())
            yield from zip(places[files == file].tolist(), records, strict=True)

    def _file_of(self, rows: Any) -> Any:
        return np.searchsorted(self._starts, rows, "right") - 1


def _as_value(field: str, value: Any, layout: Layout, has_decoder: Callable[[str], bool]) -> Any:
    """Bytes for what is to be decoded as a member: a CSV's cell, or a label that was saved as text or as a float."""
    is_cell = isinstance(value, Text)
    if member_type(field) == "integer" and isinstance(value, str | float):
        is_label = is_cell or extension(field) in _LABELS or field in layout.fields
        if is_label and (number := _WHOLE_NUMBER(str(value))):
            return number[1].encode()
    if is_cell:
        return value.encode() if has_decoder(field) else str(value)
    return value


def _keys(records: Iterable[Record], on: KeyOf, progress: Callable[[], None]) -> Iterator[bytes]:
    for number, record in enumerate(records, 1):
        progress()
        key = _key_in(record, on, number) if isinstance(on, str) else on(record)
        if isinstance(key, bool) or not isinstance(key, str | int):
            raise ValueError(f"a row's key is {key!r:.100} (row {number}). Keys must be text or whole numbers.")
        yield encoded(str(key))


def _key_in(record: Record, column: str, number: int) -> Any:
    if column in record:
        return record[column]
    for name, value in record.items():
        if name.lower() == column.lower():
            return value
    raise ValueError(f"row {number} has no key column {column!r}, only {list(record)}. Name one with on=.")
