"""Read samples from one shard, knowing at every moment how to get back to the same place."""

from __future__ import annotations

import logging
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from ..errors import SampleError, ShardError, StateError
from ..storage.access import CHUNK, Access, Unreadable
from ..storage.buffers import Buffer
from ..storage.fetch import can_seek
from ..storage.files import FileBuffer
from ..storage.streams import StreamBuffer
from ..storage.urls import label, scheme
from .fields import Selection
from .grouping import LATE, OVERHEAD, Group, Grouper, NeedsHistory
from .table import Sample
from .walk import Damaged

log = logging.getLogger("webloader")
_LOCAL_AHEAD = CHUNK  # there is no latency to hide on a disk, only the inflating to overlap

Entry = Sample | SampleError | ShardError


class Piece(NamedTuple):
    """The samples `start:stop:step` of a shard."""

    shard: int
    start: int = 0
    stop: int | None = None
    step: int = 1


class Cursor(NamedTuple):
    offset: int = 0  # no incomplete sample lies before it
    since: int = 0  # samples passed since then
    strays: int = 0  # and members that came after their sample had left
    samples: int = 0  # samples passed in all
    plain: bool = False
    size: int | None = None  # the shard's, to notice another one under the same name


@dataclass(frozen=True)
class Reading:
    """How every shard of a stream is read."""

    access: Access
    selection: Selection
    max_held: int
    read_ahead: int
    verbose: bool = False


def open_buffer(
    url: str, access: Access, offset: int, *, plain: bool, ahead: int, progress: Callable[[], None]
) -> Buffer:
    """Start reading at `offset`. `plain` says that the shard is known not to be compressed.

    Nothing is raised before the first read, so a failure keeps its place in the order.
    """
    if scheme(url):
        return StreamBuffer(url, access, offset, plain and can_seek(url), ahead, progress)
    path = os.path.join(access.folder, url)
    with suppress(OSError):
        if stat.S_ISREG(os.stat(path).st_mode):
            source = FileBuffer(path, progress, ahead)
            if not source.compressed():
                return source
            source.close()
    return StreamBuffer(url, access, offset, False, min(ahead, _LOCAL_AHEAD), progress)


class ShardReader:
    def __init__(
        self,
        url: str,
        count: int | None,
        piece: Piece,
        cursor: Cursor,
        reading: Reading,
        progress: Callable[[], None],
    ) -> None:
        self._address, self._url, self._count, self._piece = url, label(url), count, piece
        self._reading, self._progress = reading, progress
        if reading.verbose:
            log.info("opening %s", self._url)
        self._open(cursor)
        self._groups: Iterator[Group] | None = None
        self.done = False

    def _open(self, cursor: Cursor) -> None:
        reading, progress = self._reading, self._progress
        self._source = open_buffer(
            self._address,
            reading.access,
            cursor.offset,
            plain=cursor.plain,
            ahead=reading.read_ahead,
            progress=progress,
        )
        self._grouper = Grouper(self._url, self._source, reading.selection, reading.max_held, progress)
        self._start, self._offset, self._samples = cursor, cursor.offset, cursor.samples
        self._clean = cursor.samples - cursor.since  # samples before `_offset`
        self._strays = cursor.strays

    @property
    def cursor(self) -> Cursor:
        if self._groups is None:
            return self._start
        # A straggler is known for one only by a walk that has seen its sample, so it pins the cursor.
        start = self._start
        offset, clean = (start.offset, start.samples - start.since) if self._strays else (self._offset, self._clean)
        return Cursor(offset, self._samples - clean, self._strays, self._samples, self._source.plain, self._source.size)

    def take(self, entries: list[Entry], count: int, budget: int) -> int:
        """Append up to `count` entries, stopping at `budget` bytes or after an error. Return their bytes."""
        try:
            return self._take(entries, count, budget)
        except Unreadable as error:
            offset = error.offset if isinstance(error, Damaged) else self._grouper.offset or None
            entries.append(ShardError(self._url, str(error), offset))
            self._source.judge(sound=False)
            self.close()
            return budget

    def _take(self, entries: list[Entry], count: int, budget: int) -> int:
        if self._groups is None:
            self._groups = self._resume()
        _, start, stop, step = self._piece
        bound = self._count if stop is None else stop
        spent = 0
        for entry, weight, clean in self._groups:
            index = self._samples
            if weight == LATE:
                self._strays += 1
                weight = OVERHEAD
            elif index != bound:
                self._samples = index + 1
            elif stop is None:
                raise self._miscount("more")
            else:
                self.close()
                return spent
            if clean is not None:
                self._offset, self._clean = clean, index + 1
            if entry is None or index < start or (step > 1 and (index - start) % step):
                continue
            entries.append(entry)
            count -= 1
            spent += weight
            if not count or spent >= budget or type(entry) is not tuple:
                return spent
        if self._count not in (None, self._samples):
            raise self._miscount(str(self._samples))
        self._source.judge(sound=True)
        self.close()
        return spent

    def _resume(self) -> Iterator[Group]:
        try:
            yield from self._replayed()
        except NeedsHistory:
            self._source.close()
            self._open(Cursor(0, self._samples, self._strays, self._samples, size=self._source.size))
            yield from self._replayed()

    def _replayed(self) -> Iterator[Group]:
        saved = self._start
        self._source.window(saved.offset, 1)
        if None not in (saved.size, self._source.size) and saved.size != self._source.size:
            self._source.judge(sound=False)
            raise StateError(
                f"{self._url} had {saved.size} bytes when the position was taken, and has "
                f"{self._source.size} now. Restore the shard, or start the epoch afresh."
            )
        return islice(self._grouper.groups(saved.offset), saved.since + saved.strays, None)

    def _miscount(self, found: str) -> ShardError:
        self._source.judge(sound=False)
        problem = f"the manifest counts {self._count} samples, but it has {found}. Run `webloader index`."
        return ShardError(self._url, problem)

    def close(self) -> None:
        self.done, self._groups = True, iter(())  # the generator refers to this reader, and holds a buffer
        self._source.close()
