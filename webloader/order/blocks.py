"""The order of `shuffle=Blocks(...)`: a stream's share of the permuted blocks, shuffled a window at a time."""

from __future__ import annotations

import math
from collections import deque

import numpy as np

from ..sources.plan import SourcePlan
from ..state.unread import NUMBER, Listed, Piece, Stretch, Unread, Window, share_of_pass
from ..tar.table import Table
from .block_layout import BlockLayout, block_length
from .context import Prepared, ReaderContext
from .numbered import NumberedOrder
from .prefetch import BlockWindow
from .seeds import permutation

_AHEAD = 1 << 26  # bytes beyond a window, so that the next one's first batch need not wait
_MOST_WINDOWS = 8
_MOST_IN_A_GROUP = 32  # two groups are on their way at a time, and a server is asked for 64 things at once
_SCATTERED_WINDOW = 4096  # samples whose numbers are worked out at a time; it decides the order


class PieceOrder(NumberedOrder):
    """Goes through what is `Unread`. By itself it is a true shuffle, which can be dealt again."""

    def __init__(
        self, source: SourcePlan, context: ReaderContext, position: Unread | None, length: int = 1, window: int = 0
    ) -> None:
        super().__init__(source, context, fresh=position is None)
        plan = context.plan
        self._identity = "blocks", plan.seed, plan.epoch, source.name
        self._layout = BlockLayout(self._index, length, self._identity)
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
            return numbers + earlier, numbers // self._layout.length
        assert not isinstance(piece, Stretch)
        numbers, blocks = self._layout.samples(*piece[:3])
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
        end = start + max(-(-stretch.length // windows), 1 if self._source.expand else self._layout.length)
        if end >= stop:
            end = stop
        elif (block_start := self._layout.block_start(pass_number, end)) > start:  # or a block's items would not fit
            end = block_start
        return Window(pass_number, start, end, 0, end - start), Stretch(pass_number, end, stop)


class BlockOrder(PieceOrder):
    """`share` is the source's part of the window and the memory."""

    def __init__(
        self, source: SourcePlan, context: ReaderContext, position: Unread | None, window: int, size: int, share: float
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
        length = block_length(index, min(size, plan.max_memory // 8))  # not by its share, which a resume may change
        super().__init__(source, context, position, length, min(window, fitting))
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
