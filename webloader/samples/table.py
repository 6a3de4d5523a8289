"""The sample table: samples that are still encoded, on their way from the reader to a worker."""

from __future__ import annotations

import pickle
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from ..common import from_msgpack, to_msgpack
from ..errors import LoaderError, SampleError
from ..storage.files import Archive, File

OVERHEAD = 400  # a sample's footprint beside its members, so that empty ones fill memory too; it decides the order

# A field's *coding* says how its cell holds a value. With none, the cell is a member, and its name picks the decoder.
# With one such as ".wav", it is a member of that extension, and with one such as "<i4" the bytes of a vector.
PICKLED = "pickled"
TEXT = "text"  # in UTF-8
MEMBERS = "members"  # a pickled list, each with its coding
PROBLEM = "problem"  # the text of why there is no value
PARSED = "parsed"  # the value itself, in a table that never leaves its process

_LARGE_MEMBER = 1 << 15  # from here on, a member is copied straight to its place in a message


def is_member(coding: str) -> bool:
    return coding[:1] in ("", ".")


@dataclass(frozen=True, eq=False, slots=True)
class Layout:
    """What many samples have in common."""

    url: str  # without its secrets
    file: File | Archive | None  # where the members lie that are not in the table
    fields: tuple[str, ...]
    source: str | None = None  # its name in a mix
    codings: tuple[str, ...] = ()  # of the fields, unless all are plain members
    matches: int = 0  # how many joins had something for it
    pass_number: int = 0  # if a function may ask for its seed

    def coding(self, field: str) -> str:
        return self.codings[self.fields.index(field)] if self.codings else ""


# A member's offset, its size, and its bytes. Those are None if they are left in a local plain tar, and if they are
# still to be fetched they are the rest of an `Excerpt`. Text in their place says why the reader could not read them.
Cell = tuple[int, int, Any]
Row = tuple[Any, bytes | None, Sequence[Cell]]  # layout, key and members


