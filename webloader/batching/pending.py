"""Samples that have left their order and wait for a task, and how to find them again after a resume."""

from __future__ import annotations

import zlib
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..order.context import ReaderContext
from ..order.mix import Mix
from ..state.positions import SOURCE, PendingPosition
from ..state.unread import NUMBER
from ..tar.table import EMPTY, Table

_REPLAYED_AT_A_TIME = 256


class PendingSamples:
    """Samples are known by numbers that count them as they come. Only differences between those mean anything.

    Their position is the sources' positions before the oldest one that waits, and a bit for each sample since.
    """

    def __init__(self, mix: Mix, context: ReaderContext) -> None:
        self._mix, self._context = mix, context
        self._table, self._numbers = EMPTY, np.arange(0)
        self._marks: deque[tuple[int, dict[str, Any]]] = deque()  # the sources' positions before some of the numbers
        self._sources, self._waiting = np.zeros(0, SOURCE), np.zeros(0, bool)  # from the first mark on
        self._key_codes = np.arange(0)  # likewise
        self.taken = 0
        self.footprint = 0

    def __bool__(self) -> bool:
        return bool(self._marks)

    @property
    def _first(self) -> int:
        return self.taken - len(self._waiting)

    @property
    def waiting(self) -> np.ndarray:
        return np.flatnonzero(self._waiting) + self._first

    def fill(self, count: int) -> np.ndarray:
        """Take more from the mix, and return their numbers."""
        positions = self._mix.positions
        table, sources = self._mix.take(count)
        return self._add(positions, table, sources, np.ones(len(table), bool))

    def restore(self, pending: PendingPosition, before: dict[str, Any]) -> Iterator[None]:
        """Take the same samples again, and yield after each few. A source that has left the mix stays unread."""
        names = self._mix.names
        sources, waiting = pending.drawn()
        draws = np.array([names.index(name) if name in names else -1 for name in pending.names])[sources]
        draws, waiting = draws[draws >= 0].astype(SOURCE), waiting[draws >= 0]
        if pending.sources_after:
            self._look_up(
                [sample for sample in pending.waiting_samples() if sample[0] in names], before, draws, waiting
            )
            yield
            return
        again = [(np.zeros(0, SOURCE), EMPTY.key_codes)]
        for start in range(0, len(draws), _REPLAYED_AT_A_TIME):
            positions = self._mix.positions
            table, given = self._mix.gather(draws[start : start + _REPLAYED_AT_A_TIME])
            self._add(positions, table, given, waiting[start : start + len(given)])
            again.append((given, table.key_codes))
            yield
        found = self._key_sums(*map(np.concatenate, zip(*again, strict=True)))
        self._context.diverged |= any(pending.key_sums.get(name, own) != own for name, own in found.items())

    def _look_up(
        self, samples: list[tuple[str, int]], before: dict[str, Any], sources: np.ndarray, waiting: np.ndarray
    ) -> None:
        """By their numbers, so it does not matter whether the samples between them are still what they were."""
        table, found = self._mix.again([name for name, _ in samples], [number for _, number in samples])
        waiting[waiting] = found
        if table:
            self._add(before, table[np.maximum(waiting.cumsum() - 1, 0)], sources, waiting)

    def _key_sums(self, sources: np.ndarray, key_codes: np.ndarray) -> dict[str, int]:
        """Their order counts too, since what is consumed is known by its place."""
        return {name: zlib.crc32(key_codes[sources == source].tobytes()) for source, name in enumerate(self._mix.names)}

    def _add(self, positions: dict[str, Any], table: Table, sources: np.ndarray, waiting: np.ndarray) -> np.ndarray:
        numbers = np.flatnonzero(waiting) + self.taken
        kept = np.searchsorted(self._numbers, self.waiting)
        self._key_codes = np.append(self._key_codes, table.key_codes)
        table = table if waiting.all() else table[waiting]
        self._table = Table.joined([self._table[kept], table]) if len(kept) else table
        self._numbers = np.concatenate([self._numbers[kept], numbers])
        self._marks.append((self.taken, positions))
        self._sources, self._waiting = np.append(self._sources, sources), np.append(self._waiting, waiting)
        self.taken, self.footprint = self.taken + len(waiting), self.footprint + int(table.footprints.sum())
        self._forget()
        return numbers

    def __getitem__(self, numbers: np.ndarray) -> Table:
        return self._table[np.searchsorted(self._numbers, numbers)]

    def keep_fetched(self, numbers: np.ndarray, table: Table) -> None:
        """Take over the members that were fetched into a copy of these rows, so that no worker fetches them again."""
        self._table.data[np.searchsorted(self._numbers, numbers)] = table.data

    def remove(self, numbers: np.ndarray) -> Table:
        rows = np.searchsorted(self._numbers, numbers)
        table = self._table[rows]
        self._table.data[rows] = None
        self._waiting[numbers - self._first] = False
        self.footprint -= int(table.footprints.sum())
        self._forget()
        return table

    def _forget(self) -> None:
        """Keep the last mark that lies before every waiting sample, and what follows it."""
        oldest = self._first + int(self._waiting.argmax()) if self._waiting.any() else None
        while self._marks and (oldest is None or (len(self._marks) > 1 and self._marks[1][0] <= oldest)):
            self._marks.popleft()
        start = (self._marks[0][0] if self._marks else self.taken) - self._first
        self._sources, self._waiting = self._sources[start:], self._waiting[start:]
        self._key_codes = self._key_codes[start:]

    def position(self) -> tuple[dict[str, Any], PendingPosition | None]:
        if not self._marks:
            return self._mix.positions, None
        sources, waiting = (zlib.compress(bits.tobytes(), 1) for bits in (self._sources, np.packbits(self._waiting)))
        pending = PendingPosition(self._mix.names, sources, waiting, self._key_sums(self._sources, self._key_codes))
        if self._context.plan.shuffle.can_be_dealt_again and self._table.numbers is not None:
            numbers = self._table.numbers[np.searchsorted(self._numbers, self.waiting)]
            pending = pending._replace(numbers=numbers.astype(NUMBER).tobytes(), sources_after=self._mix.positions)
        return self._marks[0][1], pending
