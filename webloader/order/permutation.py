"""The order of `shuffle="all"`: a permutation of an index, computed a block at a time and never stored."""

from __future__ import annotations

import math
import sys

import numpy as np

from ..sources.plan import SourcePlan
from ..tar.table import Table
from .context import ReaderContext
from .indexed import IndexedSamples
from .seeds import number

# These decide the order.
_ROUNDS = 10
_SHORTEST_SIDE = 16  # on a smaller square, so few rounds would favour some orders

_BLOCK = 8192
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


class PermutationOrder:
    """The passes lie end to end, and the streams take their samples in turn."""

    at_heads = False

    def __init__(self, source: SourcePlan, context: ReaderContext, position: int | None) -> None:
        self._samples = IndexedSamples(source, context)
        self._source, self._context, self._index = source, context, self._samples.index
        self._plan = plan = context.plan
        self._key = np.uint64(number(("all", plan.seed, plan.epoch, source.name)))
        total = len(self._index) * (plan.passes or sys.maxsize)
        self._places = range(plan.stream, min(total, sys.maxsize), plan.schedule.streams)
        self.position = position or 0
        self._block, self._block_start = np.arange(0), 0
        self._last_pass_with_data = self.pass_number if self.position else -1
        if not self.position and not plan.stream:
            context.errors += self._index.damage

    @property
    def pass_number(self) -> int:
        return (self._places.start + self.position * self._places.step) // len(self._index) if self._index else 1

    @property
    def remaining(self) -> int:
        return len(self._places) - self.position

    @property
    def ended(self) -> bool:
        return self.remaining <= 0

    def take(self, count: int) -> Table:
        context, parts = self._context, []
        while count and not self.ended and not context.interrupted:
            context.progress()
            pass_number, numbers = self.pass_number, self._next(count)
            table, unmatched = self._samples.filtered(self._samples.scattered(numbers), numbers)
            context.filtered += len(numbers) - len(table)
            context.unmatched += unmatched
            parts.append(part := context.drop_errors(table))
            self.position += len(numbers)
            count -= len(part)
            if part and (not part.faulty or part.sound_rows.any()):
                self._last_pass_with_data = max(pass_number, self.pass_number - 1)
            empty_passes = self.pass_number - self._last_pass_with_data - 1
            if context.gives_up_on(self._source, empty_passes, ever_gave=self._last_pass_with_data >= 0):
                self.position = len(self._places)
        if not self._index:
            context.gives_up_on(self._source, sys.maxsize, ever_gave=False)
        table = Table.joined(parts)
        self._samples.read_ahead(table)
        return table

    def _next(self, count: int) -> np.ndarray:
        if not 0 <= self.position - self._block_start < len(self._block):
            # One that has jumped will do so again, past other ranks' batches.
            jumped = self.position != self._block_start + len(self._block)
            length = count if jumped else max(len(self._index), 256)
            places = self._places[self.position : self.position + min(_BLOCK, length)]
            pass_numbers, within = np.divmod(np.arange(places.start, places.stop, places.step), len(self._index))
            keys = _scrambled(pass_numbers.astype(np.uint64) * _GOLDEN + self._key)
            self._block, self._block_start = permuted(within, len(self._index), keys), self.position
        return self._block[self.position - self._block_start :][:count]

    def close(self) -> None:
        """It opens nothing of its own."""
