"""The error policy: raise, or pass over and list. It also raises where going on would hide a fault."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterable, Iterator

from ..batching.records import Task
from ..errors import LoaderError, SampleError, ShardError, restated
from ..order.context import IDLE_PASSES, nothing_to_give
from ..order.plan import Plan
from ..storage.urls import label
from .stats import Tally

log = logging.getLogger("webloader")

_ADVICE = '{} To pass over bad samples, use errors="skip".'
_FEWEST_JUDGED = 10_000  # a fraction is taken of at least this many samples, until the iteration ends


class ErrorPolicy:
    """`sees_all` says that the iteration begins with its epoch, and that no other rank draws on its streams."""

    def __init__(self, plan: Plan, max_errors: float | None, tally: Tally, *, sees_all: bool) -> None:
        self._plan, self._max_errors, self._tally, self._sees_all = plan, max_errors, tally, sees_all
        self._distinct: set[tuple[object, ...]] = set()  # a loss that comes again in the next pass is not a new one
        self._first: LoaderError | None = None
        self._lost = self._good = 0
        self._had_data = False

    def apply(self, tasks: Iterable[Task]) -> Iterator[Task]:
        """To one stream's decoded tasks."""
        last_pass_with_data = None
        lost_shards: set[tuple[object, ...]] = set()
        for task in tasks:
            if task.errors and self._plan.raise_on_error:
                yield task  # the rows before the error
                error = task.errors[0]
                raise restated(error, _ADVICE) if isinstance(error, SampleError) else error
            outputs, pass_number = task.outputs, min(task.pass_numbers)
            self._good += outputs.good
            for error in task.errors:
                # The places that a shard loses lie in many tasks, and each of them brings its error.
                if self._plan.keeps_lost_places and isinstance(error, ShardError):
                    if (loss := (error.url, *task.pass_numbers)) in lost_shards:
                        continue
                    lost_shards.add(loss)
                self._list(error)
            self._had_data = self._had_data or outputs.size > 0
            if outputs.size or last_pass_with_data is None:
                last_pass_with_data = pass_number
            if self._plan.passes is None and self._would_spin(pass_number, last_pass_with_data):
                raise nothing_to_give(self._first)
            yield task

    def _would_spin(self, pass_number: int, last_pass_with_data: int) -> bool:
        """One pass is proof if it holds all the data. Otherwise a later deal may bring this stream better shards."""
        if self._sees_all and self._first and not self._had_data and self._plan.schedule.streams == 1:
            return pass_number > 0
        return pass_number > last_pass_with_data + IDLE_PASSES

    def _list(self, error: LoaderError) -> None:
        self._first = self._first or error
        if isinstance(self._max_errors, float):
            self._lost += self._samples_lost(error)
            self._check_fraction(error, _FEWEST_JUDGED)
        elif self._max_errors is not None:
            self._distinct.add(tuple(getattr(error, name, None) for name in ("url", "key", "field")))
            if len(self._distinct) > self._max_errors:
                raise restated(error, f"more than max_errors={self._max_errors} errors. The last: {{}}")
        log.warning("skipped %s", error)
        self._tally.skipped.append(error)

    def _samples_lost(self, error: LoaderError) -> int:
        """A shard that gave nothing counts for its samples if they are known. Any other loss counts for one."""
        if isinstance(error, ShardError) and not error.offset:
            for source in self._plan.sources:
                for url, count in zip(source.urls, source.counts or (), strict=False):
                    if count and label(url) == error.url:
                        return count
        return 1

    def _check_fraction(self, error: LoaderError, fewest: int) -> None:
        read = self._good + self._lost
        if self._lost > (self._max_errors or 0) * max(read, fewest):
            counts = f"{self._lost:,} of {read:,} samples are bad"
            raise restated(error, f"{counts}, which is more than max_errors={self._max_errors:g}. The last: {{}}")

    def conclude(self) -> None:
        """Called when all of the rank's streams have ended."""
        if not self._sees_all:
            return
        if self._first and not self._had_data:
            raise nothing_to_give(self._first)
        if self._lost:
            self._check_fraction(self._tally.skipped[-1], 0)
        if self._tally.filtered and not self._had_data:
            warnings.warn(
                f"All {self._tally.filtered:,} samples were left out by select, subset or pipeline. A pipeline sees "
                "one task at a time, and loses what it holds back: to pack or bucket, use batching.",
                RuntimeWarning,
                stacklevel=2,
            )
