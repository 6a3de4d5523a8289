"""`batching=Budget(total, length)`."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ..common import checks
from ..decode.sample import Sample
from ..order import seeds
from ..order.context import ReaderContext
from ..state.positions import ReaderPosition
from .batcher import LONGEST_WAIT, NO_SAMPLES, SortingBatcher
from .mode import Batching, BatchingMode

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
