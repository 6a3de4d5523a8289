"""`Blocks` with `expand`: a window's samples are all expanded, and then what they gave is shuffled."""

from __future__ import annotations

import numpy as np

from ..sources.plan import SourcePlan
from ..state.unread import NUMBER, Expanded, Listed, Piece, Unread
from ..tar.table import OVERHEAD, Table
from .blocks import BlockOrder
from .context import Prepared, ReaderContext
from .indexed import IndexedSamples
from .seeds import permutation

_PROBED = 8


class ExpandedBlockOrder(BlockOrder):
    def __init__(
        self, source: SourcePlan, context: ReaderContext, position: Unread | None, window: int, size: int, share: float
    ) -> None:
        super().__init__(source, context, position, window, size, share)
        self._table: Table | None = None  # of the first piece
        self._rows = np.arange(0)  # those that remain, in their order
        self._key_sum = 0  # of the others

    def _footprint(self, mean: int, source: SourcePlan, context: ReaderContext, position: Unread | None) -> int:
        """A window is whole until its end, and the next is on its way. A few samples tell how many items one has."""
        if not source.index or (position and position.window):
            return 2 * mean
        samples, numbers = IndexedSamples(source, context), np.unique(np.arange(_PROBED) * len(source.index) // _PROBED)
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
