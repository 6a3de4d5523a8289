"""The modes in which a task gives any number of outputs, so that batches are counted off after decoding."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any

from ..common.codec import to_msgpack
from ..decode import batches
from ..decode.rows import Rows
from ..decode.sample import blame
from ..order.plan import UNBATCHED_TASK
from ..sources.exclusion import Exclusion
from ..state.positions import StreamPosition
from ..state.schedule import BatchSchedule
from ..tar.table import Layout
from .mode import BatchingMode, Steps
from .names import decode_names, encode_names
from .records import Outputs, Part, Step, Task, first_outputs
from .worker import WorkerContext

_recent_names = lru_cache(4)(decode_names)  # all the samples of a task ask for the same


class RegroupedRows(BatchingMode):
    """`batch_size` rows, where a pipeline or `errors="skip"` makes their number differ from the samples'."""

    copies_in_flight = 3  # as a parcel, and again as a batch
    excludes_outputs = True  # a state counts a task's outputs, so those must not depend on `exclude`

    def _is_batch(self, rows: list[Any], worker: WorkerContext) -> bool:
        """It may turn out to be one, and otherwise it is taken apart again."""
        return len(rows) == self.batch_size and batches.can_unstack(worker.recipe, rows)

    def _output_sources(self, layouts: Sequence[Layout], worker: WorkerContext) -> bytes:
        return output_sources(layouts, [1] * len(layouts), worker)

    def _checked(
        self, made: Rows, task: Task, worker: WorkerContext, convert: Callable[[Any], Any], field: str | None
    ) -> list[Any]:
        """What `convert` makes of each row. Those that it refuses become errors, and leave `made`."""
        results, names = [], []
        for row, name in zip(made.rows, made.names, strict=True):
            try:
                results.append(convert(row))
                names.append(name)
            except Exception as error:
                if name in (worker.recipe.exclude or ()):
                    made.excused += 1
                elif self.errors == "raise" and not task.is_padding:
                    made.errors[:] = [blame(name, field, error)]  # it comes before any other
                    break
                else:
                    made.errors.append(blame(name, field, error))
        made.rows, made.names = results, names
        return results

    def with_holes(self, outputs: Outputs, exclude: Exclusion) -> Outputs:
        extents = zip(decode_names(outputs.names), pairwise([0, *self._ends(outputs)]), strict=True)
        holes = [list(extent) for name, extent in extents if name in exclude]
        filtered = sum(start < outputs.size - outputs.repeats for start, _ in holes)
        return outputs._replace(holes=holes, filtered=outputs.filtered + filtered)

    def _ends(self, outputs: Outputs) -> Sequence[int]:
        """Of each sample's outputs."""
        return range(1, outputs.size + 1)

    def steps(self, tasks: Iterable[Task], stream: int, start: StreamPosition, schedule: BatchSchedule) -> Steps:
        index, to_skip, row_length, task = start.batch, start.consumed, self.row_length, None
        parts: list[Part] = []
        have = 0  # outputs in `parts`
        for task in tasks:
            outputs = task.outputs
            size, repeats = outputs.size, outputs.repeats
            if self.replaces and not size:  # all its samples were bad, so all its rows will be padding
                size = repeats = task.size
            cut_short = bool(task.errors) and self.errors == "raise"  # a resume has to read it again
            at, to_skip = min(max(to_skip, task.skipped), size), max(to_skip - size, 0)
            while (stretch := _next_stretch(at, size, outputs.holes)) is not None:
                at, stop = stretch
                rows = schedule.size(stream, index) or 1
                count = min(rows * row_length - have, stop - at)
                parts.append(Part(outputs, at, at + count))
                at, have = at + count, have + count
                if have < rows * row_length:
                    continue
                if at < size or cut_short:
                    after = StreamPosition(index + 1, task.before, task.number, at, outputs.output_sources)
                else:
                    after = task.position_after(index + 1)
                if outputs.is_batch and len(parts) == 1 and count == size:
                    yield Step(stream, index, after, rows, reply=outputs)
                else:
                    yield Step(stream, index, after, rows, int(at > size - repeats), parts if outputs.size else [])
                index, parts, have = index + 1, [], 0
        assert task is not None
        if have:
            rows, spare = divmod(have, row_length)
            parts = first_outputs(parts, have - spare)
            yield Step(stream, index, task.position_after(index + 1), rows, 0, parts, short=True, spare_tokens=spare)
            index += rows > 0
        return task.position_after(index)


class SingleSamples(RegroupedRows):
    """No `batch_size`: each row is a step."""

    stacks = False

    @property
    def batched(self) -> bool:
        return False

    def _parcel(self, rows: list[Any], worker: WorkerContext) -> Any:
        return [batches.as_item(worker.recipe, row) for row in rows]

    def seek(self, position: StreamPosition, first: int, stride: int) -> tuple[StreamPosition, int, int]:
        if self.exact:
            tasks, consumed = divmod(position.consumed + first - position.batch, UNBATCHED_TASK)
            if tasks:
                position = StreamPosition(first - consumed, position.reader, position.task + tasks)
        return position, position.task, 1

    def join_here(self, step: Step) -> Outputs:
        ((outputs, row, _),) = step.parts or step.padding_parts
        layout, key = _recent_names(outputs.names)[row]
        item = outputs.parcel[row] if step.parts else copy.deepcopy(outputs.parcel[row])
        sources = {layout.source: 1} if layout.source and not step.padding else None
        return Outputs(1, item=item, names=encode_names([layout], [key]), sources=sources)


def _next_stretch(at: int, size: int, holes: Sequence[Sequence[int]]) -> tuple[int, int] | None:
    """From where to where the next outputs lie that are not excluded."""
    for start, stop in holes:
        if at < start:
            return at, start
        at = max(at, stop)
    return (at, size) if at < size else None


def output_sources(layouts: Sequence[Layout], sizes: Sequence[int], worker: WorkerContext) -> bytes:
    """With these, a run can go on in the middle of a task though a source has left the mix."""
    pairs = zip(layouts, sizes, strict=True) if worker.is_mix else ()
    return to_msgpack([(layout.source, size) for layout, size in pairs])