@dataclass(slots=True)
class Table:
    """A row for each sample, and in the last three arrays a column for each of its layout's fields.

    In a `faulty` table, a row can have an error in place of its layout, or None once that has been reported.
    Such a row has a key only if it takes the place of one of the shard's samples.
    """

    layouts: np.ndarray
    keys: np.ndarray
    offsets: np.ndarray
    sizes: np.ndarray
    data: np.ndarray
    faulty: bool = False
    numbers: np.ndarray | None = None  # in the reader, each sample's number in its index, counted on through the passes

    @classmethod
    def blank(cls, rows: int) -> Table:
        """For rows that are `put` later."""
        cells = np.zeros((rows, 0), np.int64), np.zeros((rows, 0), np.int64), np.empty((rows, 0), object)
        return cls(np.empty(rows, object), np.empty(rows, object), *cells, False, np.zeros(rows, np.int64))

    @classmethod
    def of(cls, rows: Sequence[Row]) -> Table:
        width = max((len(cells) for _, _, cells in rows), default=0)
        blank = [(0, 0, None)] * width
        cells = [value for _, _, row in rows for cell in (*row, *blank[len(row) :]) for value in cell]
        offsets, sizes, data = objects(cells).reshape(len(rows), width, 3).transpose(2, 0, 1)
        layouts, keys = objects([row[0] for row in rows]), objects([row[1] for row in rows])
        faulty = not all(type(row[0]) is Layout for row in rows)
        return cls(layouts, keys, offsets.astype(np.int64), sizes.astype(np.int64), data.copy(), faulty)

    @classmethod
    def joined(cls, tables: Sequence[Table]) -> Table:
        tables = [table for table in tables if len(table.keys)]
        if len(tables) < 2:
            return tables[0] if tables else EMPTY
        width = max(table.data.shape[1] for table in tables)
        columns = zip(*(table._columns(width) for table in tables), strict=True)
        layouts, keys, offsets, sizes, data = map(np.concatenate, columns)
        numbers = None if tables[0].numbers is None else np.concatenate([table.numbers for table in tables])
        return cls(layouts, keys, offsets, sizes, data, any(table.faulty for table in tables), numbers)

    def put(self, rows: np.ndarray, other: Table) -> None:
        assert self.numbers is not None
        width = max(self.data.shape[1], other.data.shape[1])
        _, _, self.offsets, self.sizes, self.data = own = self._columns(width)
        for column, values in zip(own, other._columns(width), strict=True):
            column[rows] = values
        self.faulty, self.numbers[rows] = self.faulty or other.faulty, other.numbers

    def _columns(self, width: int) -> tuple[np.ndarray, ...]:
        cells: tuple[np.ndarray, ...] = self.offsets, self.sizes, self.data
        if missing := width - self.data.shape[1]:
            blanks = np.zeros((len(self), missing), np.int64), np.empty((len(self), missing), object)
            cells = tuple(np.hstack([column, blanks[column.dtype.hasobject]]) for column in cells)
        return self.layouts, self.keys, *cells

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, rows: slice | np.ndarray) -> Table:
        cells = self.offsets[rows], self.sizes[rows], self.data[rows]
        numbers = None if self.numbers is None else self.numbers[rows]
        return Table(self.layouts[rows], self.keys[rows], *cells, self.faulty, numbers)

    def rows(self) -> Iterator[Row]:
        columns = self.layouts, self.keys, self.offsets, self.sizes, self.data
        for layout, key, *cells in zip(*map(np.ndarray.tolist, columns), strict=True):
            yield layout, key, list(zip(*cells, strict=True))

    @property
    def footprints(self) -> np.ndarray:
        """The bytes that each sample counts against `max_memory`."""
        footprints: np.ndarray = self.sizes.sum(1) + OVERHEAD
        return footprints

    @property
    def key_codes(self) -> np.ndarray:
        """A checksum of each key."""
        keys = [key or b"" for key in self.keys.tolist()] if self.faulty else self.keys.tolist()
        return np.fromiter(map(zlib.crc32, keys), "<i8", len(keys))

    @property
    def sound_rows(self) -> np.ndarray:
        """Whether each row is a sample, and not an error or the place of a lost one."""
        return np.array([type(layout) is Layout for layout in self.layouts], bool)

    @property
    def has_sample(self) -> bool:
        return bool(self.sound_rows.any() if self.faulty else len(self))

    @property
    def needs_fetching(self) -> bool:
        return any(type(getattr(layout, "file", None)) is Archive for layout in set(self.layouts.tolist()))

    def errors(self) -> list[LoaderError]:
        return [kind for kind in dict.fromkeys(self.layouts) if isinstance(kind, LoaderError)] if self.faulty else []

    def lose(self, row: int, field: str | None, problem: str) -> None:
        """Make a sample a faulty row."""
        error = SampleError(self.layouts[row].url, text(self.keys[row]), field, problem)
        self.layouts[row], self.sizes[row], self.data[row], self.faulty = error, 0, None, True

    def extended(self, fields: Sequence[Mapping[str, Any] | None]) -> Table:
        """With more fields for each row, if any, beside its members or in their place. Bytes become members."""
        layouts: dict[Any, Layout] = {}
        rows: list[Row] = []
        for (layout, key, cells), extra in zip(self.rows(), fields, strict=True):
            if extra is not None and type(layout) is Layout:
                merged = dict(zip(layout.fields, cells, strict=False))
                codings = {field: layout.coding(field) for field in layout.fields}
                for field, value in extra.items():
                    data = value if isinstance(value, bytes) else pickle.dumps(value)
                    merged[field], codings[field] = (0, len(data), data), PICKLED * (data is not value)
                if (kind := (layout, tuple(merged), tuple(codings.values()) * any(codings.values()))) not in layouts:
                    layouts[kind] = replace(layout, fields=kind[1], codings=kind[2], matches=layout.matches + 1)
                layout, cells = layouts[kind], list(merged.values())
            rows.append((layout, key, cells))
        return replace(Table.of(rows), numbers=self.numbers)

    def expanded(self, items: Sequence[Sequence[Mapping[str, Any]]]) -> Table:
        """A row for each of each sample's items, with their fields, and `#` and a number after its key."""
        own = [each if sound else [None] for each, sound in zip(items, self.sound_rows, strict=True)]
        places = [place for each in own for place in range(len(each))]
        table = self[np.repeat(np.arange(len(self)), list(map(len, own)))].extended([i for each in own for i in each])
        named = zip(table.keys.tolist(), places, table.sound_rows, strict=True)
        table.keys = objects([b"%s#%d" % (key, place) if sound else key for key, place, sound in named])
        table.numbers = None if table.numbers is None else table.numbers + np.array(places, np.int64)
        return table

    def in_passes(self, pass_numbers: Sequence[int]) -> Table:
        pairs = list(zip(self.layouts.tolist(), pass_numbers, strict=True))
        stamped = {(old, n): replace(old, pass_number=n) if type(old) is Layout else old for old, n in set(pairs)}
        return replace(self, layouts=objects(list(map(stamped.__getitem__, pairs))))

    def rows_numbered(self, numbers: np.ndarray) -> np.ndarray:
        """The row that has each of these numbers, or -1."""
        rows = dict(zip([] if self.numbers is None else self.numbers.tolist(), range(len(self)), strict=True))
        return np.array([rows.get(number, -1) for number in numbers.tolist()], np.int64)

    def to_buffers(self) -> list[Any]:
        """Buffers for `from_buffers`. The large members are moved there, so that each can be freed once it is sent."""
        places = np.argwhere(self.sizes >= _LARGE_MEMBER).tolist() if self.sizes.max(initial=0) >= _LARGE_MEMBER else []
        large = [(row, column) for row, column in places if type(self.data[row, column]) is bytes]
        moved = [self.data[place] for place in large]
        for place in large:
            self.data[place] = None
        layouts = self.layouts.tolist()
        numbers = {layout: number for number, layout in enumerate(dict.fromkeys(layouts))}
        kinds = [k and (k.url, k.file, k.fields, k.source, k.codings, 0, k.pass_number) for k in numbers]
        rows = list(map(numbers.__getitem__, layouts)), self.keys.tolist(), self.data.ravel().tolist()
        cells = self.data.shape, self.offsets.tobytes(), self.sizes.tobytes()
        return [to_msgpack((kinds, *rows, *cells, large)), *moved]

    @classmethod
    def from_buffers(cls, buffers: Sequence[Any]) -> Table:
        kinds, numbers, keys, cells, shape, offsets, sizes, large = from_msgpack(buffers[0])
        layouts = objects([kind and _layout(*kind) for kind in kinds])
        data = objects(cells).reshape(shape)
        for place, buffer in zip(large, buffers[1:], strict=True):
            data[place] = buffer
        places = (np.frombuffer(column, np.int64).reshape(shape) for column in (offsets, sizes))
        return cls(layouts[np.array(numbers, np.intp)], objects(keys), next(places), next(places), data, None in kinds)


@lru_cache(1 << 12)  # in a true shuffle nearly every row of a task is from another shard
def _layout(url: str, file: tuple[Any, ...] | None, *rest: Any) -> Layout:
    return Layout(url, (File if isinstance(file[2], int) else Archive)(*file) if file else None, *rest)


def objects(values: Sequence[Any]) -> np.ndarray:
    return np.fromiter(values, object, len(values))


EMPTY = Table.of([])


def text(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")


def encoded(name: str) -> bytes:
    return name.encode("utf-8", "surrogateescape")
