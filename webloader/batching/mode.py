"""The one object that says how samples become batches.

A mode has a part in each process. The reader *cuts* tasks with its batcher. A worker makes each task's *outputs*.
The parent counts those off into *steps*, and has a worker *join* the parts of a batch that lies in several tasks.
"""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from ..decode import batches
from ..decode.recipe import Recipe
from ..decode.rows import Rows
from ..decode.sample import Name
from ..order.context import ReaderContext
from ..sources.exclusion import Exclusion
from ..state.positions import NOTHING, ReaderPosition, StreamPosition
from ..state.schedule import BatchSchedule
from ..tar.table import Layout
from .batcher import Batcher
from .names import decode_names, encode_names
from .records import Outputs, Part, Step, Task, first_outputs, total_size
from .worker import WorkerContext, footprint

Steps = Generator[Step, None, StreamPosition]  # it ends with the position after the stream's last batch


@dataclass(frozen=True)
class BatchingMode(ABC):
    """What is written here holds for outputs that are rows, one for each sample."""

    argument: Any  # the user's `batching`
    batch_size: int | None
    errors: str
    has_pipeline: bool
    excludes: bool = False  # whether the loader has an `exclude`
    pads: bool = False  # whether every batch must be full, since all ranks take the same steps
    splits: bool = False  # whether a batch may have to be spread over several steps
    mixes_in_repeats: bool = True  # otherwise a batch has either no padding or nothing else

    countable: ClassVar[bool] = True  # whether the number of batches follows from the number of rows
    seekable: ClassVar[bool] = False  # whether a batch's samples follow from its number, with no other batch decoded
    sorts: ClassVar[bool] = False  # whether the reader looks at samples and holds them back
    stacks: ClassVar[bool] = True  # whether a task's rows may be stacked as they are, to be its batch
    collates: ClassVar[bool] = False  # whether its batches have fields of their own making
    excludes_outputs: ClassVar[bool] = False  # whether excluded samples are decoded, and left out afterwards
    copies_in_flight: ClassVar[int] = 1  # of a task's outputs, on their way to the loop

    # What follows for the loader

    def check(self, recipe: Recipe, *, partial_batches: bool) -> None:
        """Refuse the loader's other arguments if they do not suit."""
        if self.argument is not None and self.batch_size is None:
            raise ValueError(f"{type(self.argument).__name__} needs a batch_size.")

    @property
    def setup(self) -> str | None:
        """What a state records of the `batching` argument."""
        return None

    @property
    def batch_fields(self) -> str | None:
        """The fields of a batch, where they are not the loader's `fields`."""
        return None

    @property
    def batched(self) -> bool:
        return True

    @property
    def one_row_each(self) -> bool:
        """Whether each good sample gives one row."""
        return not self.has_pipeline

    @property
    def exact(self) -> bool:
        """Whether every sample gives one row, so that rows can be counted with nothing decoded."""
        return self.one_row_each and self.errors != "skip" and not (self.excludes and self.excludes_outputs)

    @property
    def replaces(self) -> bool:
        """Whether a bad sample's row goes to a repeat. Where a sample has no row of its own, it is skipped."""
        return self.one_row_each and self.errors == "replace"

    @property
    def decodes_only_its_own(self) -> bool:
        """Whether a rank that shares a stream leaves the other ranks' batches undecoded."""
        return False

    # In the reader

    def batcher(self, context: ReaderContext, position: ReaderPosition) -> Batcher:
        return Batcher(context, position)

    # In a decode worker

    def for_workers(self) -> Self:
        """Without the functions that only the reader calls."""
        return self

    def outputs(self, made: Rows, task: Task, worker: WorkerContext) -> Outputs:
        """From a task's rows, of which there is at least one."""
        rows, names, new = made.rows, made.names, len(made.rows)
        if not task.is_padding and (repeats := range(self._rows_wanted(task) - new)):
            rows = [*rows, *(copy.deepcopy(rows[repeat % new]) for repeat in repeats)]
            names = [*names, *(names[repeat % new] for repeat in repeats)]
        layouts, keys = batches.columns_of(names)
        size = len(rows) * footprint(rows[0])
        cut_short = bool(made.errors) and self.errors == "raise"
        stays_rows = task.is_padding or cut_short or (self.splits and not batches.can_unstack(worker.recipe, rows))
        if not stays_rows and self._is_batch(rows, worker):
            item = batches.finish(worker.recipe, rows, names, worker.allocate)
            outputs = worker.batch(item, len(rows), layouts, keys, new)
        else:
            outputs = Outputs(len(rows), parcel=self._parcel(list(rows), worker), names=encode_names(layouts, keys))
        sources = self._output_sources(layouts, worker)
        return outputs._replace(repeats=len(rows) - new, output_sources=sources, footprint=size)

    def with_holes(self, outputs: Outputs, exclude: Exclusion) -> Outputs:
        """Mark the outputs of excluded samples, if the reader has not left those out."""
        return outputs

    def _rows_wanted(self, task: Task) -> int:
        """A task with fewer rows is brought up to so many by repeats."""
        return task.size if self.replaces and self.mixes_in_repeats else 0

    @abstractmethod
    def _is_batch(self, rows: list[Any], worker: WorkerContext) -> bool:
        """Whether to finish a task's rows as a batch at once."""

    def _parcel(self, rows: list[Any], worker: WorkerContext) -> Any:
        return worker.parcel(rows)

    def _output_sources(self, layouts: Sequence[Layout], worker: WorkerContext) -> bytes:
        return NOTHING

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

    # In the parent

    @property
    def row_length(self) -> int:
        """How many outputs make a row."""
        return 1

    def tokens_in(self, rows: int) -> int:
        """For `stats().dropped_tokens`."""
        return 0

    def seek(self, position: StreamPosition, first: int, stride: int) -> tuple[StreamPosition, int, int]:
        """For a rank that takes every `stride`-th batch from `first` on: where to count from, and the first task
        and the stride of the tasks to ask for. Unless rows can be counted, it needs them all."""
        return position, position.task, 1

    @abstractmethod
    def steps(self, tasks: Iterable[Task], stream: int, start: StreamPosition, schedule: BatchSchedule) -> Steps:
        """A stream's batches, from its decoded tasks."""

    def missing_rows(self, step: Step) -> int:
        """How many rows of padding a step takes, beside those that it has."""
        return (self.batch_size or 1) - step.size if self.pads else 0

    def fill(self, step: Step, source: Part) -> None:
        """Make up what a step's parts lack by repeating `source`."""
        step.padding_parts = first_outputs([source], step.size * self.row_length - total_size(step.parts))

    def join_here(self, step: Step) -> Outputs | None:
        """A step's batch, if the parent can make it at no cost. Otherwise a worker joins it."""
        return None
