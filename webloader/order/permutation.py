"""The order of `shuffle="all"`: a permutation of an index, computed a chunk at a time and never stored."""

from __future__ import annotations

import math
import sys

import numpy as np

from ..samples.table import EMPTY, Table
from ..sources.plan import SourcePlan
from .context import ReaderContext
from .indexed import NumberedOrder
from .seeds import number

# These decide the order.
_ROUNDS = 10
_SHORTEST_SIDE = 16  # on a smaller square, so few rounds would favour some orders

_CHUNK = 8192
_MOST_AHEAD = 2048
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def permuted(places: np.ndarray, count: int, keys: np.ndarray) -> np.ndarray:
    """What stands at each position in the permutation of `range(count)` that its key chooses.

    A Feistel network permutes a square, and a number that lands outside the range goes through it again.
    """
    side = np.uint64(max(math.isqrt(count - 1) + 1, _SHORTEST_SIDE))
    numbers, pending = places.astype(np.uint64), np.arange(len(places))
    while len(pending):
        (left, right), key = np.divmod(numbers[pending], side), keys[pending]
        for _ in range(_ROUNDS):
            key = key + _GOLDEN
            left += (_scrambled(right + key) >> 32) * side >> 32
            left, right = right, np.where(left >= side, left - side, left)
        numbers[pending] = left * side + right
        pending = pending[numbers[pending] >= count]
    return numbers.astype(np.int64)


def _scrambled(values: np.ndarray) -> np.ndarray:
    """SplitMix64's mixing of bits."""
    values = (values ^ values >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> 27) * np.uint64(0x94D049BB133111EB)
    return np.asarray(values ^ values >> 31)


class PermutationOrder(NumberedOrder):
    """The passes lie end to end, and the streams take their samples in turn."""

    def __init__(self, source: SourcePlan, context: ReaderContext, position: int | None) -> None:
        super().__init__(source, context, fresh=not position)
        plan = context.plan
        self._key = np.uint64(number(("all", plan.seed, plan.epoch, source.name)))
        total = len(self._index) * (plan.passes or sys.maxsize)
        self._places = range(plan.stream, min(total, sys.maxsize), plan.schedule.streams)
        self.position = position or 0
        self._chunk, self._chunk_start = np.arange(0), 0
        self._ahead, self._ahead_start = EMPTY, self.position  # samples that are looked up and not yet drawn
        self._looked_up, self._is_light = 0, True
        self._last_pass_with_data = self.pass_number if self.position else -1

    @property
    def pass_number(self) -> int:
        return (self._places.start + self.position * self._places.step) // len(self._index) if self._index else 1

    @property
    def remaining(self) -> int:
        return len(self._places) - self.position

    @property
    def ended(self) -> bool:
        return self.remaining <= 0

    def _end(self) -> None:
        self.position = len(self._places)

    def _draw(self, count: int) -> Table:
        if self.position != self._ahead_start or len(self._ahead) < count:
            # A look-up costs about the same for any number of samples, so a reader that goes straight on takes more.
            goes_on = self.position == self._ahead_start and self._is_light
            self._looked_up = max(count, min(2 * self._looked_up, _MOST_AHEAD) if goes_on else 0)
            self._ahead = self._samples.scattered(self._next_numbers(self._looked_up))
            is_large = self._samples.tables.holds_bytes and self._ahead.footprints.sum() > self._plan.max_memory // 128
            self._is_light = self._is_light and not self._ahead.needs_fetching and not is_large
        table, self._ahead = self._ahead[:count], self._ahead[count:]
        self.position = self._ahead_start = self.position + len(table)
        return table

    def _next_numbers(self, count: int) -> np.ndarray:
        """So many, or fewer."""
        total = len(self._index)
        if not 0 <= self.position - self._chunk_start < len(self._chunk):
            # One that has jumped will do so again, past other ranks' batches.
            jumped = self.position != self._chunk_start + len(self._chunk)
            places = self._places[self.position : self.position + min(_CHUNK, count if jumped else max(total, 256))]
            pass_numbers, within = np.divmod(np.arange(places.start, places.stop, places.step), total)
            keys = _scrambled(pass_numbers.astype(np.uint64) * _GOLDEN + self._key)
            self._chunk, self._chunk_start = permuted(within, total, keys) + pass_numbers * total, self.position
        return self._chunk[self.position - self._chunk_start :][:count]
