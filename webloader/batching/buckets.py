"""`batching=Buckets(by)`."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..common import checks
from ..decode.collate import is_tensor
from ..decode.sample import Sample
from ..order.context import ReaderContext
from ..state.positions import ReaderPosition
from .batcher import LONGEST_WAIT, NO_SAMPLES, Batcher, SortingBatcher
from .records import Task
from .whole_tasks import SortedBatches

SHORTEST_WAIT = 1 << 14  # samples that a bucket waits to fill, at the least; it decides the order


@dataclass(frozen=True)
class Buckets:
    """Batches of `batch_size` whose samples share one value of `by(sample)`."""

    by: Callable[[Any], Hashable]

    def __post_init__(self) -> None:
        checks.function("by", self.by)


class BucketBatches(SortedBatches):
    @property
    def setup(self) -> str:
        return "Buckets"

    def batcher(self, context: ReaderContext, position: ReaderPosition) -> Batcher:
        return _BucketBatcher(context, position, self.argument)

    def suits_direct(self, samples: int) -> bool:
        return samples == self.batch_size or not self.pads

    def _rows_wanted(self, task: Task) -> int:
        """A short bucket is padded with its own samples."""
        return max(super()._rows_wanted(task), (self.batch_size or 0) if self.pads else 0)


class _BucketBatcher(SortingBatcher):
    def __init__(self, context: ReaderContext, position: ReaderPosition, buckets: Buckets) -> None:
        super().__init__(context, position)
        self._by = buckets.by
        self._buckets: dict[Any, list[int]] = {}
        self._sort(self.pending.waiting)

    def choose(self, task: int) -> np.ndarray:
        size = self.plan.schedule.size(self.plan.stream, task)
        assert size
        patience = max(min(max(128 * size, SHORTEST_WAIT), LONGEST_WAIT), 16 * size)
        buckets = self._buckets
        while not self.context.halted:
            if full := [value for value, samples in buckets.items() if len(samples) >= size]:
                return self._take(min(full, key=lambda value: buckets[value][size - 1]), size)
            oldest = min(buckets, key=lambda value: buckets[value][0], default=None)
            if buckets and (self.mix.ended or self.room <= 0 or self.pending.taken - buckets[oldest][0] > patience):
                if self.room <= 0:
                    self.context.warning = "max_memory cannot hold the buckets, so batches are short. Raise it."
                numbers = self._take(oldest, size)
                if self.plan.keeps_short:
                    return numbers
                self.context.dropped += len(self.pending.remove(numbers))
            elif self.mix.ended or self.context.interrupted:
                break
            else:
                self._sort(self.pending.fill(self.next_chunk()))
        return NO_SAMPLES

    def _sort(self, numbers: np.ndarray) -> None:
        for value, number in self.measure(numbers, self._bucket_of, "Buckets' function"):
            self._buckets.setdefault(value, []).append(number)

    def _bucket_of(self, sample: Sample) -> Any:
        value = _by_value(self._by(sample))
        hash(value)  # so that it is this sample that fails
        return value

    def _take(self, value: Any, size: int) -> np.ndarray:
        samples = self._buckets.pop(value)
        if samples[size:]:
            self._buckets[value] = samples[size:]
        return np.array(samples[:size])


def _by_value(bucket: Any) -> Any:
    """Tensors are hashed by identity and NaN equals nothing, so each would make a bucket of its own."""
    if isinstance(bucket, tuple):
        return tuple(map(_by_value, bucket))
    value = bucket.item() if is_tensor(bucket) else bucket
    if isinstance(value, float | np.floating) and math.isnan(value):
        raise ValueError("NaN names no bucket")
    return value
