"""How samples become batches. A mode names a part for each process.

The reader's `Batcher` cuts tasks. A worker's `OutputFormat` makes each task's outputs. The parent counts those off into
steps, and has a worker join the parts of a batch that lies in several tasks.
"""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, ClassVar

from ..common import to_msgpack
from ..decode import batches
from ..decode.collate import Allocate, size_for_user
from ..decode.columns import Mark
from ..decode.recipe import Recipe
from ..decode.rows import Rows
from ..decode.sample import Members, Name, blame
from ..order.context import ReaderContext
from ..samples.table import Layout
from ..sources.plan import Exclusion
from ..state.positions import NOTHING, ReaderPosition
from ..workers import wire
from ..workers.wire import unwrap, wrap
from .batcher import Batcher, FixedBatcher
from .records import Outputs, Part, Task, decode_names, encode_names


class Batching(ABC):
    """What users pass as `batching`."""

    @abstractmethod
    def _mode(self, plain: BatchingMode) -> BatchingMode:
        """From the mode that the loader's other arguments would have."""


@dataclass(frozen=True)
class BatchingMode:
    batch_size: int | None
    errors: str
    has_pipeline: bool
    excludes: bool  # whether the loader has an `exclude`
    format: OutputFormat
    batcher: Callable[[ReaderContext, ReaderPosition], Batcher] = Batcher
    argument: Batching | None = None
    setup: str | None = None  # what a state records of that argument
    whole_tasks: bool = False  # whether each task is one batch; otherwise batches are counted off after decoding
    sorts: bool = False  # whether the reader looks at samples and holds them back
    sizes_vary: bool = False  # whether a batch's number of rows follows from its samples
    # These depend on the epoch.
    pads: bool = False  # whether every batch must be full, since all ranks take the same steps
    splits: bool = False  # whether a batch may have to be spread over several steps
    mixes_in_repeats: bool = True  # otherwise a batch has either no padding or nothing else

    @property
    def batched(self) -> bool:
        return self.batch_size is not None or self.sizes_vary

    @property
    def countable(self) -> bool:
        """Whether the number of batches follows from the number of rows."""
        return not (self.sorts or self.format.packs)

    @property
    def exact(self) -> bool:
        """Whether every sample gives one row, so that rows can be counted with nothing decoded."""
        loses_rows = self.errors == "skip" or (self.excludes and not self.whole_tasks)
        return not (self.has_pipeline or self.format.packs or loses_rows)

    @property
    def replaces(self) -> bool:
        """Whether a bad sample's row goes to a repeat. Where a sample has no row of its own, it is skipped."""
        return self.errors == "replace" and not (self.has_pipeline or self.format.packs)


def choose_mode(
    batching: Any, batch_size: int | None, errors: str, *, has_pipeline: bool, excludes: bool
) -> BatchingMode:
    mode = BatchingMode(batch_size, errors, has_pipeline, excludes, OutputFormat(), argument=batching)
    if batching is None:
        is_fixed = mode.batched and errors != "skip" and not has_pipeline
        return replace(mode, batcher=FixedBatcher, whole_tasks=True) if is_fixed else mode
    if not isinstance(batching, Batching):
        raise TypeError(f"batching={batching!r} must be a Buckets, a Budget, a Pack or a Fit.")
    if not (mode := batching._mode(mode)).batched:
        raise ValueError(f"{type(batching).__name__} needs a batch_size.")
    return mode


@dataclass(slots=True)
class WorkerContext:
    """What an output format works with in a decode worker."""

    mode: BatchingMode
    recipe: Recipe
    members: Members
    allocate: Allocate  # memory that reaches the parent with no copy
    mark: Mark  # says which row is being decoded, in case it ends the worker
    is_mix: bool
    own_process: bool

    def batch(self, item: Any, size: int, layouts: Sequence[Layout], keys: Sequence[bytes], new: int) -> Outputs:
        """A finished batch of `size` rows. The first `new` of its samples count as delivered."""
        sources = dict(Counter(layout.source or "" for layout in layouts[:new])) if self.is_mix else None
        return Outputs(size, item=item, names=encode_names(layouts, keys), sources=sources)

    def parcel(self, rows: list[Any]) -> Any:
        """Rows in a form that the parent can keep and pass on at no cost."""
        return wrap(wire.Serializer().serialize(rows), self.allocate) if self.own_process else rows

    def rows(self, parcel: Any) -> list[Any]:
        if self.own_process:
            # A user's function may change or keep what it gets, so it must not get the shared memory.
            parcel = wire.deserialize(unwrap(bytearray(parcel) if self.recipe.has_batch_functions else parcel))
        rows: list[Any] = parcel
        return rows

    def output_sources(self, layouts: Sequence[Layout], sizes: Sequence[int]) -> bytes:
        """With these, a run can go on in the middle of a task though a source has left the mix."""
        if not self.is_mix or self.mode.whole_tasks:
            return NOTHING
        return to_msgpack([(layout.source, size) for layout, size in zip(layouts, sizes, strict=True)])

    def converted(self, made: Rows, task: Task, convert: Callable[[Any], Any], field: str | None) -> list[Any]:
        """What `convert` makes of each row. Those that it refuses become errors, and leave `made`."""
        results, names = [], []
        for row, name in zip(made.rows, made.names, strict=True):
            try:
                results.append(convert(row))
                names.append(name)
            except Exception as error:
                if name in (self.recipe.exclude or ()):
                    made.excused += 1
                elif self.mode.errors == "raise" and not task.is_padding:
                    made.errors[:] = [blame(name, field, error)]  # it comes before any other
                    break
                else:
                    made.errors.append(blame(name, field, error))
        made.rows, made.names = results, names
        return results


