"""The error policy: raise, or pass over and list. It also raises where going on would hide a fault."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence

from ..batching.mode import BatchingMode
from ..batching.records import Task
from ..common.checks import is_default
from ..decode.pipelines import ACROSS_SAMPLES
from ..errors import LoaderError, ProgramError, SampleError, ShardError, restated
from ..order.context import nothing_to_give
from ..order.plan import Plan
from ..storage.access import label
from .stats import Tally

log = logging.getLogger("webloader")

_ADVICE = '{} To pass over bad samples, use errors="skip".'
_FEWEST_JUDGED = 10_000  # a fraction is taken of at least this many samples, until the iteration ends
# Unless max_errors is given, losing more than this share, and at least so many, is no longer bad luck.
_MOST_LOST, _FEWEST_LOST = 0.1, 100


class ErrorPolicy:
    """`fresh` says that the iteration begins with its epoch, and `sharers` how many ranks draw on each stream."""

    def __init__(
        self, plan: Plan, max_errors: float | None, tally: Tally, *, fresh: bool, sharers: int, mode: BatchingMode
    ) -> None:
        self._plan, self._max_errors, self.tally = plan, max_errors, tally
        self._sees_all = fresh and sharers == 1
        self._idle_passes = plan.idle_passes * sharers
        self._one_pass_proves = self._sees_all and plan.schedule.streams == 1 and not mode.sorts
        self._has_pipeline = mode.has_pipeline
        self._first: LoaderError | None = None
        self._had_data = False
        self._numbers = {source.name: number for number, source in enumerate(plan.sources)}
        self._giving: set[str] = set()  # the sources of a mix that have given a row
        self._barren: dict[str, int] = {}  # the others, each with the pass in which it first failed to
        self.begin_iteration()

    def begin_iteration(self) -> None:
        self._distinct: set[tuple[object, ...]] = set()  # a loss that comes again in the next pass is not a new one
        self._lost = self._good = 0

    def apply(self, tasks: Iterable[Task]) -> Iterator[Task]:
        """To one stream's decoded tasks."""
        idle_since = None  # a pass. Samples that are sorted together may be of many, so it is noted at the first gap.
        lost_shards: set[tuple[object, ...]] = set()
        passes: Sequence[int] = ()  # in which the task at hand began
        for task in tasks:
            if task.errors and self._plan.raise_on_error:
                yield task  # the rows before the error
                error = task.errors[0]
                can_be_skipped = isinstance(error, SampleError) and not isinstance(error, ProgramError)
                raise restated(error, _ADVICE) if can_be_skipped else error
            outputs, pass_number = task.outputs, task.pass_number
            self._good += outputs.good
            for error in task.errors:
                # A shard's lost samples may lie in many tasks, and each of them brings its error.
                if isinstance(error, ShardError):
                    where = error.args[1] if self._plan.keeps_lost_places else error.offset
                    if (loss := (error.url, where, *(passes or task.pass_numbers))) in lost_shards:
                        continue
                    lost_shards.add(loss)
                self._list(error)
            passes = task.pass_numbers
            has_data = outputs.size > sum(stop - start for start, stop in outputs.holes)
            self._had_data = self._had_data or has_data
            idle_since = None if has_data else pass_number if idle_since is None else idle_since
            if self._plan.passes is None and idle_since is not None and self._would_spin(pass_number, idle_since):
                raise nothing_to_give(self._first)
            if outputs.gave_rows and len(self._giving) < len(self._numbers):
                self._check_sources(outputs.gave_rows, task.pass_numbers)
            yield task

    def _would_spin(self, pass_number: int, idle_since: int) -> bool:
        """One pass is proof if it holds all the data. Otherwise a later deal may bring this stream better shards."""
        if self._one_pass_proves and self._first and not self._had_data:
            return pass_number > 0
        return pass_number > idle_since + self._idle_passes

    def _check_sources(self, gave_rows: Mapping[str, bool], pass_numbers: Sequence[int]) -> None:
        """The reader notices a source that gives it no sample. Here are those whose samples all fail later."""
        for name, gave in gave_rows.items():
            if gave:
                self._giving.add(name)
                self._barren.pop(name, None)
            elif name not in self._giving:
                now = pass_numbers[self._numbers[name]]
                passes = now - self._barren.setdefault(name, now)
                if self._plan.passes is None and passes > (1 if self._one_pass_proves else self._idle_passes):
                    raise self._gives_nothing(name)

    def _gives_nothing(self, name: str) -> LoaderError:
        urls = set(map(label, self._plan.sources[self._numbers[name]].urls))
        errors = (error for error in self.tally.skipped if getattr(error, "url", None) in urls)
        return nothing_to_give(next(errors, None), name)

    def _list(self, error: LoaderError) -> None:
        if isinstance(error, ProgramError):
            raise error
        self._first = self._first or error
        self._lost += self._samples_lost(error)
        self._check_fraction(error, _FEWEST_JUDGED)
        if isinstance(self._max_errors, int):
            self._distinct.add(tuple(getattr(error, name, None) for name in ("url", "key", "field")))
            if len(self._distinct) > self._max_errors:
                raise restated(error, f"more than max_errors={self._max_errors} errors. The last: {{}}")
        log.warning("skipped %s", error)
        if isinstance(error, SampleError):
            error.forget_cause()
        self.tally.skipped.append(error)

    def _samples_lost(self, error: LoaderError) -> int:
        """A shard that gave nothing counts for its samples if they are known. Any other loss counts for one."""
        if isinstance(error, ShardError) and not error.offset:
            for source in self._plan.sources:
                if source.index is not None and error.url in (damage.url for damage in source.index.damage):
                    return 1  # the index counts the samples before the damage
                for url, count in zip(source.urls, source.counts or (), strict=False):
                    if count and label(url) == error.url:
                        return count
        return 1

    def _check_fraction(self, error: LoaderError, fewest: int) -> None:
        read, limit = self._good + self._lost, self._max_errors
        counts = f"{self._lost:,} of {read:,} samples are bad"
        if isinstance(limit, float) and self._lost > limit * max(read, fewest):
            raise restated(error, f"{counts}, which is more than max_errors={limit:g}. The last: {{}}")
        if is_default(limit) and read >= fewest and self._lost >= _FEWEST_LOST and self._lost > _MOST_LOST * read:
            raise restated(error, f"{counts}. If the data really is so, pass max_errors. The last: {{}}")

    def end_iteration(self) -> None:
        """An explicit fraction is of the whole data, and waits for `conclude`."""
        if self._lost and is_default(self._max_errors):
            self._check_fraction(self.tally.skipped[-1], 0)

    def conclude(self) -> None:
        """Called when all of the rank's streams have ended."""
        if not self._sees_all:
            return
        if self._first and not self._had_data:
            raise nothing_to_give(self._first)
        for name in self._barren if self._had_data else ():
            if self._plan.schedule.streams == 1:
                raise self._gives_nothing(name)
            warnings.warn(f"On this rank: {self._gives_nothing(name)}", RuntimeWarning, stacklevel=2)
        if self._lost:
            self._check_fraction(self.tally.skipped[-1], 0)
        if self.tally.counts["filtered"] and not self._had_data:
            left_out = f"All {self.tally.counts['filtered']:,} samples were left out by select, subset or pipeline."
            if self._has_pipeline and not self._plan.filters:
                raise LoaderError(f"{left_out} {ACROSS_SAMPLES}")
            warnings.warn(left_out, RuntimeWarning, stacklevel=2)
