"""Decode one field of all a task's samples at once, straight into the batch.

For token arrays, labels and small images, going sample by sample costs more than the decoding. Like the kernels that
it calls, this gives up at any surprise, and the row builder then gives the field's values or names the fault.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import pairwise
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from .. import kernels
from ..samples.fields import LABELS, Field
from ..samples.table import MEMBERS, PARSED, Layout, Table, is_member
from . import images, png
from .arrays import npy_layout
from .batches import is_planar
from .collate import Allocate, empty_batch, for_user
from .crops import fusable, size_of
from .headers import check_size
from .members import Decoder
from .recipe import Recipe
from .sample import Members

Mark = Callable[[int], None]  # says which row is being decoded, in case it ends the worker

_CHEAP = ("integer", "text", "json", "bytes", None)  # decoders that cannot end a worker, and cost little to run twice
_LARGEST_SMALL_IMAGE = 1 << 18  # pixels; the worker shows no progress while the kernel runs
_NPY_HEADER = 1 << 12


class Column(NamedTuple):
    """A field's value for each row of the table. Unless it is `filled`, it is only the room for them."""

    values: Any
    filled: bool = True


class _Cells(NamedTuple):
    """One member of each sample."""

    data: list[Any]  # None where it lies in a file
    places: np.ndarray  # for each, a descriptor, an offset and a size

    def read(self, row: int, most: int | None = None) -> bytes:
        if (data := self.data[row]) is not None:
            return bytes(memoryview(data)[:most])
        descriptor, offset, size = self.places[row].tolist()
        size = min(size, most or size)
        if len(data := os.pread(descriptor, size, offset)) < size:
            raise EOFError
        return data


class ColumnDecoder:
    """`allocate` gives a batch's memory. It is None if the rows will not be stacked."""

    def __init__(self, recipe: Recipe, members: Members, table: Table, allocate: Allocate | None, mark: Mark) -> None:
        self._recipe, self._members, self._table, self._allocate, self._mark = recipe, members, table, allocate, mark
        self._layouts = table.layouts.tolist()
        self._distinct = list(set(self._layouts))

    def column(self, place: int) -> Column | None:
        try:
            return self._column(place)
        except Exception:
            return None

    def _column(self, place: int) -> Column | None:
        recipe, codecs = self._recipe, self._recipe.codecs
        assert recipe.fields
        if (names := self._names(recipe.fields[place])) is None:
            return None
        chain, stored = recipe.chain(place), {(name, own.coding(name)) for own, name in names.items()}
        name, coding = min(stored)
        if not all(is_member(other) for _, other in stored):
            return None if chain or len(stored) > 1 else self._values(name, coding, names)
        choice = codecs.choice(name, coding)
        if callable(choice) or any(other[0].endswith(".gz") or codecs.choice(*other) != choice for other in stored):
            return None
        if choice in images.ARRAY_MODES and self._allocate:
            if len(chain) == 1 and (crop := fusable(chain[0])):
                return Column(self._image_batch(place, choice, *size_of(crop)), filled=False)
            return None if chain else self._pngs(place, choice, self._members.decoder(name, coding), names)
        if choice in _CHEAP and not chain:
            cells = self._cells(names)
            data = cells.data if set(map(type, cells.data)) == {bytes} else map(cells.read, range(len(cells.data)))
            return Column(list(map(self._members.decoder(name, coding), data)))
        return self._arrays(self._cells(names)) if choice == "npy" and not chain and kernels.instructions else None

    def _names(self, field: Field) -> dict[Layout, str] | None:
        """For each layout, the member that gives the field. None unless each has just one."""
        if field.is_list or field.find(LABELS):
            return None
        found = {present: field.find(present) for present in set(map(attrgetter("fields"), self._distinct))}
        return {layout: found[layout.fields][0] for layout in self._distinct} if all(found.values()) else None

    def _where(self, names: dict[Layout, str]) -> Any:
        """The index of their cells."""
        columns = {layout: layout.fields.index(name) for layout, name in names.items()}
        if len(distinct := set(columns.values())) == 1:
            return slice(None), *distinct
        return np.arange(len(self._table)), list(map(columns.__getitem__, self._layouts))

    def _values(self, name: str, coding: str, names: dict[Layout, str]) -> Column | None:
        if coding == MEMBERS or name in self._recipe.codecs.overrides:
            return None
        data = self._table.data[self._where(names)].tolist()
        return Column(list(map(self._members.decoder(name, coding), data if coding == PARSED else map(bytes, data))))

    def _cells(self, names: dict[Layout, str]) -> _Cells:
        table, cells = self._table, self._where(names)
        data, places = table.data[cells].tolist(), np.empty((len(table), 3), np.int64)
        places[:, 0] = self._descriptors if None in data else -1
        places[:, 1], places[:, 2] = table.offsets[cells], table.sizes[cells]
        return _Cells(data, places)

    @cached_property
    def _descriptors(self) -> list[int]:
        """It fails unless all the shards are local and plain."""
        opened = self._members.files.descriptors(map(attrgetter("file"), self._distinct))
        return list(map(dict(zip(self._distinct, opened, strict=True)).__getitem__, self._layouts))

    def _image_batch(self, place: int, mode: str, height: int, width: int) -> np.ndarray:
        assert self._allocate
        shape, dtype = images.array_type(mode, height, width)
        return empty_batch(len(self._table), shape, dtype, self._allocate, is_planar(self._recipe, place))

    def _pngs(self, place: int, mode: str, decode: Decoder, names: dict[Layout, str]) -> Column | None:
        """Small images of one size, of which the first is a PNG."""
        cells = self._cells(names)
        if not kernels.instructions or not (header := cells.read(0, png.HEADER_SIZE)).startswith(png.SIGNATURE):
            return None
        check_size(*png.shape(header), min(self._recipe.codecs.max_pixels, _LARGEST_SMALL_IMAGE))
        batch, row = self._image_batch(place, mode, *png.shape(header)), 0
        while (row := png.decode_batch(cells.data, cells.places, row, batch)) < len(batch):
            self._mark(row)
            image = for_user(decode(cells.read(row)))
            self._mark(-1)
            if image.shape != batch.shape[1:]:
                return None
            batch[row], row = image, row + 1
        return Column(batch)

    def _arrays(self, cells: _Cells) -> Column | None:
        """Arrays of one shape, or vectors of any lengths, that have one type."""
        header, shape, dtype, size = npy_layout(cells.read(0, _NPY_HEADER))
        if size < 0 or not shape:
            return None
        count, lengths = len(cells.data), (cells.places[:, 2] - len(header)) // dtype.itemsize
        is_batch = self._allocate is not None and bool((cells.places[:, 2] == size).all())
        values = (self._allocate if self._allocate and is_batch else np.empty)((int(lengths.sum()),), dtype)
        headers = np.empty(count, f"V{len(header)}")
        if not kernels.native.gather(cells.data, cells.places, headers.view(np.uint8), values.view(np.uint8)):
            return None
        if is_batch:
            return Column(values.reshape(count, *shape)) if headers.tobytes() == header * count else None
        for found, length in set(zip(headers.tolist(), lengths.tolist(), strict=True)):
            if npy_layout(found)[:3] != (found, (length,), dtype):
                return None
        values.flags.writeable = False  # so that a user gets a copy, which does not keep the others alive
        return Column(_pieces(values, lengths))


def _pieces(values: np.ndarray, lengths: np.ndarray) -> Sequence[np.ndarray]:
    return [values[start:stop] for start, stop in pairwise([0, *lengths.cumsum().tolist()])]
