"""Read samples from one shard, knowing at every moment how to get back to the same place."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from ..errors import SampleError, ShardError, StateError
from .access import Access, Unreadable
from .fields import Selection
from .grouping import LATE, OVERHEAD, Group, Grouper
from .samples import Sample
from .sources import open_source
from .tar import Damaged
from .urls import label

log = logging.getLogger("webloader")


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
        self._url, self._count, self._piece, self._start = label(url), count, piece, cursor
        if reading.verbose:
            log.info("opening %s", self._url)
        self._source = open_source(
            url,
            reading.access,
            cursor.offset,
            plain=cursor.plain,
            ahead=reading.read_ahead,
            progress=progress,
        )
        self._grouper = Grouper(self._url, self._source, reading.selection, reading.max_held, progress)
        self._groups: Iterator[Group] | None = None
        self._offset, self._samples = cursor.offset, cursor.samples
        self._clean = cursor.samples - cursor.since  # samples before `_offset`
        self._strays = cursor.strays  # groups that were no samples, since the start's offset
        self.done = False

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
        self._source.judge(sound=True)
        self.close()
        if self._count not in (None, self._samples):
            raise self._miscount(str(self._samples))
        return spent

    def _resume(self) -> Iterator[Group]:
        saved = self._start
        self._source.window(saved.offset, 1)
        if None not in (saved.size, self._source.size) and saved.size != self._source.size:
            raise StateError(
                f"{self._url} had {saved.size} bytes when the position was taken, and has "
                f"{self._source.size} now. Restore the shard, or start the epoch afresh."
            )
        groups = self._grouper.groups(saved.offset)
        deque(islice(groups, saved.since + saved.strays), maxlen=0)
        return groups

    def _miscount(self, found: str) -> ShardError:
        problem = f"the manifest counts {self._count} samples, but it has {found}. Run `webloader index`."
        return ShardError(self._url, problem)

    def close(self) -> None:
        self.done = True
        self._source.close()
