"""Fetch and inflate a window's blocks side by side, in the order in which they are first needed."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

import numpy as np

from ..tar.fetching import TableFetch
from ..tar.table import Table
from .indexed import IndexedSamples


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
