"""Read samples from one shard, knowing at every moment how to get back to the same place."""

from __future__ import annotations

import logging
import os
import stat
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..errors import ShardError, StateError
from ..samples.fields import Selection
from ..samples.table import EMPTY, Table
from ..storage.access import CHUNK, JSON_LINES, PARQUET, Access, Unreadable, can_seek, format_of, label, scheme
from ..storage.compression import MAGIC_SIZE, detect
from ..storage.files import Buffer, File, FileBuffer, OpenFiles
from .json_lines import LineWalker
from .tar_samples import Grouper, NeedsHistory
from .walker import Damaged, SampleRun, Stored, Walker

log = logging.getLogger("webloader")


# The part of a shard that one stream reads.


class ShardSlice(NamedTuple):
    """The samples `start:stop` of a shard, or those among them whose number times `stride` is one of `residues`."""

    shard: int
    start: int = 0
    stop: int | None = None
    modulus: int = 1
    residues: range = range(1)
    stride: int = 1

    def rows(self, first: int, count: int) -> Sequence[int]:
        """Its rows in a run whose first is sample number `first`."""
        if self.modulus == 1:
            return range(max(self.start - first, 0), count)
        residues = np.arange(first, first + count) * self.stride % self.modulus
        rows: list[int] = np.flatnonzero((residues >= self.residues.start) & (residues < self.residues.stop)).tolist()
        return rows


_LOCAL_AHEAD = CHUNK // 8  # so one inflated chunk: a disk has no latency to hide, only the inflating to overlap
_LOST_AT_A_TIME = 64


class Cursor(NamedTuple):
    offset: int = 0  # no incomplete sample lies before it; in Parquet it counts rows
    since: int = 0  # samples passed since then
    strays: int = 0  # and members that came after their sample had left
    samples: int = 0  # samples passed in all
    plain: bool = False
    size: int | None = None  # the shard's, to notice another one under the same name
    last_key: int | None = None  # likewise the mark of the sample passed last, which is why that is read again


Join = Callable[[Iterator[SampleRun], str, "Reading", Callable[[], None]], Iterator[SampleRun]]


class Shard(NamedTuple):
    url: str
    samples: int | None = None  # from a manifest or a footer
    joins: Sequence[Join] = ()  # each adds the members of another shard


@dataclass(frozen=True)
class Reading:
    """How every shard of a source is read."""

    access: Access
    selection: Selection
    files: OpenFiles
    max_held: int
    read_ahead: int
    keeps_lost_places: bool = False  # whether the counted samples that a damaged shard loses stay, as faulty rows
    verbose: bool = False


def plain_file(url: str, access: Access, files: OpenFiles) -> File | None:
    """The file behind a local shard that is not compressed."""
    path = os.path.join(access.folder, url)
    with suppress(OSError, Unreadable):
        if not scheme(url) and stat.S_ISREG((status := os.stat(path)).st_mode):
            file = File.of(path, status)
            if detect(files.read(file, min(MAGIC_SIZE, file.size), 0)) is None:
                return file
            files.release(file)
    return None


def open_buffer(url: str, cursor: Cursor, reading: Reading, progress: Callable[[], None]) -> Buffer:
    """Nothing is raised before the first read, so a failure keeps its place in the order."""
    if file := plain_file(url, reading.access, reading.files):
        return FileBuffer(file, reading.files, progress, reading.read_ahead)
    from ..storage.sequential import SequentialBuffer

    ahead = reading.read_ahead if scheme(url) else min(reading.read_ahead, _LOCAL_AHEAD)
    return SequentialBuffer(url, reading.access, cursor.offset, cursor.plain and can_seek(url), ahead, progress)


