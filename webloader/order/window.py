"""The order of a shuffle window: interleave shards, and permute so many of their samples at a time."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from ..tar.reader import Cursor, Piece, Reading, Shard, ShardReader
from ..tar.table import EMPTY, Table, pack, unpack
from .deal import deal
from .intake import Intake, sound_rows
from .plan import SourcePlan
from .positions import WindowPlace
from .seeds import Identity, permutation

# These decide the order, so changing them needs a new version of the saved state.
NARROWEST, WIDEST = 16, 64  # open shards, by the window's size; sorted by class, each adds about one to a batch
LONGEST_RUN = 64  # samples taken from one shard before turning to the next

_SHARDS_AHEAD = 4


@dataclass
class _Window:
    start: WindowPlace
    parts: list[Table] = field(default_factory=list)
    count: int = 0
    weight: int = 0
    filtered: int = 0
    full: bool = False
    faulty: bool = False


class WindowOrder:
    """`share` is the source's part of the window, the memory and the open shards. A resumed one keeps its own."""

    def __init__(self, source: SourcePlan, intake: Intake, place: WindowPlace | None, share: float) -> None:
        place = place or WindowPlace(share=share)
        self._source, self._intake, self._share = source, intake, place.share
        self._plan = plan = intake.plan
        self._name: tuple[str, ...] = (source.name,) if source.name else ()
        self._halts = plan.errors == "raise"
        width = min(max(plan.shuffle // NARROWEST, NARROWEST), WIDEST) if plan.shuffle else 1
        memory = int(plan.max_memory * place.share)
        self._width, self._shards_ahead = math.ceil(width * place.share), math.ceil(_SHARDS_AHEAD * place.share)
        self._size = math.ceil(plan.shuffle * place.share) or plan.task_size
        self._run = min(LONGEST_RUN, -(-self._size // min(self._width, len(source.urls))))
        self._max_weight = max(memory // (8 if not plan.shuffle else 4 if plan.sorts else 2), self._width)
        at_once = min(self._width + self._shards_ahead, len(source.urls))
        self._reading = Reading(
            plan.access,
            replace(source.selection, salvages=not self._halts and plan.version > 1),
            intake.files,
            max_held=memory // 8 // min(self._width, at_once),
            read_ahead=memory // 4 // at_once // plan.lanes // (2 if source.partners else 1),
            keep_places=plan.keeps_places,
            verbose=plan.verbose,
        )

        self._taken, self._lap, self._windows, self._opened = place[:4]
        self._key_sum = place.key_sum  # of the rows taken
        self._fruitful = self._lap if any(place[:4]) else -1  # the last pass that gave a sample
        self._pieces = self._deal()
        self._open_now = deque((number, self._open(number, Cursor(*at))) for number, *at in unpack(place.cursors))
        self._ahead: deque[ShardReader] = deque()
        self._filling: _Window | None = self._new_window()
        self._draining: _Window | None = None
        self._table, self._rows = EMPTY, np.arange(0)  # the draining window's samples, and their order

    @property
    def place(self) -> WindowPlace:
        if window := self._draining or self._filling:
            return WindowPlace(self._taken, *window.start[1:-1], self._key_sum)
        return WindowPlace(lap=self._lap, share=self._share)

    @property
    def lap(self) -> int:
        return self.place.lap

    @property
    def ended(self) -> bool:
        return self._draining is None and self._filling is None

    def take(self, count: int) -> Table:
        intake, parts = self._intake, []
        while count and not intake.interrupted and (window := self._drainable()):
            if not self._taken:
                intake.notes.filtered += window.filtered
            rows = self._rows[self._taken : self._taken + count]
            parts.append(part := intake.admit(taken := self._table[rows]))
            if self._source.selects:
                self._key_sum = (self._key_sum or 0) + int(taken.key_codes.sum())
            self._table.data[rows] = None  # their memory is the next window's
            self._taken, count = self._taken + len(rows), count - len(part)
            if part and (not part.faulty or sound_rows(part).any()):
                self._fruitful = window.start.lap
            if self._taken >= len(self._rows):
                self._draining, self._taken, self._key_sum = None, 0, None
                if intake.is_spent(self._source, self.lap - self._fruitful - 1, ever_gave=self._fruitful >= 0):
                    self._filling = None
        self._fill_ahead()
        return Table.joined(parts)

    def _drainable(self) -> _Window | None:
        if self._draining is None and (window := self._filling):
            plan = self._plan
            while not window.full:
                self._fill(window)
            self._table, self._rows, window.parts = Table.joined(window.parts), np.arange(window.count), []
            if plan.shuffle and window.faulty and self._halts:
                # Nothing is served from a window that an error cut short, so that positions
                # stay valid for a run that skips the error.
                self._rows, self._taken = self._rows[-1:], 0
            elif plan.shuffle:
                identity: Identity = ("window", plan.seed, plan.epoch, plan.stream, *window.start[1:3], *self._name)
                self._rows = permutation(window.count, identity)
                if window.weight >= self._max_weight and window.count < self._size and not window.faulty:
                    self._intake.notes.warning = (
                        f"max_memory closes the shuffle window at {window.count:,} of {self._size:,} samples, so the "
                        'shuffle is weaker. Raise max_memory, or for local plain tars pass shuffle="all".'
                    )
            if self._taken and self._source.selects:  # it was resumed in this window
                saved, self._key_sum = self._key_sum, int(self._table[self._rows[: self._taken]].key_codes.sum())
                self._intake.diverged |= saved not in (None, self._key_sum)
            self._draining, self._filling = window, self._new_window()
        return self._draining

    def _fill_ahead(self) -> None:
        """Fill the next window as fast as this one drains, so that no task waits for a whole window."""
        draining, filling = self._draining, self._filling
        if draining is None or filling is None or (draining.faulty and self._halts):
            return
        gone = self._taken / len(self._rows)
        while not filling.full and max(filling.count / self._size, filling.weight / self._max_weight) < gone:
            self._fill(filling)

    def _new_window(self) -> _Window | None:
        plan = self._plan
        if not self._open_now and self._opened == len(self._pieces) and self._windows:
            self._lap, self._windows, self._opened = self._lap + 1, 0, 0
            self._pieces = self._deal()
        if plan.passes is not None and self._lap >= plan.passes:
            return None
        cursors = pack([(number, *reader.cursor) for number, reader in self._open_now])
        self._windows += 1
        return _Window(WindowPlace(0, self._lap, self._windows - 1, self._opened, cursors, self._share))

    def _fill(self, window: _Window) -> None:
        """Take one run of samples from the shard whose turn it is."""
        self._open_shards()
        if self._open_now:
            number, reader = self._open_now[0]
            self._intake.progress(self._source.first + self._pieces[number].shard)
            table, weight = reader.take(min(self._run, self._size - window.count), self._max_weight // self._width)
            if self._source.filters or self._source.table:
                read, table = len(table), self._intake.sieve(table, self._source)
                window.filtered, weight = window.filtered + read - len(table), int(table.weights.sum())
            if table:
                window.parts.append(table)
            window.count, window.weight = window.count + len(table), window.weight + weight
            window.faulty = window.faulty or bool(table.errors())
            if reader.done:
                self._open_now.popleft()
            else:
                self._open_now.rotate(-1)
        window.full = (
            window.count >= self._size
            or window.weight >= self._max_weight
            or (window.faulty and self._halts)
            or (not self._open_now and self._opened == len(self._pieces))
        )

    def _open_shards(self) -> None:
        while True:
            if self._ahead and len(self._open_now) < self._width:
                self._open_now.append((self._opened, self._ahead.popleft()))
                self._opened += 1
            elif len(self._ahead) < min(self._shards_ahead, len(self._pieces) - self._opened):
                self._ahead.append(self._open(self._opened + len(self._ahead), Cursor()))
            else:
                return

    def _open(self, number: int, cursor: Cursor) -> ShardReader:
        piece, source = self._pieces[number], self._source
        progress = partial(self._intake.progress, source.first + piece.shard)
        progress()
        count = source.counts[piece.shard] if source.counts else None
        shard = Shard(source.urls[piece.shard], count, source.partners[piece.shard] if source.partners else None)
        return ShardReader(shard, piece, cursor, self._reading, progress)

    def _deal(self) -> list[Piece]:
        plan, count = self._plan, len(self._source.urls)
        identity: Identity = ("shards", plan.seed, plan.epoch, self._lap, *self._name)
        order = permutation(count, identity).tolist() if plan.shardshuffle else range(count)
        return deal(order, self._source.counts, plan.stream, plan.turns.streams, plan.version)

    def close(self) -> None:
        for reader in [reader for _, reader in self._open_now] + list(self._ahead):
            reader.close()
