"""An indexed source's samples by their numbers, which go on through the passes."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from contextlib import suppress

import numpy as np

from ..index.format import Index
from ..index.rows import tables_of
from ..index.tables import Lookup, Tables
from ..samples.fetching import TableFetch
from ..samples.table import Table
from ..sources.partners import IndexedPartners
from ..sources.plan import SourcePlan
from ..storage.access import Unreadable
from ..storage.files import File
from .context import Prepared, ReaderContext

_COLD_TASKS = 16  # after one miss of the page cache, so many tasks are read ahead without asking
_LONGEST_ADVICE = 1 << 26  # a longer run is of an unsorted shard, and mostly other samples
_JUDGED = 32  # samples, by which the cost of entering a compressed shard is known
_WORTH_A_WARNING = 8  # times a sample's own bytes
_HEADER = 512  # bytes that a member takes beside its own
_NEGLIGIBLE = 1 << 17  # bytes a sample


class IndexedSamples:
    def __init__(self, source: SourcePlan, context: ReaderContext) -> None:
        assert source.index is not None
        self.index, self._source, self._context = source.index, source, context
        self.tables = self._tables_of(source.index)
        self._partners = [
            IndexedPartners(own, self._tables_of(own.index), self.tables, context.files)
            for own in source.partners
            if own.index is not None
        ]
        self._cold = 0
        self._judged = self._own_bytes = self._inflated_bytes = 0

    def scattered(self, numbers: np.ndarray) -> Table:
        """Samples that the workers will fetch one by one. It warns if that is wasteful."""
        table = self.table(numbers)
        if self._judged < _JUDGED and table.needs_fetching:
            self._judge(table)
        return table

    def start_blocks(self, numbers: np.ndarray) -> TableFetch:
        """Begin to fetch runs of neighbouring samples. Of local plain tars, have the kernel read them."""
        table = self.table(numbers)
        fetch = TableFetch(table, self._context.members.fetcher, self._context.progress)
        if table.needs_fetching:
            # Memory is planned by the mean size. Where samples are much larger, the workers fetch them.
            usual = len(table) * self.index.archive_size / len(self.index)
            fitting = np.searchsorted(table.footprints.cumsum(), 1.5 * usual + self._context.plan.max_memory // 256)
            fetch.start(rows=int(fitting), ahead=True)
        starts = np.flatnonzero(np.diff(numbers, prepend=-2) != 1)
        firsts = np.minimum.reduceat(table.offsets.min(1, initial=sys.maxsize, where=table.sizes > 0), starts)
        ends = np.maximum.reduceat((table.offsets + table.sizes).max(1, initial=0), starts)
        for layout, first, end in zip(table.layouts[starts], firsts.tolist(), ends.tolist(), strict=True):
            if type(file := getattr(layout, "file", None)) is File and 0 < end - first < _LONGEST_ADVICE:
                with suppress(Unreadable):  # the worker will say so
                    self._context.files.advise(file, first, end - first)
        return fetch

    def finish(self, fetch: TableFetch) -> Table:
        """With their partners' members, which lie in runs too."""
        return self._joined(fetch.finish_or_lose(raise_on_error=self._context.plan.raise_on_error))

    def prepared(self, table: Table, *, is_joined: bool = False) -> Prepared:
        if self._source.selection.fields is None and (passes := self._stored(table) // len(self.index)).any():
            table = table.in_passes(passes.tolist())
        return self._context.prepared(table, self._source, None if is_joined else self._joined)

    def read_ahead(self, table: Table) -> None:
        """From a cold disk, a worker would wait for each member in turn."""
        if not table.sizes.size or table.faulty or type(table.layouts[0].file) is not File:
            return
        files, largest = self._context.files, table.sizes[0].argmax()
        middle = int(table.offsets[0, largest] + table.sizes[0, largest] // 2)
        try:
            if not files.is_cached(table.layouts[0].file, middle):
                self._cold = _COLD_TASKS
            for layout, _, cells in table.rows() if self._cold else ():
                for offset, size, data in cells:
                    if data is None and size:
                        files.advise(layout.file, offset, size)
        except Unreadable:  # the worker will say so
            pass
        self._cold = max(self._cold - 1, 0)

    def table(self, numbers: np.ndarray) -> Table:
        table = self.tables[numbers % len(self.index)]
        table.numbers = numbers * self._source.items
        if self.tables.reads_again:
            self._context.warning = (
                "These shards cannot be entered in the middle, and do not fit in memory together, so each is read "
                "many times over. Raise max_memory, or run `webloader repack` and use Blocks."
            )
        return table

    def _tables_of(self, index: Index) -> Tables:
        context, plan = self._context, self._context.plan
        sharers = sum(1 + len(source.partners) for source in plan.sources)
        means = context.members.fetcher, context.files, plan.max_memory, context.progress
        return tables_of(index, Lookup(self._source.selection, *means, sharers, plan.raise_on_error))

    def _judge(self, table: Table) -> None:
        for _, _, cells in table.rows():
            if inflated := [offset + size - at[2].offset for offset, size, at in cells if type(at) is tuple and at[2]]:
                self._judged += 1
                self._inflated_bytes += max(inflated)
                self._own_bytes += sum(size + _HEADER for _, size, _ in cells)
        factor = self._inflated_bytes / max(self._own_bytes, 1)
        if self._judged >= _JUDGED and factor >= _WORTH_A_WARNING and self._inflated_bytes > _NEGLIGIBLE * self._judged:
            self._context.warning = (
                f'With shuffle="all" these shards are inflated {factor:,.0f} times over, since each sample is read '
                "from a seek point before it. shuffle=Blocks() mixes nearly as well, and inflates them once."
            )

    def _stored(self, table: Table) -> np.ndarray:
        assert table.numbers is not None
        return np.asarray(table.numbers // self._source.items)

    def _joined(self, table: Table) -> Table:
        for partners in self._partners if table else ():
            table = partners.joined(table, self._stored(table) % len(self.index))
        return table


# What the orders of an indexed source have in common.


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

    def close(self) -> None:
        self._samples.tables.close()
