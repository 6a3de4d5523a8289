"""Walk one shard for its part of an index."""

from __future__ import annotations

import os
import sys
from array import array
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import Any

import numpy as np
from zlib_ng import zlib_ng

from ..errors import SampleError, ShardError
from ..formats.json_lines import LineWalker
from ..formats.reader import plain_file
from ..formats.tar_samples import Grouper
from ..formats.walker import Damaged, SampleRun, Walker
from ..samples.fields import Selection
from ..samples.lines import NAMES_ITS_KEY
from ..samples.table import Table, objects
from ..storage.access import CHUNK, TAR, Access, Unreadable, format_of, label, scheme
from ..storage.compression import (
    LONGEST_HEADER,
    WINDOW,
    Corrupt,
    SeekPoint,
    detect_in,
    inflate,
    inflate_from_block,
    inflate_in_steps,
    likely_blocks,
    wants_point,
)
from ..storage.excerpts import TINY, checksum
from ..storage.fetch import fetch_ahead
from ..storage.files import Buffer, ChunkBuffer, FileBuffer, OpenFiles, probe
from .format import OWN_KEY, Head, Samples, encode_part

_READ_AHEAD = 4 * CHUNK
_LONGEST_LINE = 1 << 28


def index_shard(
    url: str, stamp: str, access: Access, progress: Callable[[], None], *, last_dot: bool, portable: bool
) -> bytes:
    """A `portable` part has checksums even of a local plain tar, of which otherwise only the headers are read."""
    selection = Selection(None, sys.maxsize, last_dot, inline=sys.maxsize if portable else TINY, keep_last_sample=True)
    try:
        walk = _Walk(url, access, selection, progress)
        may_be_unsorted = walk.table.faulty or len(set(walk.table.keys)) < len(walk.table)
        if may_be_unsorted and format_of(url) == TAR:  # that takes a slower walk
            walk = _Walk(url, access, replace(selection, scattered=True), progress)
    except Unreadable as error:  # unlike damage it may pass, so it is not stored
        raise ShardError(label(url), str(error)) from None
    return walk.part(stamp, None if scheme(url) else probe(os.path.join(access.folder, url)))


class _SummingGrouper(Grouper):
    """Keeps checksums in place of bytes, so that a sample which waits for the shard's end takes no room."""

    def _member(self, offset: int, size: int) -> Any:
        return checksum(super()._member(offset, size))


class _SummingLineWalker(LineWalker):
    """Keys are not stored, only whether a line names its own, so that one index serves any key column."""

    def runs(self, start: int, first: int = 0) -> Iterator[SampleRun]:
        for lines in self.lines(start, _LONGEST_LINE):
            keys = [OWN_KEY if line and NAMES_ITS_KEY in line else b"" for line in lines.data]
            table = self._table(lines, keys, [checksum(line or b"") for line in lines.data])
            if lines.data[0] is None:
                table.lose(0, None, f"its line has over {_LONGEST_LINE:,} bytes, which is an index's fixed limit.")
            yield SampleRun(table, lines.ends)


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
                if format_of(url) == TAR:
                    walker: Walker = _SummingGrouper(label(url), buffer, selection, sys.maxsize, progress)
                else:
                    walker = _SummingLineWalker(label(url), buffer, selection, progress)
                tables.extend(self._tables(walker))
            except (Damaged, Corrupt) as error:
                self._damage = [str(error), getattr(error, "offset", None)]
        self.table = Table.joined(tables)

    def _tables(self, walker: Walker) -> Iterator[Table]:
        samples, inflater = 0, self._inflater
        for run in walker.runs(0):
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
        starts = table.offsets.min(1, initial=sizes[1], where=(table.offsets > 0) | (table.sizes > 0))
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


# Find a compressed shard's seek points while it is inflated, with the compression libraries alone.

_STEP = 1 << 14  # stored bytes; a reader fetches up to this much beyond what it needs
_REMEMBERED = 24 * CHUNK  # a step of deflate gives up to 1,032 times its size
_FARTHEST_BACK = 32  # steps that are searched for a block
_PROOF = 66_000  # bytes that a guess must give rightly: more than a stored block holds, whose data may imitate one
_REFERRING = WINDOW + 258  # bytes after a point that may have been copied from before it
_PLACES = np.arange(WINDOW)


class _Recent:
    """The latest bytes of a stream."""

    def __init__(self) -> None:
        self._chunks: deque[tuple[int, bytes]] = deque()
        self.start = self.end = 0

    def add(self, chunk: bytes) -> None:
        self._chunks.append((self.end, chunk))
        self.end += len(chunk)
        while self.end - self.start - len(self._chunks[0][1]) > _REMEMBERED:
            self.start += len(self._chunks.popleft()[1])

    def between(self, start: int, stop: int) -> bytes:
        within = ((at, chunk) for at, chunk in self._chunks if at < stop and at + len(chunk) > start)
        return b"".join(chunk[max(start - at, 0) : stop - at] for at, chunk in within)


