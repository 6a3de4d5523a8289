"""Make a batch column by column, with arrays read from the disk straight into it.

For token arrays, labels and small images, making rows costs as much as decoding. Like the reader's bulk path
this is only a short cut: at any surprise it gives up, and the row builder decodes the task or names the fault.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from itertools import repeat
from typing import Any

import numpy as np

from ..tar.fields import LABELS, extension
from ..tar.table import Table
from . import png
from .arrays import npy_layout
from .batches import is_uniform, named, stack_column
from .collate import Allocate, Unscaled
from .images import ARRAY_MODES
from .limits import check_size
from .members import Decoder, decode_integer
from .packing import Documents, as_tokens, joined
from .recipe import Recipe
from .sample import Members

Mark = Callable[[int], None]
Places = tuple[list[int], list[int], list[int]]  # descriptors, sizes and offsets


def applies(recipe: Recipe) -> bool:
    plain = recipe.fields and not any(field.is_list for field in recipe.fields)
    return bool(plain and not any(recipe.functions()))


def direct_batch(recipe: Recipe, table: Table, members: Members, allocate: Allocate, mark: Mark) -> Any:
    """None if it gives up. Otherwise `unstack` gives the batch's rows back."""
    try:
        batch = []
        for place, (name, data, places) in enumerate(_columns(recipe, table, members)):
            if places and not any(data) and _is_plain_array(recipe, name):
                batch.append(_read_arrays(*places, allocate))
            elif (images := _decoded_pngs(recipe, name, data, places, mark)) is not None:
                batch.append(stack_column(recipe, place, images, [], allocate))
            elif is_uniform(values := _decoded(members.decoder(name), data, places, mark)):
                batch.append(stack_column(recipe, place, values, [], allocate))
            else:
                return None
    except Exception:
        return None
    return named(recipe, tuple(batch))


def direct_documents(
    recipe: Recipe, table: Table, members: Members, separator: int | None, allocate: Allocate, mark: Mark
) -> Documents | None:
    """The only field's tokens, end to end, or None if it gives up."""
    try:
        ((name, data, places),) = _columns(recipe, table, members)
        if places and not any(data) and _is_plain_array(recipe, name):
            return _read_documents(*places, separator, allocate)
        return joined(list(map(as_tokens, _decoded(members.decoder(name), data, places, mark))), separator, allocate)
    except Exception:
        return None


def _columns(recipe: Recipe, table: Table, members: Members) -> Iterator[tuple[str, list[Any], Places | None]]:
    """For each field its member's name, the bytes that came with the table, and where the others lie."""
    layouts = table.layouts.tolist()
    distinct, present = list(set(layouts)), layouts[0].fields
    if any(layout.fields != present or layout.pickled for layout in distinct):
        raise ValueError("the samples differ in their members")
    descriptors: list[int] = []
    for field in recipe.fields or ():
        column = present.index(name := field.find([*present, *LABELS])[0])
        if None not in (data := table.data[:, column].tolist()):
            yield name, data, None
            continue
        if not descriptors:
            opened = members.files.descriptors(layout.file for layout in distinct)  # it fails unless all are plain
            descriptors = list(map(dict(zip(distinct, opened, strict=True)).__getitem__, layouts))
        yield name, data, (descriptors, table.sizes[:, column].tolist(), table.offsets[:, column].tolist())


def _is_plain_array(recipe: Recipe, name: str) -> bool:
    codecs = recipe.codecs
    return bool(name.rpartition(".")[2] == "npy" and codecs.mode and not codecs.overrides and recipe.tensor_batches)


def _read(cell: Any, descriptor: int, size: int, offset: int) -> Any:
    if cell is None and len(cell := os.pread(descriptor, size, offset)) != size:
        raise EOFError
    return cell


def _decoded(decode: Decoder, data: list[Any], places: Places | None, mark: Mark) -> list[Any]:
    cells = map(_read, data, *places) if places else data
    if decode is decode_integer:  # it cannot end a worker, and costs less than saying where it is
        return list(map(decode, cells))
    try:
        return [mark(row) or decode(bytes(cell)) for row, cell in enumerate(cells)]  # type: ignore[func-returns-value]
    finally:
        mark(-1)


def _decoded_pngs(recipe: Recipe, name: str, data: list[Any], places: Places | None, mark: Mark) -> list[Any] | None:
    """If all have one header, what follows from that is worked out once."""
    codecs = recipe.codecs
    if extension(name) != "png" or name.endswith(".gz") or codecs.overrides or codecs.mode not in ARRAY_MODES:
        return None
    files = list(map(bytes, map(_read, data, *places) if places else data))
    header, target = files[0][: png.HEADER_SIZE], ARRAY_MODES[codecs.mode]
    if not header.startswith(png.SIGNATURE) or not all(map(bytes.startswith, files, repeat(header))):
        return None
    check_size(*png.shape(header), codecs.max_pixels)
    if (decode := png.decoder(header, target)) is None:
        return None
    images = _decoded(decode, files, None, mark)
    return images if codecs.mode.endswith("8") else [image.view(Unscaled) for image in images]


def _read_arrays(descriptors: list[int], sizes: list[int], offsets: list[int], allocate: Allocate) -> np.ndarray:
    header, shape, dtype, size = npy_layout(os.pread(descriptors[0], min(sizes[0], 4096), offsets[0]))
    count = len(sizes)
    if sizes.count(size) != count or not shape:
        raise ValueError("the arrays differ in size, or are scalars")
    batch, headers = allocate((count, *shape), dtype), np.empty((count, len(header)), np.uint8)
    read = sum(map(os.preadv, descriptors, zip(_rows(headers), _rows(batch), strict=True), offsets))
    if read != size * count or headers.tobytes() != header * count:
        raise ValueError("the arrays differ in type or shape")
    return batch


def _read_documents(
    descriptors: list[int], sizes: list[int], offsets: list[int], separator: int | None, allocate: Allocate
) -> Documents:
    """They keep their type, if the separator has room in it."""
    header, _, dtype, _ = npy_layout(os.pread(descriptors[0], min(sizes[0], 4096), offsets[0]))
    if dtype.kind not in "iu" or not np.can_cast(dtype, np.int64):
        raise ValueError("they are no tokens")
    lengths, gap = (np.array(sizes) - len(header)) // dtype.itemsize, int(separator is not None)
    ends = np.cumsum(lengths + gap)
    tokens, headers = allocate((int(ends[-1]),), dtype), np.empty((len(sizes), len(header)), np.uint8)
    memory, spans = tokens.data, zip((ends - gap - lengths).tolist(), (ends - gap).tolist(), strict=True)
    buffers = zip(_rows(headers), (memory[start:stop] for start, stop in spans), strict=True)
    if sum(map(os.preadv, descriptors, buffers, offsets)) != sum(sizes):
        raise EOFError
    for found, length in set(zip(headers.view(f"V{len(header)}").ravel().tolist(), lengths.tolist(), strict=True)):
        if npy_layout(found)[:3] != (found, (length,), dtype):
            raise ValueError("the arrays differ in type, or are not what their sizes suggest")
    if separator is not None:
        if not np.iinfo(dtype).min <= separator <= np.iinfo(dtype).max:
            tokens = tokens.astype(np.int64)
        tokens[ends - 1] = separator
    return Documents(tokens, ends)


def _rows(array: np.ndarray) -> list[memoryview]:
    memory, step = array.data.cast("B"), array[0].nbytes
    return [memory[start : start + step] for start in range(0, len(memory), step)]