def _open_shard(
    shard: Shard, stop: int | None, cursor: Cursor, reading: Reading, progress: Callable[[], None]
) -> tuple[Stored, Walker]:
    url, selection = label(shard.url), reading.selection
    if format_of(url) == PARQUET:
        from .parquet import ParquetShard, RowWalker  # which need an extra

        file = ParquetShard(shard.url, reading.access, reading.files, progress)
        return file, RowWalker(file, selection, reading.read_ahead, stop, shard.samples)
    buffer = open_buffer(shard.url, cursor, reading, progress)
    if format_of(url) == JSON_LINES:
        return buffer, LineWalker(url, buffer, selection, progress)
    return buffer, Grouper(url, buffer, selection, reading.max_held, progress)


class ShardReader:
    def __init__(
        self, shard: Shard, piece: ShardSlice, cursor: Cursor, reading: Reading, progress: Callable[[], None]
    ) -> None:
        self._shard, self._url, self._piece = shard, label(shard.url), piece
        self._reading, self._progress = reading, progress
        if reading.verbose:
            log.info("opening %s", self._url)
        if cursor == Cursor() and format_of(shard.url) == PARQUET and not shard.joins:
            cursor = Cursor(piece.start, samples=piece.start)  # it can be entered at any row
        self._open(cursor)
        self._runs: Iterator[SampleRun] | None = None
        self._ends: Sequence[int | None] = ()  # of the run at hand, whose first sample has the number `_first`
        self._run, self._first = EMPTY, 0
        self._beyond = False  # whether that run goes on past the piece
        self._rows: Sequence[int] = ()  # the run's rows that are in the piece
        self._table, self._totals, self._taken = EMPTY, [0], 0  # those rows, and their footprints summed
        self._sound = True
        self.done = False

    def _open(self, cursor: Cursor) -> None:
        stop = None if self._shard.joins else self._piece.stop  # a partner is checked against all of it
        self._stored, self._walker = _open_shard(self._shard, stop, cursor, self._reading, self._progress)
        self._start, self._offset, self._samples = cursor, cursor.offset, cursor.samples
        self._clean = cursor.samples - cursor.since  # samples before `_offset`
        self._strays, self._last_key = cursor.strays, cursor.last_key
        self._last_end: int | None = None  # of the sample passed last

    @property
    def cursor(self) -> Cursor:
        start = self._start
        if self._runs is None:
            return start
        # Stragglers and partners are told only by a walk that has seen the samples before, so they pin the cursor.
        pinned = self._strays or self._shard.joins
        offset, clean = (start.offset, start.samples - start.since) if pinned else (self._offset, self._clean)
        shard = self._stored.plain, self._stored.size, self._last_key
        return Cursor(offset, self._samples - clean, self._strays, self._samples, *shard)

    def take(self, count: int, budget: int) -> tuple[Table, int]:
        """Up to `count` rows, stopping at `budget` bytes or after an error, and their bytes."""
        parts: list[Table] = []
        spent = 0
        try:
            while count and spent < budget and (self._table or self._next_run()):
                totals, start = self._totals, self._taken
                stop = min(bisect_left(totals, totals[start] + budget - spent), start + count, len(self._rows))
                parts.append(self._table[start:stop])
                count, spent = count - (stop - start), spent + totals[stop] - totals[start]
                self._pass(self._rows[stop - 1] + 1)
                self._table, self._taken = self._table if stop < len(self._rows) else EMPTY, stop
                if parts[-1].faulty:
                    break
        except Unreadable as error:
            parts.append(Table.of([(self._failure(error), None, ())]))
            spent = budget
            self.close()
        return Table.joined(parts), spent

    def _pass(self, rows: int) -> None:
        """Move the cursor to after so many rows of the run."""
        rows, before = min(rows, len(self._ends)), self._samples - self._first
        if rows <= before:
            return
        for row in reversed(range(before, rows)):
            if (start := self._ends[row - 1] if row > before else self._last_end) is not None:
                self._offset, self._clean = start, self._first + row
                break
        self._samples, self._last_end = self._first + rows, self._ends[rows - 1]
        self._last_key = self._walker.mark(self._run, rows - 1)

    def _next_run(self) -> bool:
        """Go on to a run that has rows in the piece, or else close."""
        if self._runs is None:
            self._runs, self._first = self._resumed(), self._samples
        piece, counted = self._piece, self._shard.samples
        bound = counted if piece.stop is None else piece.stop
        while True:
            self._pass(len(self._ends))
            if self._beyond or (run := next(self._runs, None)) is None:
                break
            first, count = self._samples, len(run.table)
            if not run.stray and bound is not None and first + count > bound:
                count, self._beyond = bound - first, True
            self._strays += run.stray
            self._first, self._ends, self._rows = first, run.ends[:count], piece.rows(first, count)
            self._run = run.table
            if self._rows:
                self._table = run.table if len(self._rows) == len(run.table) else run.table[np.array(self._rows)]
                self._totals, self._taken = [0, *self._table.footprints.cumsum().tolist()], 0
                return True
        if not (self._beyond or self._samples == piece.stop) or piece.stop is None:
            if self._beyond or counted not in (None, self._samples):
                self._stored.judge(sound=False)
                found = "more" if self._beyond else self._samples
                raise miscount(self._url, counted, found, last_dot=self._reading.selection.last_dot)
            self._stored.judge(sound=self._sound)
        self.close()
        return False

    def _resumed(self) -> Iterator[SampleRun]:
        try:
            yield from self._after(self._start.since + self._start.strays)
        except NeedsHistory:
            self._stored.close()
            self._open(Cursor(0, self._samples, self._strays, self._samples, False, self._stored.size, self._last_key))
            yield from self._after(self._samples + self._strays)

    def _after(self, count: int) -> Iterator[SampleRun]:
        """Leave out the first `count` samples and strays, which must end as they did when the cursor was taken."""
        runs, rest, last_key = self._walked(), [], None
        while count and (run := next(runs, None)):
            if passed := min(count, len(run.ends)):
                last_key, self._last_end = self._walker.mark(run.table, passed - 1), run.ends[passed - 1]
            if count < len(run.ends):
                rest.append(SampleRun(run.table[count:], run.ends[count:]))
            count -= passed or 1
        if self._last_key is not None and (count or last_key not in (None, self._last_key)):
            raise self._replaced("held other samples when the position was taken")
        yield from rest
        yield from runs

    def _replaced(self, how: str) -> StateError:
        self._stored.judge(sound=False)
        return StateError(f"{self._url} {how}. Restore the shard, or start the epoch afresh.")

    def _walked(self) -> Iterator[SampleRun]:
        """Every run from the starting cursor's offset on."""
        saved, shard = self._start, self._shard
        passed = saved.samples - saved.since
        try:
            self._stored.enter(saved.offset)
            if None not in (saved.size, self._stored.size) and saved.size != self._stored.size:
                raise self._replaced(
                    f"had {saved.size} bytes when the position was taken, and has {self._stored.size} now"
                )
            runs = self._walker.runs(saved.offset, passed)
            for join in shard.joins:
                runs = join(runs, self._url, self._reading, self._progress)
            for run in runs:
                passed += len(run.ends)
                yield run
        except Unreadable as error:
            if not self._reading.keeps_lost_places or shard.samples is None or passed >= shard.samples:
                raise
            lost = Table.of([(self._failure(error), b"", ())] * _LOST_AT_A_TIME)
            for first in range(passed, shard.samples, _LOST_AT_A_TIME):
                part = lost[: shard.samples - first]
                yield SampleRun(part, [None] * len(part))

    def _failure(self, error: Unreadable) -> ShardError:
        self._sound = False
        self._stored.judge(sound=False)
        offset = error.offset if isinstance(error, Damaged) else self._walker.offset or None
        return ShardError(self._url, str(error), offset)

    def close(self) -> None:
        self.done, self._runs, self._run = True, iter(()), EMPTY  # the generator refers to this reader, and holds much
        self._stored.close()


def miscount(url: str, counted: int | None, found: object, *, last_dot: bool) -> ShardError:
    command = "webloader index --key last_dot" if last_dot else "webloader index"
    return ShardError(url, f"the manifest counts {counted} samples, but it has {found}. Run `{command}`.")
