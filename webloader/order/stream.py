"""The one place where order is decided: interleave shards, shuffle windows, cut tasks."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from ..errors import LoaderError
from ..storage.access import Access
from ..tar.fields import Selection
from ..tar.manifest import Shards
from ..tar.reader import Cursor, Entry, Piece, Reading, ShardReader
from ..tar.table import Sample
from .deal import deal
from .seeds import permutation

# These decide the order, so changing them needs a new version of the saved state.
FEWEST_OPEN, MOST_OPEN = 16, 64  # shards, by the window's size; sorted by class, each adds about one to a batch
LONGEST_RUN = 64  # samples taken from one shard before turning to the next

SHARDS_AHEAD = 4
IDLE_PASSES = 32  # an endless stream that is this many passes without a sample has none to give
_ERRORS_PER_TASK = 1000


@dataclass(frozen=True)
class Plan:
    """Everything that fixes one rank's stream of tasks for one epoch."""

    shards: Shards
    access: Access
    selection: Selection
    passes: int | None
    shuffle: int
    shardshuffle: bool
    seed: int
    task_size: int
    max_memory: int  # half for windows, a quarter to read ahead, an eighth each to hold and to have in flight
    skip: bool
    verbose: bool
    epoch: int = 0
    rank: int = 0
    world_size: int = 1


class Position(NamedTuple):
    """Where task number `task` begins: `taken` entries into the window that these cursors fill."""

    task: int = 0
    taken: int = 0
    lap: int = 0  # the pass
    window: int = 0
    opened: int = 0  # how many of the pass's pieces
    cursors: tuple[tuple[Any, ...], ...] = ()  # each a piece's number, then its Cursor


class Task(NamedTuple):
    samples: list[Sample]
    errors: list[LoaderError]
    before: Position
    after: Position


@dataclass
class _Window:
    start: Position
    entries: list[Entry] = field(default_factory=list)
    weight: int = 0
    full: bool = False
    faulty: bool = False


