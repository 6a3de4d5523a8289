"""Choose which waiting samples make the next task.

Each choice follows from the backlog and the task's number alone, so a restored backlog gives the same tasks.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..decode.collate import is_tensor
from ..decode.sample import Sample
from .backlog import Backlog
from .batching import Buckets, Budget, Pack
from .intake import Intake, sound_rows
from .mix import Mix
from .seeds import number

# These decide the order.
_CHUNK = 256  # samples that are taken at a time to be sorted
_PACK_PROBE, _PACK_MOST, _PACK_BYTES = 8, 256, 1 << 21  # documents in a task, and about how many bytes
_SHORTEST_WAIT, _LONGEST_WAIT = 1 << 14, 1 << 16  # samples that a bucket may wait; a resume reads them again
_UNSHUFFLED_WINDOW, _PERMUTED_WINDOW = 1000, 10_000  # samples that a budget sorts, where `shuffle` gives no number

NONE = np.arange(0)


class Cutter:
    """Tasks of a fixed size. A restored backlog is a task that was in progress."""

    def __init__(self, backlog: Backlog, mix: Mix, intake: Intake) -> None:
        self._backlog, self._mix, self._intake, self._plan = backlog, mix, intake, intake.plan

    def choose(self, task: int, size: int | None) -> np.ndarray:
        """The numbers of the next task's samples."""
        return self._backlog.waiting if self._backlog else self._backlog.fill(size or self._plan.task_size)


class PackCutter(Cutter):
    """Tasks of about the same bytes, however long the documents are."""

    def choose(self, task: int, size: int | None) -> np.ndarray:
        backlog = self._backlog
        if not backlog and len(backlog.fill(_PACK_PROBE)):
            backlog.fill(max(min(_PACK_BYTES * _PACK_PROBE // backlog.weight, _PACK_MOST) - _PACK_PROBE, 0))
        return backlog.waiting


class _SortingCutter(Cutter):
    @property
    def _full(self) -> bool:
        return self._backlog.weight >= self._plan.max_memory // 4

    def _chunk(self) -> int:
        """How many more fit, going by the weight of those that wait."""
        backlog, count = self._backlog, len(self._backlog.waiting)
        fitting = (self._plan.max_memory // 4 - backlog.weight) * count // backlog.weight if count else _PACK_PROBE
        return min(max(fitting, 1), _CHUNK)

    def _measured(self, numbers: np.ndarray, function: Callable[[Sample], Any], argument: str) -> list[tuple[Any, int]]:
        """The function's answer with each sample's number. A sample on which it fails is lost."""
        answers = self._intake.ask(table := self._backlog[numbers], function, argument)
        good = sound_rows(table)
        if not good.all():
            self._intake.admit(table)
            self._backlog.remove(numbers[~good])
        return [pair for pair, sound in zip(zip(answers, numbers.tolist(), strict=True), good, strict=True) if sound]


class BucketCutter(_SortingCutter):
    def __init__(self, backlog: Backlog, mix: Mix, intake: Intake, buckets: Buckets) -> None:
        super().__init__(backlog, mix, intake)
        self._by = buckets.by
        self._buckets: dict[Any, list[int]] = {}
        self._sort(backlog.waiting)

    def _bucket(self, sample: Sample) -> Any:
        hash(value := _by_value(self._by(sample)))
        return value

    def _sort(self, numbers: np.ndarray) -> None:
        for value, sample in self._measured(numbers, self._bucket, "Buckets' function"):
            self._buckets.setdefault(value, []).append(sample)

    def choose(self, task: int, size: int | None) -> np.ndarray:
        assert size
        patience = max(min(max(128 * size, _SHORTEST_WAIT), _LONGEST_WAIT), 16 * size)
        while not self._intake.halted:
            buckets, taken = self._buckets, self._backlog.taken
            if full := [value for value, samples in buckets.items() if len(samples) >= size]:
                return self._empty(min(full, key=lambda value: buckets[value][size - 1]), size)
            oldest = min(buckets, key=lambda value: buckets[value][0], default=None)
            if buckets and (self._mix.ended or self._full or taken - buckets[oldest][0] > patience):
                if self._full:
                    self._intake.notes.warning = "max_memory cannot hold the buckets, so batches are short. Raise it."
                numbers = self._empty(oldest, size)
                if self._plan.keeps_short:
                    return numbers
                self._intake.notes.dropped += len(self._backlog.remove(numbers))
            elif self._mix.ended or self._intake.interrupted:
                break
            else:
                self._sort(self._backlog.fill(self._chunk()))
        return NONE

    def _empty(self, value: Any, size: int) -> np.ndarray:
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


class BudgetCutter(_SortingCutter):
    def __init__(self, backlog: Backlog, mix: Mix, intake: Intake, budget: Budget) -> None:
        super().__init__(backlog, mix, intake)
        self._budget, plan = budget, self._plan
        self._window = min(_PERMUTED_WINDOW if plan.permutes else plan.shuffle or _UNSHUFFLED_WINDOW, _LONGEST_WAIT)
        self._batches = [self._measured(backlog.waiting, self._length, "Budget's function")]
        self._size: int | None = 0  # for which the batches were made

    def _length(self, sample: Sample) -> float:
        if not 0 <= (length := float(self._budget.length(sample))) <= self._budget.total:
            raise ValueError(f"its length is {length:g}, which is not within total={self._budget.total:g}")
        return length

    def choose(self, task: int, size: int | None) -> np.ndarray:
        if not self._backlog:
            self._batches, self._size = [self._next_window()], 0
        if not self._backlog or self._intake.halted:
            return NONE
        if size != self._size:
            self._batches, self._size = self._batched(sorted(s for batch in self._batches for s in batch), size), size
        plan = self._plan
        batch = self._batches.pop(number(("budget", plan.seed, plan.epoch, plan.stream, task)) % len(self._batches))
        return np.array([sample for _, sample in batch])

    def _next_window(self) -> list[tuple[float, int]]:
        samples: list[tuple[float, int]] = []
        while len(samples) < self._window and not (self._full or self._mix.ended or self._intake.interrupted):
            numbers = self._backlog.fill(min(self._chunk(), self._window - len(samples)))
            samples += self._measured(numbers, self._length, "Budget's function")
        return samples

    def _batched(self, samples: list[tuple[float, int]], size: int | None) -> list[list[tuple[float, int]]]:
        """Each batch is as long as it can be, so taking some away leaves the others as they are."""
        batches: list[list[tuple[float, int]]] = [[]]
        for sample in samples:
            if (rows := len(batches[-1]) + 1) > (size or math.inf) or rows * sample[0] > self._budget.total:
                batches.append([])
            batches[-1].append(sample)
        return batches


def cutter_for(backlog: Backlog, mix: Mix, intake: Intake) -> Cutter:
    batching = intake.plan.batching
    if isinstance(batching, Buckets):
        return BucketCutter(backlog, mix, intake, batching)
    if isinstance(batching, Budget):
        return BudgetCutter(backlog, mix, intake, batching)
    return (PackCutter if isinstance(batching, Pack) else Cutter)(backlog, mix, intake)