class OutputFormat:
    """What a task's outputs are. Here they are rows, one for each sample."""

    packs: ClassVar[bool] = False  # whether samples share rows
    collates: ClassVar[bool] = False  # whether its batches have fields of their own making
    fields: ClassVar[str | None] = None  # of a batch, where they are fixed
    row_length = 1  # how many outputs make a row
    row_tokens = 0  # for `stats().dropped_tokens`

    def check(self, recipe: Recipe) -> None:
        """Refuse the loader's other arguments if they do not suit."""

    def make(self, made: Rows, task: Task, worker: WorkerContext) -> Outputs:
        """From a task's rows, of which there is at least one."""
        mode, recipe, rows, names, new = worker.mode, worker.recipe, made.rows, made.names, len(made.rows)
        if not task.is_padding and (repeats := range(_rows_wanted(mode, task) - new)):
            rows = [*rows, *(copy.deepcopy(rows[repeat % new]) for repeat in repeats)]
            names = [*names, *(names[repeat % new] for repeat in repeats)]
        layouts, keys = batches.columns_of(names)
        size = len(rows) * _footprint(rows[0])
        is_full = mode.sorts or len(rows) == mode.batch_size  # a shorter one may yet be padded
        cut_short = bool(made.errors) and mode.errors == "raise"
        is_final = mode.whole_tasks and not mode.splits  # otherwise it may have to be taken apart again
        if is_full and not (task.is_padding or cut_short) and (is_final or batches.can_unstack(recipe, rows)):
            outputs = worker.batch(batches.finish(recipe, rows, names, worker.allocate), len(rows), layouts, keys, new)
        else:
            parcel = worker.parcel(list(rows)) if mode.batched else [batches.as_item(recipe, row) for row in rows]
            outputs = Outputs(len(rows), parcel=parcel, names=encode_names(layouts, keys))
        sources = worker.output_sources(layouts, [1] * len(layouts))
        return outputs._replace(repeats=len(rows) - new, output_sources=sources, footprint=size)

    def join(self, parts: Sequence[Part], padding_parts: Sequence[Part], worker: WorkerContext) -> Outputs:
        rows: list[Any] = []
        names: list[Name] = []
        new = 0
        for number, (outputs, start, stop) in enumerate([*parts, *padding_parts]):
            if outputs.is_batch:
                taken = batches.unstack(outputs.item, start, stop)
            else:
                taken = worker.rows(outputs.parcel)[start:stop]
            names += decode_names(outputs.names, slice(start, stop))
            if number < len(parts):
                rows += taken
                new += max(min(stop, outputs.size - outputs.repeats) - start, 0)
            else:
                rows += copy.deepcopy(taken)
        item = batches.finish(worker.recipe, rows, names, worker.allocate)
        layouts, keys = zip(*names, strict=True)
        return worker.batch(item, len(rows), layouts, keys, new)

    def with_holes(self, outputs: Outputs, exclude: Exclusion) -> Outputs:
        """Mark the outputs of excluded samples. A state counts outputs, so `exclude` must not change their number."""
        extents = zip(decode_names(outputs.names), pairwise([0, *self._ends(outputs)]), strict=True)
        holes = [list(extent) for name, extent in extents if name in exclude]
        filtered = sum(start < outputs.size - outputs.repeats for start, _ in holes)
        return outputs._replace(holes=holes, filtered=outputs.filtered + filtered)

    def _ends(self, outputs: Outputs) -> Sequence[int]:
        """Of each sample's outputs."""
        return range(1, outputs.size + 1)


def _rows_wanted(mode: BatchingMode, task: Task) -> int:
    """A task with fewer rows is brought up to so many by repeats. So a short bucket is padded with its own samples."""
    for_bad_samples = task.size if mode.replaces and mode.mixes_in_repeats else 0
    return max(for_bad_samples, (mode.batch_size or 0) if mode.pads and mode.sorts and not mode.sizes_vary else 0)


def _footprint(row: Any) -> int:
    """About how many bytes a row takes."""
    values = row.values() if isinstance(row, dict) else row if isinstance(row, tuple | list) else [row]
    return sum(map(size_for_user, values))