class Stream:
    def __init__(self, plan: Plan, position: Position, progress: Callable[[int], None]) -> None:
        self._plan, self._progress = plan, progress
        self._size = plan.shuffle or plan.task_size
        self._width = min(max(plan.shuffle // FEWEST_OPEN, FEWEST_OPEN), MOST_OPEN) if plan.shuffle else 1
        self._run = min(LONGEST_RUN, -(-self._size // min(self._width, len(plan.shards.urls))))
        self._max_weight = plan.max_memory // 2 if plan.shuffle else plan.max_memory // 8
        at_once = min(self._width + SHARDS_AHEAD, len(plan.shards.urls))
        held = plan.max_memory // 8 // min(self._width, at_once)
        self._reading = Reading(plan.access, plan.selection, held, plan.max_memory // 4 // at_once, plan.verbose)

        self.task, self._taken, self._lap, self._windows, self._opened, cursors = position
        self._pieces = self._deal()
        self._lanes = deque((number, self._open(number, Cursor(*cursor))) for number, *cursor in cursors)
        self._ahead: deque[ShardReader] = deque()
        self._filling: _Window | None = self._new_window()
        self._draining: _Window | None = None
        self._halted = False

    @property
    def position(self) -> Position:
        window = self._draining or self._filling
        start = window.start if window else Position(lap=self._lap)
        return Position(self.task, self._taken, *start[2:])

    def cut(self) -> Task | None:
        """The next task, or None after the last."""
        before = self.position
        samples: list[Sample] = []
        errors: list[LoaderError] = []
        fruitful_lap = before.lap
        while len(samples) < self._plan.task_size and not self._halted and (window := self._drainable()):
            had = len(samples)
            self._drain(window, samples, errors)
            if len(samples) > had:
                fruitful_lap = window.start.lap
            idle = window.start.lap - fruitful_lap > (1 if errors else IDLE_PASSES)
            if len(errors) >= _ERRORS_PER_TASK or (idle and self._plan.passes is None):
                break  # the parent decides whether to give up
        else:
            if not samples and not errors:
                return None
        self.task += 1
        self._fill_ahead()
        return Task(samples, errors, before, self.position)

    def _drainable(self) -> _Window | None:
        if self._draining is None and (window := self._filling):
            while not window.full:
                self._fill(window)
            if self._plan.shuffle and window.faulty and not self._plan.skip:
                # Nothing is served from a window that an error cut short, so that positions
                # stay valid for a run that skips the error.
                window.entries, self._taken = window.entries[-1:], 0
            elif self._plan.shuffle:
                plan = self._plan
                identity = ("window", plan.seed, plan.epoch, plan.rank, window.start.lap, window.start.window)
                window.entries = list(map(window.entries.__getitem__, permutation(len(window.entries), identity)))
            self._draining, self._filling = window, self._new_window()
        return self._draining

    def _drain(self, window: _Window, samples: list[Sample], errors: list[LoaderError]) -> None:
        entries: list[Any] = window.entries
        stop = min(self._taken + self._plan.task_size - len(samples), len(entries))
        part = entries[self._taken : stop]
        entries[self._taken : stop] = [None] * len(part)  # their memory is the next window's
        if window.faulty:
            errors += [entry for entry in part if isinstance(entry, LoaderError)]
            part = [entry for entry in part if not isinstance(entry, LoaderError)]
            self._halted = bool(errors) and not self._plan.skip
        samples += part
        self._taken = stop
        if stop == len(entries):
            self._draining, self._taken = None, 0

    def _fill_ahead(self) -> None:
        """Fill the next window as fast as this one drains, so that no task waits for a whole window."""
        draining, filling = self._draining, self._filling
        if draining is None or filling is None or (draining.faulty and not self._plan.skip):
            return
        gone = self._taken / len(draining.entries)
        while not filling.full and max(len(filling.entries) / self._size, filling.weight / self._max_weight) < gone:
            self._fill(filling)

    def _new_window(self) -> _Window | None:
        if not self._lanes and self._opened == len(self._pieces) and self._windows:
            self._lap, self._windows, self._opened = self._lap + 1, 0, 0
            self._pieces = self._deal()
        if self._plan.passes is not None and self._lap >= self._plan.passes:
            return None
        cursors = tuple((number, *reader.cursor) for number, reader in self._lanes)
        self._windows += 1
        return _Window(Position(0, 0, self._lap, self._windows - 1, self._opened, cursors))

    def _fill(self, window: _Window) -> None:
        """Take one run of samples from the shard whose turn it is."""
        self._open_shards()
        if self._lanes:
            number, reader = self._lanes[0]
            self._progress(self._pieces[number].shard)
            count = min(self._run, self._size - len(window.entries))
            window.weight += reader.take(window.entries, count, self._max_weight // self._width)
            window.faulty |= bool(window.entries) and isinstance(window.entries[-1], LoaderError)
            if reader.done:
                self._lanes.popleft()
            else:
                self._lanes.rotate(-1)
        window.full = (
            len(window.entries) >= self._size
            or window.weight >= self._max_weight
            or (window.faulty and not self._plan.skip)
            or (not self._lanes and self._opened == len(self._pieces))
        )

    def _open_shards(self) -> None:
        while True:
            if self._ahead and len(self._lanes) < self._width:
                self._lanes.append((self._opened, self._ahead.popleft()))
                self._opened += 1
            elif len(self._ahead) < min(SHARDS_AHEAD, len(self._pieces) - self._opened):
                self._ahead.append(self._open(self._opened + len(self._ahead), Cursor()))
            else:
                return

    def _open(self, number: int, cursor: Cursor) -> ShardReader:
        piece, shards = self._pieces[number], self._plan.shards
        progress = partial(self._progress, piece.shard)
        progress()
        count = None if shards.counts is None else shards.counts[piece.shard]
        return ShardReader(shards.urls[piece.shard], count, piece, cursor, self._reading, progress)

    def _deal(self) -> list[Piece]:
        plan, count = self._plan, len(self._plan.shards.urls)
        identity = ("shards", plan.seed, plan.epoch, self._lap)
        order = permutation(count, identity) if plan.shardshuffle else range(count)
        return deal(order, plan.shards.counts, plan.rank, plan.world_size)

    def close(self) -> None:
        for reader in [reader for _, reader in self._lanes] + list(self._ahead):
            reader.close()
