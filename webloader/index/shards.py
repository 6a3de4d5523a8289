"""Walk one shard for its part of an index."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import SampleError, ShardError
from ..storage.access import CHUNK, Access, Unreadable
from ..storage.buffers import Buffer, ChunkBuffer
from ..storage.compression import Corrupt
from ..storage.excerpts import TINY, checksum
from ..storage.fetch import fetch_ahead
from ..storage.files import FileBuffer, OpenFiles, probe
from ..storage.seeking import SeekPoint, wants_point
from ..storage.urls import label, scheme
from ..tar.fields import Selection
from ..tar.grouping import Grouper
from ..tar.reader import plain_file
from ..tar.table import Table, objects
from ..tar.walk import Damaged
from .format2 import Head, Samples, encode_part
from .points import Inflater

_READ_AHEAD = 4 * CHUNK


def index_shard(
    url: str, stamp: str, access: Access, progress: Callable[[], None], *, last_dot: bool, portable: bool
) -> bytes:
    """A `portable` part has checksums even of a local plain tar, of which otherwise only the headers are read."""
    selection = Selection(None, sys.maxsize, last_dot, inline=sys.maxsize if portable else TINY, keep_last_sample=True)
    try:
        walk = _Walk(url, access, selection, progress)
        if walk.table.faulty or len(set(walk.table.keys)) < len(walk.table):  # it may be unsorted: a slower walk
            walk = _Walk(url, access, replace(selection, scattered=True), progress)
    except Unreadable as error:  # unlike damage it may pass, so it is not stored
        raise ShardError(label(url), str(error)) from None
    return walk.part(stamp, None if scheme(url) else probe(os.path.join(access.folder, url)))


class _SummingGrouper(Grouper):
    """Keeps checksums in place of bytes, so that a sample which waits for the shard's end takes no room."""

    def _member(self, offset: int, size: int) -> Any:
        return checksum(super()._member(offset, size))


class _Walk:
    def __init__(self, url: str, access: Access, selection: Selection, progress: Callable[[], None]) -> None:
        self._selection = selection
        self._inflater: Inflater | None = None
        self._damage: list[Any] | None = None
        tables: list[Table] = []
        with ExitStack() as stack:
            self._files = stack.enter_context(closing(OpenFiles()))
            self._file = plain_file(url, access, self._files)
            try:
                if self._file:
                    buffer: Buffer = FileBuffer(self._file, self._files, progress)
                else:
                    stored = stack.enter_context(closing(fetch_ahead(url, _READ_AHEAD, access, progress)))
                    self._inflater = Inflater(stored)
                    buffer = ChunkBuffer(self._inflater.chunks(), 0)
                tables.extend(self._tables(_SummingGrouper(label(url), buffer, selection, sys.maxsize, progress)))
            except (Damaged, Corrupt) as error:
                self._damage = [str(error), getattr(error, "offset", None)]
        self.table = Table.joined(tables)

    def _tables(self, grouper: Grouper) -> Iterator[Table]:
        samples, inflater = 0, self._inflater
        for run in grouper.runs(0):
            # In the slower walk, only a sample that is already refused can have a stray.
            if run.stray and self._selection.scattered:
                continue
            for end in run.ends if inflater and inflater.compression else ():
                samples += 1
                if end and wants_point(samples, end):
                    inflater.want_point(end)  # type: ignore[union-attr]
            yield self._summed(run.table)

    def _summed(self, table: Table) -> Table:
        unread = np.equal(table.data, None)  # type: ignore[call-overload]
        read = table.data[~unread].tolist()
        table.data[~unread] = objects([checksum(data) if type(data) is bytes else data for data in read])
        if self._file:  # these are links
            for place in map(tuple, np.argwhere(unread & (table.sizes > 0) & (table.sizes <= self._selection.inline))):
                table.data[place] = checksum(self._files.read(self._file, table.sizes[place], table.offsets[place]))
        return table

    def part(self, stamp: str, probed: int | None) -> bytes:
        table, inflater = self.table, self._inflater
        layouts = table.layouts.tolist()
        faults = [[n, error.field, error.args[3]] for n, error in enumerate(layouts) if isinstance(error, SampleError)]
        fields = [getattr(layout, "fields", ()) for layout in layouts]
        kinds = {kind: number for number, kind in enumerate(dict.fromkeys(fields))}
        checksums = np.where(table.data.astype(bool), table.data, 0)
        members = np.stack([column.astype(np.uint64) for column in (table.offsets, table.sizes, checksums)], 2)
        if inflater:
            inflater.finish()
            sizes, points = (inflater.stored_size, inflater.archive_size), inflater.points
        else:
            sizes, points = (self._file.size, self._file.size), [SeekPoint()]  # type: ignore[union-attr]
        starts = table.offsets.min(1, initial=sizes[1], where=table.offsets > 0)
        ends = (table.offsets + table.sizes).max(1, initial=0)
        samples = Samples(
            np.array(list(map(kinds.__getitem__, fields)), int),
            table.keys.tolist(),
            members,
            inflater.stored_ends(ends) if inflater else ends,
        )
        head = Head(
            size=sizes[0],
            stamp=stamp,
            last_dot=self._selection.last_dot,
            compression=inflater.compression if inflater else None,
            archive_size=sizes[1],
            points=len(points),
            kinds=list(map(list, kinds)),
            faults=faults,
            damage=self._damage,
            probe=probed,
        )
        return encode_part(head, samples, points, np.searchsorted([p.offset for p in points], starts, "right") - 1)
