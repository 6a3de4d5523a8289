"""The order of a shuffle window: interleave shards, and permute so many of their samples at a time."""

from __future__ import annotations

import math
from collections import Counter, deque
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from ..common import from_msgpack, to_msgpack
from ..formats.reader import Cursor, Reading, Shard, ShardReader, ShardSlice
from ..samples.table import EMPTY, OVERHEAD, Table
from ..sources.partners import with_partners
from ..sources.plan import SourcePlan
from ..sources.source import prefix_of
from ..state.positions import WindowPosition
from .context import ReaderContext
from .plan import deal
from .seeds import SeedKey, permutation

# These decide the order, so changing them needs a new version of the saved state.
NARROWEST, WIDEST = 16, 64  # open shards, by the window's size; sorted by class, each adds about one to a batch
LONGEST_RUN = 64  # samples taken from one shard before turning to the next

_SHARDS_AHEAD = 4


@dataclass
class WindowBuffer:
    start: WindowPosition
    parts: list[Table] = field(default_factory=list)
    count: int = 0
    footprint: int = 0
    counts: Counter[str] = field(default_factory=Counter)
    full: bool = False
    faulty: bool = False


class WindowOrder:
    """`share` is the source's part of the window, the memory and the open shards. A resumed one keeps its own."""

    def __init__(
        self, source: SourcePlan, context: ReaderContext, position: WindowPosition | None, shuffle: int, share: float
    ) -> None:
        position = position or WindowPosition()
        self._source, self._context, self._shuffles = source, context, shuffle > 0
        self._plan = plan = context.plan
        share = position.share or share
        self._blank = WindowPosition(share=share, residues=position.residues, walk=position.walk)
        self._name: tuple[str, ...] = (source.name,) if source.name else ()
        self._raise_on_error = plan.raise_on_error

        whole_width = min(max(shuffle // NARROWEST, NARROWEST), WIDEST) if shuffle else 1
        self._width = math.ceil(min(whole_width, source.most_open(plan.max_memory)) * share)  # shards that are open
        self._shards_ahead = math.ceil(_SHARDS_AHEAD * share)
        self._size = math.ceil(shuffle * share) or plan.task_size
        self._run = min(1 if source.expand else LONGEST_RUN, math.ceil(self._size / min(self._width, len(source.urls))))

        memory = int(plan.max_memory * share)
        self._max_footprint = max(int(memory * plan.window_share) if shuffle else memory // 8, self._width)
        at_once = min(self._width + self._shards_ahead, len(source.urls))
        self._reading = Reading(
            plan.access,
            replace(
                source.selection,
                **{"keep_last_sample": not plan.raise_on_error, "wildcards_fail_early": True, **position.walk},
            ),
            context.files,
            max_held=memory // 8 // min(self._width, at_once),
            read_ahead=memory // 4 // at_once // plan.streams_per_rank // (1 + len(source.partners)),
            keeps_lost_places=plan.keeps_lost_places,
            verbose=plan.verbose,
        )

        self._taken, self._pass_number, self._windows, self._opened = position[:4]
        self._key_sum = position.key_sum  # of the rows taken
        self._last_pass_with_data = self._pass_number if any(position[:4]) else -1
        self._slices = self._deal()
        self._open_now = deque(
            (number, self._open(number, Cursor(*at))) for number, *at in from_msgpack(position.cursors)
        )
        self._ahead: deque[ShardReader] = deque()
        self._filling: WindowBuffer | None = self._new_window()
        self._draining: WindowBuffer | None = None
        self._table, self._rows = EMPTY, np.arange(0)  # the draining window's samples, and their order

    @property
    def position(self) -> WindowPosition:
        if window := self._draining or self._filling:
            return window.start._replace(taken=self._taken, key_sum=self._key_sum)
        return self._blank._replace(pass_number=self._pass_number)

    @property
    def pass_number(self) -> int:
        return window.start.pass_number if (window := self._draining or self._filling) else self._pass_number

    @property
    def ended(self) -> bool:
        return self._draining is None and self._filling is None

    def take(self, count: int) -> Table:
        context, parts = self._context, []
        while count and not context.interrupted and (window := self._drainable()):
            if not self._taken:
                context.counts.update(window.counts)
            rows = self._rows[self._taken : self._taken + count]
            parts.append(part := context.drop_errors(taken := self._table[rows]))
            self._key_sum = (self._key_sum or 0) + int(taken.key_codes.sum())
            self._table.data[rows] = None  # their memory is the next window's
            self._taken, count = self._taken + len(rows), count - len(part)
            if part.has_sample:
                self._last_pass_with_data = window.start.pass_number
            if self._taken >= len(self._rows):
                self._draining, self._taken, self._key_sum = None, 0, None
                empty_passes = self.pass_number - self._last_pass_with_data - 1
                if context.gives_up_on(self._source, empty_passes, ever_gave=self._last_pass_with_data >= 0):
                    self._filling = None
        self._fill_ahead()
        return Table.joined(parts)

    def _drainable(self) -> WindowBuffer | None:
        if self._draining is None and (window := self._filling):
            while not window.full:
                self._fill(window)
            self._table, window.parts = Table.joined(window.parts), []
            self._rows = np.arange(window.count)
            if self._shuffles:
                self._shuffle(window)
            if self._taken:  # it was resumed in this window
                saved, self._key_sum = self._key_sum, int(self._table[self._rows[: self._taken]].key_codes.sum())
                self._context.diverged |= saved not in (None, self._key_sum)
            self._draining, self._filling = window, self._new_window()
        return self._draining

    def _shuffle(self, window: WindowBuffer) -> None:
        if window.faulty and self._raise_on_error:
            # Only the error is served from a window that it cut short, so that positions
            # stay valid for a run that skips it.
            self._rows, self._taken = self._rows[-1:], 0
            return
        plan, start = self._plan, window.start
        identity: SeedKey = "window", plan.seed, plan.epoch, plan.stream, start.pass_number, start.window, *self._name
        self._rows = permutation(window.count, identity)
        if window.footprint >= self._max_footprint and window.count < self._size and not window.faulty:
            self._context.warning = (
                f"max_memory closes the shuffle window at {window.count:,} of {self._size:,} samples, so the "
                "shuffle is weaker. Raise max_memory, or pass shuffle=Blocks(), which mixes better in the same room."
            )

    def _fill_ahead(self) -> None:
        """Fill the next window as fast as this one drains, so that no task waits for a whole window."""
        draining, filling = self._draining, self._filling
        if draining is None or filling is None or (draining.faulty and self._raise_on_error):
            return
        gone = self._taken / len(self._rows)
        while not filling.full and max(filling.count / self._size, filling.footprint / self._max_footprint) < gone:
            self._fill(filling)

    def _new_window(self) -> WindowBuffer | None:
        plan = self._plan
        if not self._open_now and self._opened == len(self._slices) and self._windows:
            self._pass_number, self._windows, self._opened = self._pass_number + 1, 0, 0
            self._slices = self._deal()
        if plan.passes is not None and self._pass_number >= plan.passes:
            return None
        cursors = to_msgpack([(number, *reader.cursor) for number, reader in self._open_now])
        self._windows += 1
        return WindowBuffer(
            WindowPosition(0, self._pass_number, self._windows - 1, self._opened, cursors, *self._blank[5:])
        )

    def _fill(self, window: WindowBuffer) -> None:
        """Take one run of samples from the shard whose turn it is."""
        self._open_shards()
        if self._open_now:
            number, reader = self._open_now[0]
            self._context.progress(self._source.first_shard + self._slices[number].shard)
            table, footprint = reader.take(
                min(self._run, self._size - window.count), self._max_footprint // self._width
            )
            table, footprint = self._prepared(table, footprint, window)
            if table:
                window.parts.append(table)
            window.count, window.footprint = window.count + len(table), window.footprint + footprint
            window.faulty = window.faulty or bool(table.errors())
            if reader.done:
                self._open_now.popleft()
            else:
                self._open_now.rotate(-1)
        window.full = (
            window.count >= self._size
            or window.footprint >= self._max_footprint
            or (window.faulty and self._raise_on_error)
            or (not self._open_now and self._opened == len(self._slices))
        )

    def _prepared(self, table: Table, footprint: int, window: WindowBuffer) -> tuple[Table, int]:
        source = self._source
        if source.selection.fields is None and (pass_number := window.start.pass_number):
            table = table.in_passes([pass_number] * len(table))
        if source.filters or source.joins:
            table, counts = self._context.prepared(table, source)
            window.counts.update(counts)
        if source.expand:  # its rows are of one stored sample, whose members they share
            return table, int(table.footprints[:1].sum()) + OVERHEAD * len(table)
        return table, int(table.footprints.sum()) if source.filters or source.table_joins else footprint

    def _open_shards(self) -> None:
        while True:
            if self._ahead and len(self._open_now) < self._width:
                self._open_now.append((self._opened, self._ahead.popleft()))
                self._opened += 1
            elif len(self._ahead) < min(self._shards_ahead, len(self._slices) - self._opened):
                self._ahead.append(self._open(self._opened + len(self._ahead), Cursor()))
            else:
                return

    def _open(self, number: int, cursor: Cursor) -> ShardReader:
        piece, source = self._slices[number], self._source
        progress = partial(self._context.progress, source.first_shard + piece.shard)
        progress()
        count = source.counts[piece.shard] if source.counts else None
        joins = [partial(with_partners, own.urls[piece.shard], prefix_of(own.name)) for own in source.partners]
        shard = Shard(source.urls[piece.shard], count, joins)
        return ShardReader(shard, piece, cursor, self._reading, progress)

    def _deal(self) -> list[ShardSlice]:
        plan, count = self._plan, len(self._source.urls)
        identity: SeedKey = ("shards", plan.seed, plan.epoch, self._pass_number, *self._name)
        order = permutation(count, identity).tolist() if plan.shardshuffle else range(count)
        return deal(order, self._source.counts, plan.stream, plan.schedule.streams, self._blank.residues)

    def close(self) -> None:
        for reader in [reader for _, reader in self._open_now] + list(self._ahead):
            reader.close()