class Inflater:
    """Whoever takes its `chunks` says where points are wanted, and each is then put shortly before that place."""

    def __init__(self, stored: Iterator[bytes]) -> None:
        self._stored, self._archive = _Recent(), _Recent()
        self.compression, self._source = detect_in(stored)
        # If it was compressed twice, no place in the file answers to one in the archive.
        self._nested: str | None = None
        self.points = [SeekPoint()]
        self._stream_starts = [SeekPoint()]
        self._used, self._given = array("q"), array("q")  # after each step, the stored bytes and the archive's
        self._wanted: deque[int] = deque()
        self._failures = self._pause = 0

    @property
    def stored_size(self) -> int:
        return self._stored.end

    @property
    def archive_size(self) -> int:
        return self._archive.end

    def want_point(self, offset: int) -> None:
        if not self._nested:
            self._wanted.append(offset)

    def finish(self) -> None:
        while self._wanted:
            self._add_point(self._wanted.popleft())

    def stored_ends(self, offsets: np.ndarray) -> np.ndarray:
        """How much of the file it takes to inflate up to each of these."""
        if self._nested:
            return np.full(len(offsets), self.stored_size)
        ends = np.array([*self._used, self.stored_size])
        return np.asarray(ends[np.searchsorted(np.array(self._given, np.int64), offsets)])

    def chunks(self) -> Iterator[bytes]:
        chunks = self._inflated(self.compression) if self.compression else self._remembered()
        self._nested, chunks = detect_in(chunks) if self.compression else (None, chunks)
        for chunk in inflate(chunks, self._nested) if self._nested else chunks:
            self._archive.add(chunk)
            yield chunk
            while self._wanted and self._wanted[0] < self._settled():
                self._add_point(self._wanted.popleft())

    def _settled(self) -> int:
        """The offset before which points can be proved. The latest step may yet give more, so it does not count."""
        return min(self._archive.end - CHUNK, self._given[-2] if len(self._given) > 1 else 0)

    def _remembered(self) -> Iterator[bytes]:
        for chunk in self._source:
            self._stored.add(chunk)
            yield chunk

    def _inflated(self, kind: str) -> Iterator[bytes]:
        outputs: list[bytes] = []
        given = passed_on = 0
        try:
            for output, used, stream_start in inflate_in_steps(self._remembered(), kind, _STEP):
                if stream_start:
                    self._stream_starts.append(SeekPoint(8 * stream_start, given))
                given += len(output)
                if self._used and self._used[-1] == used:
                    self._given[-1] = given
                else:
                    self._used.append(used)
                    self._given.append(given)
                outputs.append(output)
                if given - passed_on >= CHUNK:
                    yield b"".join(outputs)
                    outputs, passed_on = [], given
        except Corrupt:
            yield from filter(None, [b"".join(outputs)])
            raise
        yield from filter(None, [b"".join(outputs)])

    def _add_point(self, offset: int) -> None:
        starts = self._stream_starts
        point = max(starts[bisect_right(starts, offset, key=lambda start: start.offset) - 1], self.points[-1], key=_bit)
        self._pause -= 1
        if self.compression == "gzip" and offset - point.offset > 2 * WINDOW and self._pause < 0:
            block = self._block_before(offset, point.bit)
            self._failures = 0 if block else self._failures + 1
            self._pause = 2 ** min(self._failures // 2, 8) - 1  # some compressors leave none, and searching is slow
            point = block or point
        if point.offset > self.points[-1].offset:
            self.points.append(point)

    def _block_before(self, offset: int, earliest_bit: int) -> SeekPoint | None:
        last = min(bisect_right(self._given, offset), len(self._used) - 1)
        for step in range(last, max(last - _FARTHEST_BACK, -1), -1):
            start = self._used[step - 1] if step else 0
            if start < self._stored.start or 8 * self._used[step] <= earliest_bit:
                break
            for bit in likely_blocks(self._stored.between(start, self._used[step] + LONGEST_HEADER)):
                if 8 * start + bit > earliest_bit and (point := self._confirmed(8 * start + bit, step, offset)):
                    return point
        return None

    def _confirmed(self, bit: int, step: int, latest: int) -> SeekPoint | None:
        """The point, if inflating from this bit gives the archive's own bytes."""
        if self._given[step] > self._archive.end:
            return None
        # How much comes out up to the end of its step tells where in the archive it would be.
        to_end = self._stored.between(bit // 8, self._used[step])
        offset = self._given[step] - len(_inflated(bit, bytes(WINDOW), to_end, _REMEMBERED))
        if not self._archive.start + WINDOW <= offset <= min(latest, self._archive.end - _PROOF):
            return None
        enough = min(bisect_left(self._given, offset + _PROOF), len(self._used) - 1)
        stored = self._stored.between(bit // 8, self._used[enough])
        window, expected = (
            self._archive.between(offset - WINDOW, offset),
            self._archive.between(offset, offset + _PROOF),
        )
        window = _needed(window, bit, stored, expected)
        if _inflated(bit, window, stored, _PROOF) != expected:
            return None
        return SeekPoint(bit, offset, zlib_ng.compress(window, 1))


def _bit(point: SeekPoint) -> int:
    return point.bit


def _inflated(bit: int, window: bytes, stored: bytes, most: int) -> bytes:
    """As much as comes out."""
    output = b""
    with suppress(Corrupt):
        for chunk in inflate_from_block(bit % 8, window, iter([stored]), min(most, CHUNK)):
            if len(output := output + chunk) >= most:
                break
    return output[:most]


def _needed(window: bytes, bit: int, stored: bytes, expected: bytes) -> bytes:
    """The window with zeros for the bytes that nothing refers to, which are most of them.

    Two false windows show which those are. Each byte in them holds half of its own place, and in the second the top bit
    is the opposite of the true one, so whatever is copied from there stands out.
    """
    true = np.frombuffer(window, np.uint8)
    halves = _PLACES.astype(np.uint8), (_PLACES >> 8).astype(np.uint8) | ~true & 0x80
    low, high = (np.frombuffer(_inflated(bit, half.tobytes(), stored, _REFERRING), np.uint8) for half in halves)
    copied = high != np.frombuffer(expected, np.uint8, len(high))
    places = (high[copied].astype(np.intp) & 0x7F) << 8 | low[copied]
    needed = np.zeros(WINDOW, np.uint8)
    needed[places] = true[places]
    return needed.tobytes()
