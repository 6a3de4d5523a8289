"""What the orders of an indexed source have in common."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod

import numpy as np

from ..sources.plan import SourcePlan
from ..tar.table import Table
from .context import Prepared, ReaderContext
from .indexed import IndexedSamples


class NumberedOrder(ABC):
    """Filters act on what it draws, so its position does not depend on them."""

    def __init__(self, source: SourcePlan, context: ReaderContext, *, fresh: bool) -> None:
        self._samples = IndexedSamples(source, context)
        self._source, self._context, self._plan, self._index = source, context, context.plan, self._samples.index
        self._last_pass_with_data = -1
        if fresh and not context.plan.stream:
            context.errors += self._index.damage

    @property
    @abstractmethod
    def pass_number(self) -> int: ...

    @property
    @abstractmethod
    def ended(self) -> bool: ...

    @abstractmethod
    def _draw(self, count: int) -> Table:
        """The next samples: at least one, and at most so many."""

    @abstractmethod
    def _end(self) -> None: ...

    def take(self, count: int) -> Table:
        context, parts = self._context, []
        while count and not self.ended and not context.interrupted:
            context.progress()
            pass_number, drawn = self.pass_number, self._draw(count)
            table, counts = self._prepared(drawn)
            context.counts.update(counts)
            parts.append(part := context.drop_errors(table))
            count -= len(part)
            if part.has_sample:
                self._last_pass_with_data = max(pass_number, self.pass_number - 1)
            empty_passes = self.pass_number - self._last_pass_with_data - 1
            if context.gives_up_on(self._source, empty_passes, ever_gave=self._last_pass_with_data >= 0):
                self._end()
        if not self._index:
            context.gives_up_on(self._source, sys.maxsize, ever_gave=False)
        table = Table.joined(parts)
        self._read_ahead(table)
        return table

    def again(self, numbers: np.ndarray) -> Table:
        """Samples that this or another stream has taken before, in any order and perhaps with others."""
        stored = self._samples.table(np.unique(numbers // self._source.items))
        return self._context.drop_errors(self._samples.prepared(stored).table)

    def _prepared(self, drawn: Table) -> Prepared:
        return self._samples.prepared(drawn)

    def _read_ahead(self, table: Table) -> None:
        self._samples.read_ahead(table)

    def close(self) -> None:  # noqa: B027
        """It opens nothing of its own."""
