"""The order of `shuffle=Blocks(...)`: a stream's share of the permuted blocks, shuffled a window at a time."""

from __future__ import annotations

import math
from collections import deque
from contextlib import closing
from typing import NamedTuple

import numpy as np

from ..samples.fetching import TableFetch
from ..samples.table import OVERHEAD, Table
from ..sources.plan import SourcePlan
from ..state.unread import NUMBER, Expanded, Listed, Piece, Stretch, Unread, Window, share_of_pass
from .context import Prepared, ReaderContext
from .indexed import IndexedSamples, NumberedOrder
from .seeds import permutation
from .sequences import BandSequence, sequence_of

_AHEAD = 1 << 26  # bytes beyond a window, so that the next one's first batch need not wait
_MOST_WINDOWS = 8
_MOST_IN_A_GROUP = 32  # two groups are on their way at a time, and a server is asked for 64 things at once
_SCATTERED_WINDOW = 4096  # samples whose numbers are worked out at a time; it decides the order


class PieceOrder(NumberedOrder):
    """Goes through what is `Unread`. By itself it is a true shuffle, which can be dealt again."""

    def __init__(self, source: SourcePlan, context: ReaderContext, position: Unread | None, window: int = 0) -> None:
        super().__init__(source, context, fresh=position is None)
        plan = context.plan
        self._identity = "blocks", plan.seed, plan.epoch, source.name
        self._sequence = sequence_of(source, plan, self._identity)
        self._samples.tables.goes_forward = isinstance(self._sequence, BandSequence)
        unread = position or Unread(len(self._index), source.items)
        self._window = unread.window or window or _SCATTERED_WINDOW
        self.position = self._with_window_first(unread._replace(window=self._window, items=source.items))
        self._last_pass_with_data = -1 if position is None else self.pass_number
        self._numbers = np.arange(0)  # those that remain of the first piece, once they are worked out

    @property
    def pass_number(self) -> int:
        return self.position.pieces[0].pass_number if self.position.pieces else max(self.position.next_pass, 1)

    @property
    def ended(self) -> bool:
        return not self.position.pieces

    def _end(self) -> None:
        self.position = self.position._replace(pieces=())

    def _draw(self, count: int) -> Table:
        piece, *rest = self.position.pieces
        table = self._next_rows(piece, count := min(count, piece.length))
        pieces = (piece.cut(count, piece.length), *rest)
        self.position = self._with_window_first(self.position._replace(pieces=pieces))
        return table

    def _next_rows(self, piece: Piece, count: int) -> Table:
        if not len(self._numbers):
            self._numbers, _ = self._samples_of(piece)
        numbers, self._numbers = self._numbers[:count], self._numbers[count:]
        return self._samples.scattered(numbers)

    def _samples_of(self, piece: Piece) -> tuple[np.ndarray, np.ndarray]:
        """Their numbers in the order in which they come, and a number for each one's block."""
        earlier = piece.pass_number * len(self._index)
        if isinstance(piece, Listed):
            numbers = np.frombuffer(piece.numbers, NUMBER)
            if self._source.expand:
                numbers = np.unique(numbers // self._source.items)
            return numbers + earlier, numbers // self._sequence.length
        assert not isinstance(piece, Stretch)
        numbers, blocks = self._sequence.samples(*piece[:3])
        rows = permutation(len(numbers), (*self._identity, *piece[:3]))[piece.first : piece.last]
        return numbers[rows] + earlier, blocks[rows]

    def _with_window_first(self, unread: Unread) -> Unread:
        """The same samples, with a first piece that is ready to be read, or with none at the end."""
        plan, pieces, next_pass = self._plan, unread.pieces, unread.next_pass
        while True:
            if pieces and not pieces[0].length:
                pieces = pieces[1:]
            elif not pieces and unread.total and next_pass < (plan.passes or math.inf):
                pieces = (share_of_pass(unread.total, next_pass, plan.stream, plan.schedule.streams),)
                next_pass += 1
            elif pieces and isinstance(pieces[0], Stretch):
                pieces = (*self._split(pieces[0]), *pieces[1:])
            else:
                return unread._replace(next_pass=next_pass, pieces=tuple(piece for piece in pieces if piece.length))

    def _split(self, stretch: Stretch) -> tuple[Window, Stretch]:
        """Windows have whole blocks, and are about equal, so that the last is mixed as well as the others."""
        pass_number, start, stop = stretch
        windows = -(-stretch.length // self._window)
        end = start + max(-(-stretch.length // windows), 1 if self._source.expand else self._sequence.length)
        if end >= stop:
            end = stop
        elif (block_start := self._sequence.block_start(pass_number, end)) > start:  # or a block's items would not fit
            end = block_start
        return Window(pass_number, start, end, 0, end - start), Stretch(pass_number, end, stop)


class BlockOrder(PieceOrder):
    """`share` is the source's part of the window and the memory."""

    def __init__(
        self, source: SourcePlan, context: ReaderContext, position: Unread | None, window: int, share: float
    ) -> None:
        assert source.index is not None
        plan, index = context.plan, source.index
        stored = sum(own.archive_size for own in (index, *(partners.index for partners in source.partners)) if own)
        mean = max(stored // max(len(index), 1), 1)
        memory, window = int(plan.max_memory * share), math.ceil(window * share)
        fitting = max(int(memory * plan.window_share) // self._footprint(mean, source, context, position), 1)
        if fitting < min(window, len(index) // plan.schedule.streams):
            context.warning = (
                f"max_memory closes the shuffle window at {fitting:,} of {window:,} samples, so the shuffle is weaker. "
                "Raise max_memory, or give Blocks a smaller size."
            )
        super().__init__(source, context, position, min(window, fitting))
        length = self._sequence.block_length(self._window)
        if isinstance(self._sequence, BandSequence) and length * 4 > self._window and not plan.is_padding:
            context.warning = (
                "These Parquet files have such large row groups that few can be read at a time, so the shuffle is "
                "weaker. Write them with row groups of about 1,000 rows, or raise max_memory."
            )
        ahead = int(min(_AHEAD * share, memory // 4 // plan.streams_per_rank)) // mean
        self._group = min(max(ahead // 2 // length, 1), _MOST_IN_A_GROUP)  # blocks that are started together
        self._most_held = self._window + ahead - self._group * length  # before another group is started
        self._windows: deque[BlockWindow] = deque()
        self._beyond = self.position  # the last of those

    def _footprint(self, mean: int, source: SourcePlan, context: ReaderContext, position: Unread | None) -> int:
        """The memory that a stored sample of so many bytes takes."""
        return mean

    def _prepared(self, drawn: Table) -> Prepared:
        return self._samples.prepared(drawn, is_joined=True)

    def _next_rows(self, piece: Piece, count: int) -> Table:
        if not self._windows:
            self._open_next()
        table = self._windows[0].take(count)
        if not self._windows[0].remaining:
            self._windows.popleft()
        return table

    def _read_ahead(self, table: Table) -> None:
        """Start on one more group of blocks, or on several small ones, while there is room and few are on their way."""
        windows = self._windows
        while sum(window.held for window in windows) < self._most_held and not self._plan.is_padding:
            if sum(window.on_their_way for window in windows) > 1 or self.ended:
                return
            needs_window = not windows or windows[-1].all_started
            if needs_window and (len(windows) == _MOST_WINDOWS or not self._open_next()):
                return
            if windows[-1].start_group() >= 1:
                return

    def _open_next(self) -> bool:
        if pieces := self._beyond.pieces:
            self._windows.append(BlockWindow(self._samples, *self._samples_of(pieces[0]), self._group))
            self._beyond = self._with_window_first(self._beyond._replace(pieces=pieces[1:]))
        return bool(pieces)

    def close(self) -> None:
        for window in self._windows:
            window.close()
        super().close()


# `Blocks` with `expand`: a window's samples are all expanded, and then what they gave is shuffled.

_PROBED = 8


class ExpandedBlockOrder(BlockOrder):
    def __init__(
        self, source: SourcePlan, context: ReaderContext, position: Unread | None, window: int, share: float
    ) -> None:
        super().__init__(source, context, position, window, share)
        self._table: Table | None = None  # of the first piece
        self._rows = np.arange(0)  # those that remain, in their order
        self._key_sum = 0  # of the others

    def _footprint(self, mean: int, source: SourcePlan, context: ReaderContext, position: Unread | None) -> int:
        """A window is whole until its end, and the next is on its way. A few samples tell how many items one has."""
        if not source.index or (position and position.window):
            return 2 * mean
        samples, numbers = IndexedSamples(source, context), np.unique(np.arange(_PROBED) * len(source.index) // _PROBED)
        with closing(samples.tables):
            samples.tables.goes_forward = True
            return 2 * (mean + OVERHEAD * len(samples.prepared(samples.table(numbers)).table) // len(numbers))

    def _prepared(self, drawn: Table) -> Prepared:
        return Prepared(drawn)

    def _draw(self, count: int) -> Table:
        piece, *rest = self.position.pieces
        if self._table is None:
            self._table = self._load(piece)
        if self._plan.raise_on_error and self._table.errors():
            return self._table[-1:]  # the window was cut short there, so no place in it would hold for a resume
        rows, self._rows = self._rows[:count], self._rows[count:]
        table = self._table[rows[rows >= 0]]
        if not len(self._rows):
            self._table = None
        elif isinstance(piece, Listed):
            rest.insert(0, piece.cut(len(rows), piece.length))
        else:
            self._key_sum += int(table.key_codes.sum())
            rest.insert(0, Expanded._make([*piece[:5], getattr(piece, "taken", 0) + len(rows), self._key_sum]))
        self.position = self._with_window_first(self.position._replace(pieces=tuple(rest)))
        return table

    def _load(self, piece: Piece) -> Table:
        if not self._windows:
            self._open_next()
        table, counts = super()._prepared(self._next_rows(piece, self._windows[0].remaining))
        if isinstance(piece, Listed):
            first = piece.pass_number * len(self._index) * self._source.items
            self._rows = table.rows_numbered(np.frombuffer(piece.numbers, NUMBER) + first)
            return table
        taken = getattr(piece, "taken", 0)
        rows = permutation(len(table), (*self._identity, "expanded", *piece[:5]))
        self._rows, self._key_sum = rows[taken:], int(table[rows[:taken]].key_codes.sum())
        if not (self._plan.raise_on_error and table.errors()):
            self._context.diverged |= getattr(piece, "key_sum", None) not in (None, self._key_sum)
        if not taken:
            self._context.counts.update(counts)
        return table


# Fetch and inflate a window's blocks side by side, in the order in which they are first needed.


class _Group(NamedTuple):
    rows: np.ndarray
    fetch: TableFetch


class BlockWindow:
    """`numbers` are its samples in the order in which they are taken. `group` blocks are started together."""

    def __init__(self, samples: IndexedSamples, numbers: np.ndarray, blocks: np.ndarray, group: int) -> None:
        self._samples, self._numbers = samples, numbers
        self._blocks_a_group = group
        _, first_rows, block_of = np.unique(blocks, return_index=True, return_inverse=True)
        self._blocks = len(first_rows)
        self._group_of = np.argsort(np.argsort(first_rows))[block_of] // self._blocks_a_group
        by_group = np.lexsort((numbers, self._group_of))
        self._unstarted = deque(np.split(by_group, np.flatnonzero(np.diff(self._group_of[by_group])) + 1))
        self._started: deque[_Group] = deque()
        self._finished = self._taken = self._fetched = 0
        self._table = Table.blank(len(numbers))

    @property
    def remaining(self) -> int:
        return len(self._numbers) - self._taken

    @property
    def held(self) -> int:
        """Samples that are here or on their way."""
        return self._fetched - self._taken

    @property
    def all_started(self) -> bool:
        return not self._unstarted

    @property
    def on_their_way(self) -> float:
        """How many groups, where a small one counts for less."""
        return sum(group.fetch.unfinished for group in self._started) / self._blocks_a_group

    def start_group(self) -> float:
        """Return how much of a whole group it is."""
        rows = self._unstarted.popleft()
        self._started.append(_Group(rows, self._samples.start_blocks(self._numbers[rows])))
        self._fetched += len(rows)
        return min(self._blocks / self._blocks_a_group, 1)

    def take(self, count: int) -> Table:
        rows = np.arange(self._taken, self._taken + count)
        for _ in range(self._finished, int(self._group_of[rows].max()) + 1):
            while self._unstarted and len(self._started) < 2:
                self.start_group()
            own, fetch = self._started[0]
            self._table.put(own, self._samples.finish(fetch))
            self._started.popleft()
            self._finished += 1
        table = self._table[rows]
        self._table.data[rows] = None  # their memory is the next window's
        self._taken += count
        return table

    def close(self) -> None:
        for group in self._started:
            group.fetch.close()
