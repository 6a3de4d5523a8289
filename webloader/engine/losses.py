"""The error policy: raise, or pass over and list. It also raises where going on would hide a fault."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterable, Iterator

from ..errors import LoaderError, SampleError, ShardError, restated
from ..order.intake import IDLE_PASSES, nothing_to_give
from ..order.plan import Plan
from ..stats import Tally
from .messages import DecodedTask, PackedTask

log = logging.getLogger("webloader")

Result = tuple[PackedTask, DecodedTask]

_ADVICE = '{} To pass over bad samples, use errors="skip".'
_FEWEST_JUDGED = 10_000  # a fraction is taken of at least this many samples, until the iteration ends


class ErrorPolicy:
    """`fresh` is true if the iteration begins at its epoch's start."""

    def __init__(self, plan: Plan, max_errors: float | None, tally: Tally, *, fresh: bool) -> None:
        self._plan, self._max_errors, self._tally, self._fresh = plan, max_errors, tally, fresh
        self._distinct: set[tuple[object, ...]] = set()  # a loss that comes again in the next pass is not a new one
        self._first: LoaderError | None = None
        self._losses = self._good = 0
        self._barren = fresh

    def apply(self, results: Iterable[Result]) -> Iterator[Result]:
        """To one stream's results."""
        plan, fruitful_lap = self._plan, None
        lost_shards: set[tuple[object, ...]] = set()
        for task, decoded in results:
            if decoded.errors and plan.errors == "raise":
                yield task, decoded  # the rows before the error
                error = decoded.errors[0]
                raise restated(error, _ADVICE) if isinstance(error, SampleError) else error
            self._good += task.size - sum(isinstance(error, SampleError) for error in decoded.errors)
            for error in decoded.errors:
                # The places that a shard loses lie in many tasks, and each of them brings its error.
                if plan.keeps_places and isinstance(error, ShardError):
                    if (loss := (error.url, *task.laps)) in lost_shards:
                        continue
                    lost_shards.add(loss)
                self._list(error)
            if decoded.size or fruitful_lap is None:
                fruitful_lap, self._barren = (
                    min(task.laps) * (decoded.size > 0 or not self._fresh),
                    self._barren and not decoded.size,
                )
            proven = self._barren and self._first and plan.turns.streams == 1
            if plan.passes is None and min(task.laps) - fruitful_lap > (0 if proven else IDLE_PASSES):
                raise nothing_to_give(self._first)
            yield task, decoded

    def _list(self, error: LoaderError) -> None:
        self._first, self._losses = self._first or error, self._losses + 1
        if isinstance(self._max_errors, int):
            self._distinct.add(tuple(getattr(error, name, None) for name in ("url", "key", "field")))
            if len(self._distinct) > self._max_errors:
                raise restated(error, f"more than max_errors={self._max_errors} errors. The last: {{}}")
        self._check_fraction(error, _FEWEST_JUDGED)
        log.warning("skipped %s", error)
        self._tally.skipped.append(error)

    def _check_fraction(self, error: LoaderError, fewest: int) -> None:
        read = max(self._good, 0) + self._losses
        if isinstance(self._max_errors, float) and self._losses > self._max_errors * max(read, fewest):
            counts = f"{self._losses:,} of {read:,} samples are bad"
            raise restated(error, f"{counts}, which is more than max_errors={self._max_errors:g}. The last: {{}}")

    def conclude(self) -> None:
        """Called when all of the rank's streams have ended."""
        if self._barren and self._first:
            raise nothing_to_give(self._first)
        if self._fresh and self._first:
            self._check_fraction(self._tally.skipped[-1], 0)
        if self._barren and self._tally.filtered:
            warnings.warn(
                f"All {self._tally.filtered:,} samples were left out by select, subset or pipeline. A pipeline sees "
                "one task at a time, and loses what it holds back: to pack or bucket, use batching.",
                RuntimeWarning,
                stacklevel=2,
            )
