"""The parent's side of a batching mode: from a stream's decoded tasks to its steps."""

from __future__ import annotations

import copy
from collections.abc import Generator, Iterable, Sequence
from functools import lru_cache

from ..order.plan import UNBATCHED_TASK
from ..state.positions import BatchSchedule, ReaderPosition, StreamPosition
from .mode import BatchingMode
from .records import Outputs, Part, Step, Task, decode_names, encode_names, first_outputs, total_size

Steps = Generator[Step, None, StreamPosition]  # it ends with the position after the stream's last batch

_recent_names = lru_cache(4)(decode_names)  # all the samples of a task ask for the same


def seek(mode: BatchingMode, position: StreamPosition, first: int, stride: int) -> tuple[StreamPosition, int, int]:
    """For a rank that takes every `stride`-th batch from `first` on: where to count from, and the first task and the
    stride of the tasks to ask for. Unless rows can be counted, it needs them all."""
    if mode.exact and mode.whole_tasks:
        return position, position.task + first - position.batch, stride
    if mode.exact and not mode.batched:
        tasks, consumed = divmod(position.consumed + first - position.batch, UNBATCHED_TASK)
        if tasks and _next_tasks_are_full(ReaderPosition.decode(position.reader)):
            position = StreamPosition(first - consumed, position.reader, position.task + tasks)
    return position, position.task, 1


def _next_tasks_are_full(reader: ReaderPosition) -> bool:
    """A source that leaves a mix takes its samples out of the task in progress, and returns with a task of those."""
    return not reader.set_aside and (not reader.pending or len(reader.pending.drawn()[0]) == UNBATCHED_TASK)


def whole_task_steps(mode: BatchingMode, tasks: Iterable[Task], stream: int, start: StreamPosition) -> Steps:
    """Each task is a batch, unless it has lost all its samples."""
    index, exact, task = start.batch, mode.exact, None
    for task in tasks:
        outputs = task.outputs
        if exact:  # other ranks' tasks do not come at all
            index = start.batch + task.number - start.task
        if task.errors and mode.errors == "raise":
            continue
        after = task.position_after(index + 1)
        if outputs.is_batch:
            yield Step(stream, index, after, outputs.size, outputs.repeats, reply=outputs)
        elif outputs.size:
            yield Step(stream, index, after, outputs.size, outputs.repeats, [Part(outputs, 0, outputs.size)])
        elif mode.replaces and task.size:  # all its samples were bad
            yield Step(stream, index, after, task.size, task.size)
        else:
            continue
        index += 1
    assert task is not None
    return task.position_after(index)._replace(total=index)


def regrouped_steps(
    mode: BatchingMode, tasks: Iterable[Task], stream: int, start: StreamPosition, schedule: BatchSchedule
) -> Steps:
    """A task gives any number of outputs, and batches are counted off them."""
    index, to_skip, row_length, task = start.batch, start.consumed, mode.format.row_length, None
    parts: list[Part] = []
    have = 0  # outputs in `parts`
    for task in tasks:
        outputs = task.outputs
        size, repeats = outputs.size, outputs.repeats
        if mode.replaces and not size:  # all its samples were bad, so all its rows will be padding
            size = repeats = task.size
        cut_short = bool(task.errors) and mode.errors == "raise"  # a resume has to read it again
        at = min(max(to_skip, task.skipped), size)
        # An old state's task may be cut shorter now. But repeats that went with a source are not owed by the next task.
        to_skip = 0 if mode.replaces else max(to_skip - size, 0)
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


def _next_stretch(at: int, size: int, holes: Sequence[Sequence[int]]) -> tuple[int, int] | None:
    """From where to where the next outputs lie that are not excluded."""
    for start, stop in holes:
        if at < start:
            return at, start
        at = max(at, stop)
    return (at, size) if at < size else None


def fill(mode: BatchingMode, step: Step, source: Part) -> None:
    """Make up what a step's parts lack by repeating `source`."""
    if mode.sizes_vary:  # only a batch as it was cut is sure to be within a budget
        step.size = step.padding = source.stop
        step.padding_parts = [source]
    else:
        step.padding_parts = first_outputs([source], step.size * mode.format.row_length - total_size(step.parts))


def lone_sample(step: Step) -> Outputs:
    """Without a `batch_size` each row is a step, for which no worker is needed."""
    ((outputs, row, _),) = step.parts or step.padding_parts
    layout, key = _recent_names(outputs.names)[row]
    item = outputs.parcel[row] if step.parts else copy.deepcopy(outputs.parcel[row])
    sources = {layout.source: 1} if layout.source and not step.padding else None
    return Outputs(1, item=item, names=encode_names([layout], [key]), sources=sources)
