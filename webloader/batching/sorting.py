"""The modes in which the reader puts similar samples together."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ..common import checks
from ..decode.collate import is_tensor
from ..decode.sample import Sample
from ..order import seeds
from ..order.context import ReaderContext
from ..state.positions import ReaderPosition
from .batcher import LONGEST_WAIT, NO_SAMPLES, SortingBatcher
from .mode import Batching, BatchingMode

# `batching=Buckets(by)`.

SHORTEST_WAIT = 1 << 14  # samples that a bucket waits to fill, at the least; it decides the order


@dataclass(frozen=True)
class Buckets(Batching):
    """Batches of `batch_size` whose samples share one value of `by(sample)`."""

    by: Callable[[Any], Hashable]

    def __post_init__(self) -> None:
        checks.function("by", self.by)

    def _mode(self, plain: BatchingMode) -> BatchingMode:
        batcher = partial(_BucketBatcher, buckets=self)
        return replace(plain, setup="Buckets", batcher=batcher, whole_tasks=True, sorts=True)


class _BucketBatcher(SortingBatcher):
    def __init__(self, context: ReaderContext, position: ReaderPosition, buckets: Buckets) -> None:
        super().__init__(context, position)
        self._by = buckets.by
        self._buckets: dict[Any, list[int]] = {}
        self._size = 0
        # Heaps of a sample's number and its bucket, so that a choice costs the same with any number of buckets.
        self._full: list[tuple[int, Any]] = []  # by the sample that filled it
        self._oldest: list[tuple[int, Any]] = []  # by its first sample; entries of samples that have left stay a while
        self._sort(self.pending.waiting)

    def choose(self, task: int) -> np.ndarray:
        size = self.plan.schedule.size(self.plan.stream, task)
        assert size
        if size != self._size:
            self._size = size
            self._full = sorted(
                (bucket[size - 1], value) for value, bucket in self._buckets.items() if bucket[size - 1 :]
            )
        patience = max(min(max(128 * size, SHORTEST_WAIT), LONGEST_WAIT), 16 * size)
        while not self.context.halted:
            if self._full:
                return self._take(heapq.heappop(self._full)[1])
            oldest = self._oldest_bucket()
            if oldest and (self.mix.ended or self.room <= 0 or self.pending.taken - oldest[0] > patience):
                if self.room <= 0:
                    self.context.warning = "max_memory cannot hold the buckets, so batches are short. Raise it."
                numbers = self._take(oldest[1])
                if self.plan.keeps_short:
                    return numbers
                self.context.counts["dropped"] += len(self.pending.remove(numbers))
            elif self.mix.ended or self.context.interrupted:
                break
            else:
                self._sort(self.pending.fill(self.next_chunk()))
        return NO_SAMPLES

    def _oldest_bucket(self) -> tuple[int, Any] | None:
        while self._oldest:
            number, value = self._oldest[0]
            if self._buckets.get(value, [None])[0] == number:
                return number, value
            heapq.heappop(self._oldest)
        return None

    def _sort(self, numbers: np.ndarray) -> None:
        for value, number in self.measure(numbers, self._bucket_of, "Buckets' function"):
            bucket = self._buckets.setdefault(value, [])
            bucket.append(number)
            if len(bucket) == 1:
                heapq.heappush(self._oldest, (number, value))
            if len(bucket) == self._size:
                heapq.heappush(self._full, (number, value))

    def _bucket_of(self, sample: Sample) -> Any:
        value = _by_value(self._by(sample))
        hash(value)  # so that it is this sample that fails
        return value

    def _take(self, value: Any) -> np.ndarray:
        bucket, size = self._buckets.pop(value), self._size
        if rest := bucket[size:]:
            self._buckets[value] = rest
            heapq.heappush(self._oldest, (rest[0], value))
        if len(rest) >= size:
            heapq.heappush(self._full, (rest[size - 1], value))
        return np.array(bucket[:size])


def _by_value(bucket: Any) -> Any:
    """Tensors are hashed by identity and NaN equals nothing, so each would make a bucket of its own."""
    if isinstance(bucket, tuple):
        return tuple(map(_by_value, bucket))
    value = bucket.item() if is_tensor(bucket) else bucket
    if isinstance(value, float | np.floating) and math.isnan(value):
        raise ValueError("NaN names no bucket")
    return value


# `batching=Budget(total, length)`.

_Measured = list[tuple[float, int]]  # each sample's length and number


@dataclass(frozen=True)
class Budget(Batching):
    """Batches of similar `length(sample)`, whose rows times their longest is at most `total`."""

    total: float
    length: Callable[[Any], float]

    def __post_init__(self) -> None:
        if isinstance(self.total, bool) or not hasattr(self.total, "__float__") or not self.total > 0:
            raise ValueError(f"total={self.total!r} must be a number above zero.")
        checks.function("length", self.length)

    def _mode(self, plain: BatchingMode) -> BatchingMode:
        """It needs no `batch_size`. One that is given is the most rows in a batch."""
        setup, batcher = f"Budget({float(self.total):g})", partial(_BudgetBatcher, budget=self)
        return replace(plain, setup=setup, batcher=batcher, whole_tasks=True, sorts=True, sizes_vary=True)


class _BudgetBatcher(SortingBatcher):
    """Sorts a window of samples into batches, and gives those in a random order."""

    def __init__(self, context: ReaderContext, position: ReaderPosition, budget: Budget) -> None:
        super().__init__(context, position)
        self._budget = budget
        self._window = min(self.plan.shuffle.sort_window, LONGEST_WAIT)
        self._batches = [self._measured(self.pending.waiting)]
        self._batched_for: int | None = 0  # the `batch_size`, or 0 for a window that is not yet sorted

    def choose(self, task: int) -> np.ndarray:
        plan = self.plan
        if not self.pending:
            self._batches, self._batched_for = [self._next_window()], 0
        if not self.pending or self.context.halted:
            return NO_SAMPLES
        size = plan.schedule.size(plan.stream, task)
        if size != self._batched_for:
            samples = sorted(sample for batch in self._batches for sample in batch)
            self._batches, self._batched_for = self._batched(samples, size), size
        draw = seeds.number(("budget", plan.seed, plan.epoch, plan.stream, task))
        return np.array([number for _, number in self._batches.pop(draw % len(self._batches))])

    def _next_window(self) -> _Measured:
        samples: _Measured = []
        while len(samples) < self._window and self.room > 0 and not (self.mix.ended or self.context.interrupted):
            samples += self._measured(self.pending.fill(min(self.next_chunk(), self._window - len(samples))))
        return samples

    def _measured(self, numbers: np.ndarray) -> _Measured:
        return self.measure(numbers, self._length, "Budget's function")

    def _length(self, sample: Sample) -> float:
        length = float(self._budget.length(sample))
        if not 0 <= length <= self._budget.total:
            raise ValueError(f"its length is {length:g}, which is not within total={self._budget.total:g}")
        return length

    def _batched(self, samples: _Measured, size: int | None) -> list[_Measured]:
        """Each batch is as long as it can be, so taking some away leaves the others as they are."""
        batches: list[_Measured] = [[]]
        for length, number in samples:
            rows = len(batches[-1]) + 1
            if rows > (size or math.inf) or rows * length > self._budget.total:
                batches.append([])
            batches[-1].append((length, number))
        return batches
