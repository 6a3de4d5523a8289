"""Read samples from one shard, knowing at every moment how to get back to the same place."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ..errors import SampleError, ShardError, StateError
from .access import Access, Unreadable
from .fields import Selection
from .grouping import LATE, OVERHEAD, Group, Grouper, Members
from .sources import Stamp, open_source
from .tar import Damaged
from .urls import label

log = logging.getLogger("webloader")


class Origin(NamedTuple):
    url: str  # without its secrets
    file: tuple[str, Stamp] | None


Sample = tuple[Origin, bytes, Members]
Entry = Sample | SampleError | ShardError


class Piece(NamedTuple):
    """The samples `start:stop:step` of a shard."""

    shard: int
    start: int = 0
    stop: int | None = None
    step: int = 1


class Cursor(NamedTuple):
    offset: int = 0  # no incomplete sample lies before it
    since: int = 0  # groups taken since then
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
        self._origin = Origin(self._url, self._source.file)
        self._grouper = Grouper(self._url, self._source, reading.selection, reading.max_held, progress)
        self._groups: Iterator[Group] | None = None
        self._offset, self._since, self._samples = cursor[:3]
        self._taken = cursor.since  # groups since the start's offset
        self._straggled = False
        self.done = False

    @property
    def cursor(self) -> Cursor:
        if self._groups is None:
            return self._start
        # A straggler is known for one only by a walk that has seen its sample, so it pins the cursor.
        offset, since = (self._start.offset, self._taken) if self._straggled else (self._offset, self._since)
        return Cursor(offset, since, self._samples, self._source.plain, self._source.size)

    def take(self, entries: list[Entry], count: int, budget: int) -> int:
        """Append up to `count` entries, stopping at `budget` bytes or after an error. Return their bytes."""
        try:
            return self._take(entries, len(entries) + count, budget)
        except Unreadable as error:
            offset = error.offset if isinstance(error, Damaged) else self._grouper.offset or None
            entries.append(ShardError(self._url, str(error), offset))
            self._source.judge(sound=False)
            self.close()
            return budget

    def _take(self, entries: list[Entry], until: int, budget: int) -> int:
        if self._groups is None:
            self._groups = self._resume()
        _, start, stop, step = self._piece
        origin, spent = self._origin, 0
        for key, members, weight, clean in self._groups:
            index = self._samples
            self._taken += 1
            if clean is None:
                self._since += 1
            else:
                self._offset, self._since = clean, 0
            if weight == LATE:
                self._straggled, weight = True, OVERHEAD
                if not members:
                    continue
            elif index == stop:
                self.close()
                return spent
            elif index == self._count:
                raise self._miscount("more")
            else:
                self._samples = index + 1
            if index < start or (index - start) % step:
                continue
            spent += weight
            if isinstance(members, SampleError):
                entries.append(members)
                return spent
            entries.append((origin, key, members))
            if len(entries) == until or spent >= budget:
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
        for _, (_, _, weight, _) in zip(range(saved.since), groups, strict=False):
            self._straggled |= weight == LATE
        return groups

    def _miscount(self, found: str) -> ShardError:
        problem = f"the manifest counts {self._count} samples, but it has {found}. Run `webloader index`."
        return ShardError(self._url, problem)

    def close(self) -> None:
        self.done = True
        self._source.close()
