"""Walk one shard for its part of an index."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

import numpy as np
from zlib_ng.zlib_ng import crc32

from ..errors import SampleError, ShardError
from ..storage.access import Unreadable
from ..storage.compression import MAGIC_SIZE, detect
from ..storage.files import File, FileBuffer, OpenFiles
from ..tar.fields import Selection
from ..tar.grouping import Grouper
from ..tar.table import Table
from ..tar.walk import Damaged
from .format import RECORD, TINY, ShardIndex


def not_plain(url: str, what: str) -> ShardError:
    return ShardError(
        url,
        f'it is {what}, and shuffle="all" and ShardDataset need local plain tars. '
        "Make those with `webloader repack`, or shuffle in a window, as with shuffle=10_000.",
    )


def index_shard(url: str, file: File, last_dot: bool, progress: Callable[[], None]) -> ShardIndex:
    if file.size < 0:
        return ShardIndex(b"", b"", b"", b"", [], [], ["No such file or directory. Check the path.", None])
    try:
        with closing(OpenFiles()) as files:
            if kind := detect(files.read(file, min(MAGIC_SIZE, file.size), 0)):
                raise not_plain(url, f"compressed with {kind}")
        return _indexed(file, last_dot, progress)
    except Unreadable as error:  # it may pass, so it is not stored
        raise ShardError(url, str(error)) from None


def _indexed(file: File, last_dot: bool, progress: Callable[[], None]) -> ShardIndex:
    selection = Selection(None, sys.maxsize, last_dot, inline=TINY, keep_last_sample=True)
    table, damage = _samples(file, selection, progress)
    if table.faulty or len(set(table.keys)) < len(table):  # it may be unsorted, which takes a slower walk
        table, damage = _samples(file, replace(selection, scattered=True), progress)
    layouts, keys = table.layouts.tolist(), table.keys.tolist()
    faults = [[n, error.field, error.args[3]] for n, error in enumerate(layouts) if isinstance(error, SampleError)]
    fields = [getattr(layout, "fields", ()) for layout in layouts]
    kinds = {kind: number for number, kind in enumerate(dict.fromkeys(fields))}
    widths, records = np.array(list(map(len, fields)), int), np.zeros(len(table), RECORD)
    records["kind"], records["key_size"] = list(map(kinds.__getitem__, fields)), list(map(len, keys))
    records["member"] = widths.cumsum() - widths
    records["key"] = records["key_size"].cumsum(dtype=np.int64) - records["key_size"]
    for row, column in np.argwhere((table.sizes > 0) & (table.sizes <= TINY)).tolist():
        if (data := table.data[row, column]) and data[-1]:  # zeros at its end would pass for padding
            table.offsets[row, column], table.sizes[row, column] = (
                int.from_bytes(data, "little", signed=len(data) == TINY),
                -len(data),
            )
    members = np.stack([table.offsets, table.sizes], 2)[np.arange(table.sizes.shape[1]) < widths[:, None]]
    hashes = np.array(list(map(crc32, keys)), "<u4")
    parts = records.tobytes(), members.astype("<i8").tobytes(), b"".join(keys), hashes.tobytes()
    return ShardIndex(*parts, list(map(list, kinds)), faults, damage)


def _samples(file: File, selection: Selection, progress: Callable[[], None]) -> tuple[Table, list[object] | None]:
    tables: list[Table] = []
    with closing(OpenFiles()) as files:
        grouper = Grouper(file.path, FileBuffer(file, files, progress), selection, sys.maxsize, progress)
        try:
            # In the slower walk, only a sample that is already refused can have a stray.
            tables.extend(run.table for run in grouper.runs(0) if not (run.stray and selection.scattered))
        except Damaged as error:
            return Table.joined(tables), [str(error), error.offset]
    return Table.joined(tables), None
