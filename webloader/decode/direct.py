"""Read arrays from the disk straight into their batch.

For token arrays and labels, making rows costs more than the reading. Like the reader's bulk path
this is only a short cut: at any surprise it gives up, and the row builder decodes the task or names the fault.
"""

from __future__ import annotations

import os
from typing import Any

import numpy as np

from ..storage.files import OpenFiles
from ..tar.fields import member_type
from ..tar.table import Table
from .arrays import npy_layout
from .batches import named
from .collate import Allocate, stack
from .recipe import Recipe


def applies(recipe: Recipe) -> bool:
    plain = recipe.codecs.mode and not recipe.codecs.overrides and not any(recipe.functions())
    names = [name for field in recipe.fields or () for name in field.names]
    numeric = all(member_type(name) in ("npy", "integer") and not name.endswith(".gz") for name in names)
    return bool(plain and names and numeric and recipe.tensor_batches and "*" not in "".join(names))


def direct_batch(recipe: Recipe, table: Table, files: OpenFiles, allocate: Allocate) -> Any:
    """None if it gives up."""
    try:
        layouts = table.layouts.tolist()
        distinct, present = list(set(layouts)), layouts[0].fields
        if any(layout.fields != present or layout.pickled for layout in distinct):
            return None
        descriptors: list[int] = []
        if None in table.data:
            opened = dict(zip(distinct, files.descriptors(layout.file for layout in distinct), strict=True))
            descriptors = list(map(opened.__getitem__, layouts))
        batch = []
        for field in recipe.fields or ():
            column = present.index(name := field.find(present)[0])
            data, sizes, offsets = (cells[:, column].tolist() for cells in (table.data, table.sizes, table.offsets))
            if None in data and member_type(name) == "npy":
                if any(data):  # a joined member, perhaps
                    return None
                batch.append(_read_arrays(descriptors, sizes, offsets, allocate))
                continue
            if None in data:
                places = zip(data, descriptors, sizes, offsets, strict=True)
                data = [os.pread(file, size, at) if cell is None else cell for cell, file, size, at in places]
                if sum(map(len, data)) != sum(sizes):
                    return None
            batch.append(stack(list(map(recipe.codecs.decoder(name), map(bytes, data))), allocate))
    except Exception:
        return None
    return named(recipe, tuple(batch))


def _read_arrays(descriptors: list[int], sizes: list[int], offsets: list[int], allocate: Allocate) -> np.ndarray:
    header, shape, dtype, size = npy_layout(os.pread(descriptors[0], min(sizes[0], 4096), offsets[0]))
    count = len(sizes)
    if sizes.count(size) != count:
        raise ValueError("the arrays differ in size")
    batch, headers = allocate((count, *shape), dtype), np.empty((count, len(header)), np.uint8)
    read = sum(map(os.preadv, descriptors, zip(_rows(headers), _rows(batch), strict=True), offsets))
    if read != size * count or headers.tobytes() != header * count:
        raise ValueError("the arrays differ in type or shape")
    return batch


def _rows(array: np.ndarray) -> list[memoryview]:
    memory, step = array.data.cast("B"), array[0].nbytes
    return [memory[start : start + step] for start in range(0, len(memory), step)]
