"""Join samples with the rows of tables, whose columns become fields."""

from __future__ import annotations

import re
import unicodedata
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import Decimal
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..errors import ShardError, raise_if_shortage
from ..samples.fields import is_class, member_type, whole_number
from ..samples.table import Layout, Table, encoded, text
from ..storage.access import Access, label
from .source import KeyOf, prefix_of
from .tables import HEADER, Record, TableFile, Text, read_rows

_PATIENCE = 1000  # samples without a row, after which the keys are compared by their form
_MOST_NEAR_MISSES = 8  # fewer may be by chance, with the row's own sample still to come
_LETTERS = re.compile(r"[^\W_]+")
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

    def mismatch(self, *, ended: bool, saw_all: bool) -> str | None:
        """How the keys of samples and rows fail to fit, if they do.

        `ended` says that this stream has read its share of the source, and `saw_all` that there is no other share.
        """
        return _loaded[self.token].mismatch(ended=ended, saw_all=saw_all) if self.token in _loaded else None


class Columns:
    def __init__(self, join: TableJoin, access: Access, progress: Callable[[], None]) -> None:
        self._name, self._prefix = label(join.urls[0]), prefix_of(join.name)
        self._key_column = join.on.lower() if isinstance(join.on, str) else None
        self._files: list[TableFile] = []
        self._starts = [0]  # each file's first row
        self.keys = Keys(self._read(join, access, progress), progress)
        if not len(self.keys):
            raise ShardError(self._name, "it cannot be joined: it has no rows.")
        if not join.expands and (row := self.keys.repeated()) is not None:
            problem = f"key {text(self.keys[row])!r} is repeated. Keep one row for each key, or pass expand='join'."
            raise ShardError(label(join.urls[self._file_of(row)]), problem)
        self._served = np.zeros(len(self.keys), np.uint32)  # for each row, a checksum of the shard that took it
        self._asked, self._first_asked, self._matched = 0, b"", False
        self._forms: set[str] = set()  # of the samples' keys, until one matches
        self._near_misses: dict[int, bytes] = {}  # by each unused row, a sample's key that is nearly its own
        self._served_twice: str | None = None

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

    def mismatch(self, *, ended: bool, saw_all: bool) -> str | None:
        """A table may be for a few samples only, so a sample with no row is no fault by itself."""
        self._near_misses = {row: key for row, key in self._near_misses.items() if not self._served[row]}
        if self._served_twice:
            return self._served_twice
        if len(self._near_misses) >= (1 if ended else _MOST_NEAR_MISSES):
            row, key = next(iter(self._near_misses.items()))
            return (
                f"Sample {text(key)!a} has no row in {self._name}, which has one for {text(self.keys[row])!a}. "
                "Keys must be the same text: save them so, or pass a function that gives the key as on=."
            )
        if self._matched or self._asked < (1 if ended else _PATIENCE):
            return None
        if not (ended and saw_all) and not self._forms.isdisjoint(self._row_forms):
            return None
        examples = [text(self.keys[row]) for row in range(min(len(self.keys), 2))]
        return (
            f"None of {self._asked:,} samples has a row in {self._name}. Their keys are like "
            f"{text(self._first_asked)!r}, and its keys are like {examples}. Pass a function that gives the key as "
            "on=, or for Parquet and JSON Lines name the shards' own column as key_column."
        )

    @cached_property
    def _row_forms(self) -> set[str]:
        return {_form(self.keys[row]) for row in range(0, len(self.keys), len(self.keys) // _PATIENCE + 1)}

    def _rows_of(self, table: Table) -> list[tuple[int, int]]:
        """Pairs of a sample's place and a row with its key."""
        places = np.flatnonzero(table.sound_rows).tolist() if table.faulty else range(len(table))
        wanted = [table.keys[place] for place in places]
        found = self.keys.find(wanted)
        self._first_asked = self._first_asked or next(iter(wanted), b"")
        self._asked, self._matched = self._asked + len(wanted), self._matched or bool(found)
        rows, matched = [(places[number], row) for number, row in found], {number for number, _ in found}
        self._forms |= set() if self._matched else set(map(_form, wanted))
        self._served_twice = self._served_twice or self._serve(table, rows)
        missed = [key for number, key in enumerate(wanted) if number not in matched]
        self._near_misses |= {row: key for key, row in self.keys.near_misses(missed) if not self._served[row]}
        return rows

    def _serve(self, table: Table, rows: list[tuple[int, int]]) -> str | None:
        """Note which shard takes each row, and say so if another has."""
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


def _form(key: bytes) -> str:
    """Its punctuation, which shows a folder or an extension that only one side has."""
    return _LETTERS.sub("x", text(key))


def _as_value(field: str, value: Any, layout: Layout, has_decoder: Callable[[str], bool]) -> Any:
    """Bytes for what is to be decoded as a member: a CSV's cell, or a label that was saved as text or as a float."""
    is_cell = isinstance(value, Text)
    if member_type(field) == "integer" and isinstance(value, str | float):
        is_label = is_cell or is_class(field) or field in layout.fields
        if is_label and isinstance(number := whole_number(value), int):
            return b"%d" % number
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
    advice = f"{HEADER} " * any(isinstance(value, Text) for value in record.values()) + "Name one with on=."
    raise ValueError(f"row {number} has no key column {column!r}, only {list(record)[:20]}. {advice}")


# Find a table's rows by key, in little more memory than the keys' own bytes.

_NUMBER = re.compile(r"\d{1,60}(?:\.\d*)?(?:e\+?\d{1,2})?", re.ASCII).fullmatch


class _ByHash:
    def __init__(self, hashes: Iterable[int]) -> None:
        unsorted = np.fromiter(hashes, np.int64)
        self.rows = np.argsort(unsorted, kind="stable")
        self.hashes = unsorted[self.rows]

    def candidates(self, hashes: list[int]) -> Iterator[tuple[int, int]]:
        """Pairs of a place in the list and a row that has that hash."""
        starts, stops = (np.searchsorted(self.hashes, hashes, side).tolist() for side in ("left", "right"))
        for place, (start, stop) in enumerate(zip(starts, stops, strict=True)):
            for at in range(start, stop):
                yield place, int(self.rows[at])


class Keys:
    def __init__(self, keys: Iterable[bytes], progress: Callable[[], None]) -> None:
        self._bytes, self._ends, self._progress = bytearray(), array("q", [0]), progress
        self._exact = _ByHash(map(self._add, keys))

    def _add(self, key: bytes) -> int:
        self._bytes += key
        self._ends.append(len(self._bytes))
        return hash(key)

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, row: int) -> bytes:
        return bytes(self._bytes[self._ends[row] : self._ends[row + 1]])

    def repeated(self) -> int | None:
        """A row whose key an earlier one has."""
        hashes, rows = self._exact.hashes, self._exact.rows
        suspects = np.flatnonzero(hashes[1:] == hashes[:-1])
        return next((int(rows[at + 1]) for at in suspects if self[rows[at]] == self[rows[at + 1]]), None)

    def find(self, wanted: Sequence[bytes]) -> list[tuple[int, int]]:
        """Pairs of a key's place in the list and a row that has it, in order."""
        candidates = self._exact.candidates(list(map(hash, wanted)))
        return [(place, row) for place, row in candidates if self[row] == wanted[place]]

    def near_misses(self, wanted: Sequence[bytes]) -> list[tuple[bytes, int]]:
        """Pairs of one of these keys, and a row whose key is only spelt in another way."""
        candidates = self._loose.candidates([hash(_loosely(key)) for key in wanted]) if wanted else ()
        return [(wanted[place], row) for place, row in candidates]

    @cached_property
    def _loose(self) -> _ByHash:
        def hashes() -> Iterator[int]:
            for row in range(len(self)):
                self._progress()
                yield hash(_loosely(self[row]))

        return _ByHash(hashes())


def _loosely(key: bytes) -> str:
    """Without what spreadsheets and file systems change: spaces, case, the form of accents, and a number's zeros."""
    plain = unicodedata.normalize("NFKC", text(key)).casefold().strip()
    if _NUMBER(plain):
        whole, _, fraction = f"{Decimal(plain):f}".partition(".")
        return f"{int(whole)}.{fraction.rstrip('0')}"
    return plain
