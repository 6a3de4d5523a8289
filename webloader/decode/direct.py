"""Read arrays from the disk straight into their batch.

For token arrays and labels, making rows costs more than the reading. Like the reader's bulk path
this is only a short cut: at any surprise it gives up, and `Rows` decodes the task or names the fault.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..tar.fields import member_type
from ..tar.table import MOST_OPEN, Files, Layout, Sample
from .arrays import npy_layout
from .collate import Allocate, stack
from .recipe import Recipe


def applies(recipe: Recipe) -> bool:
    plain = recipe.codecs.mode and not recipe.codecs.overrides and not any(recipe.functions())
    names = [name for field in recipe.fields or () for name in field.names]
    numeric = all(member_type(name) in ("npy", "integer") and not name.endswith(".gz") for name in names)
    return bool(plain and names and numeric and recipe.tensor_batches)


def direct_batch(recipe: Recipe, samples: Sequence[Sample], files: Files, allocate: Allocate) -> tuple[Any, ...] | None:
    layouts, _, members = zip(*samples, strict=True)
    distinct, present = set(layouts), layouts[0].fields
    if len(distinct) > MOST_OPEN or any(layout.fields != present for layout in distinct):
        return None
    columns = dict(zip(present, zip(*members, strict=True), strict=True))
    batch = []
    try:
        for field in recipe.fields or ():
            name = next(name for name in field.names if name in columns)
            if type(columns[name][0]) is bytes:
                batch.append(stack(list(map(recipe.codecs.decoder(name), columns[name])), allocate))
            else:
                batch.append(_read_arrays(layouts, columns[name], files, allocate))
    except Exception:
        return None
    return tuple(batch)


def _read_arrays(layouts: Sequence[Layout], places: Sequence[Any], files: Files, allocate: Allocate) -> np.ndarray:
    sizes, offsets = zip(*places, strict=True)
    header, shape, dtype, size = npy_layout(files.read(layouts[0], min(sizes[0], 4096), offsets[0]))
    count = len(sizes)
    if sizes.count(size) != count:
        raise ValueError("the arrays differ in size")
    batch, headers = allocate((count, *shape), dtype), np.empty((count, len(header)), np.uint8)
    descriptors = {layout: files.descriptor(layout) for layout in set(layouts)}
    buffers = zip(_rows(headers), _rows(batch), strict=True)
    read = sum(map(os.preadv, map(descriptors.__getitem__, layouts), buffers, offsets))
    if read != size * count or headers.tobytes() != header * count:
        raise ValueError("the arrays differ in type or shape")
    return batch


def _rows(array: np.ndarray) -> list[memoryview]:
    memory, step = array.data.cast("B"), array[0].nbytes
    return [memory[start : start + step] for start in range(0, len(memory), step)]
