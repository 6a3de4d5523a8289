"""One stream's batches in the parent, as far as they are this rank's."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import is_dataclass, replace
from functools import partial
from typing import Any

from ..batching.records import Part, Step, Task, outputs_between, total_size
from ..batching.steps import Steps, fill, regrouped_steps, seek, whole_task_steps
from ..device.devices import leaves
from ..errors import LoaderError, SampleError, ShardError
from ..order.context import nothing_to_give
from ..order.plan import IDLE_PASSES, Plan
from ..ranks.agreement import named
from ..state.positions import START, StreamPosition
from .dispatcher import Dispatcher, TaskQueue

_PADDING_TASKS = 8  # that stand in, by turns, for batches with no good row
_PADDING_PATIENCE = 1000  # bad samples, after which a stream is taken to have no good one


class StreamSteps:
    """This rank takes the batches number `first`, `first + stride` and so on, less those consumed before a resize.

    With `all_from` it is given every batch from that one on, but still counts only for its own.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        number: int,
        position: StreamPosition,
        first: int,
        stride: int,
        all_from: int | None = None,
    ) -> None:
        self._dispatcher, self._plan, self._mode = dispatcher, dispatcher.plan, dispatcher.mode
        self._number, self._first, self._stride = number, first, stride
        self._all_from = all_from
        self.known = position.batch if position.total is None else position.total  # batches that it is known to have
        self.had_rows = self.known > 0
        self._end = None if position.total is None else position
        self._steps = None if self._end else self._open(position)
        self._next: Step | None = None
        self._failure: LoaderError | None = None
        self._padding = _PaddingSource(dispatcher, number)

    def close(self) -> None:
        """Its generator refers to it, and holds outputs that lie in shared memory."""
        self._steps = self._next = self._failure = None
        self._padding = _PaddingSource(self._dispatcher, self._number)

    def has_more(self) -> bool:
        """Whether a batch is still to come. An error counts as one, and waits for its turn."""
        try:
            return self._failure is not None or self._peek() is not None
        except (SampleError, ShardError) as error:
            self._failure = error
            return True

    def reaches(self, count: int) -> bool:
        """Whether it has so many batches, where this rank's next is the last of them or a later one."""
        return self.known >= count or self.has_more() or self.known >= count  # its end tells how many it had

    def take(self, index: int) -> Step:
        """This rank's next step in the stream, which is batch number `index`."""
        if self._failure:
            raise self._failure
        step, self._next = self._peek(), None
        if step is None:
            assert self._end is not None
            return Step(self._number, index, self._end._replace(batch=index + 1, total=self.known), ended=True)
        if self._mode.pads and not self._mode.sorts:  # in a sorted batch, other samples would not be similar
            missing = (self._mode.batch_size or 1) - step.size
            step.size, step.padding = step.size + missing, step.padding + missing
        if step.reply is None and total_size(step.parts) < step.size * self._mode.format.row_length:
            fill(self._mode, step, self._padding.outputs(0 if step.parts else index % _PADDING_TASKS))
        return step

    def fill_with_padding(self, step: Step) -> None:
        """For a turn after the stream's end."""
        step.size = step.padding = self._mode.batch_size or 1
        fill(self._mode, step, self._padding.outputs(step.index - self.known + 1))

    def _peek(self) -> Step | None:
        while self._next is None and self._steps is not None:
            try:
                step = next(self._steps)
            except StopIteration as stop:
                self._steps, self._end = None, stop.value
                self.known = max(self.known, stop.value.total or 0)
            else:
                self._next = step if self._keeps(step) else None
        return self._next

    def _keeps(self, step: Step) -> bool:
        """Whether this rank delivers a batch. What is dropped is counted by the rank whose turn it would be."""
        dropped = not step.size or (step.short and not self._plan.keeps_short)
        self.had_rows = True
        self.known = max(self.known, step.index + (not dropped))
        if not self._is_own(step.index):
            return self._all_from is not None and step.index >= self._all_from and not dropped
        tally = self._dispatcher.tally
        if dropped:
            tally.counts["dropped"] += step.size
            tally.counts["dropped_tokens"] += step.size * self._mode.format.row_tokens
        if step.spare_tokens:
            tally.counts["dropped"] += 1  # the row that is not full
            tally.counts["dropped_tokens"] += step.spare_tokens
        return not dropped

    def _is_own(self, index: int) -> bool:
        schedule = self._plan.schedule
        in_stride = index >= self._first and (index - self._first) % self._stride == 0
        return in_stride and not schedule.consumed(schedule.turn(self._number, index))

    def _open(self, position: StreamPosition) -> Steps:
        wanted = (self._first, self._stride) if self._all_from is None else (self._all_from, 1)
        start, first_task, stride = seek(self._mode, position, *wanted)
        queue = TaskQueue(self._number, False, start.reader, first_task, stride)
        self._dispatcher.add(queue)
        tasks = self._dispatcher.error_policy.apply(self._tasks(queue))
        if self._mode.whole_tasks:
            return whole_task_steps(self._mode, tasks, self._number, start)
        return regrouped_steps(self._mode, tasks, self._number, start, self._plan.schedule)

    def _tasks(self, queue: TaskQueue) -> Iterator[Task]:
        dispatcher, tally = self._dispatcher, self._dispatcher.tally
        wanted, last = queue.next, False
        while not last:
            task = dispatcher.next_task(queue)
            last = task.last
            if last and task.number != wanted:  # what was left at the end is another rank's to report
                task.errors = ()
            elif queue.stride == self._stride or task.number % self._stride == self._first % self._stride:
                # Where ranks that share a stream all decode every task, they take turns at counting.
                tally.counts.update(task.counts)
                tally.counts["filtered"] += task.outputs.filtered
            wanted += queue.stride
            tally.passes[self._number] = task.pass_numbers
            self.had_rows = self.had_rows or bool(task.counts.get("dropped")) or (task.number > 0 and self._mode.exact)
            if task.warning:
                dispatcher.options.warn_once(task.warning)
            yield task


class _PaddingSource:
    """A stream's first tasks, read again in stored order."""

    def __init__(self, dispatcher: Dispatcher, stream: int) -> None:
        self._dispatcher, self._stream = dispatcher, stream
        self._queue: TaskQueue | None = None
        self._latest: dict[int, Part] = {}  # by the number that was asked for

    def outputs(self, number: int) -> Part:
        """Those of the first task from this one on that has any."""
        if number not in self._latest:
            self._latest = {number: self._read(number)}
        return self._latest[number]

    def _read(self, number: int) -> Part:
        plan = self._dispatcher.plan
        if self._queue is None or self._queue.upcoming > number:
            self._queue = TaskQueue(self._stream, True, START, number)
        most_passes = 1 if plan.schedule.streams == 1 else IDLE_PASSES
        errors: list[LoaderError] = []
        first_pass = None
        while len(errors) < _PADDING_PATIENCE:
            task = self._dispatcher.next_task(self._queue)
            if task.number >= number and task.outputs.size:
                return Part(task.outputs, 0, task.outputs.size)
            errors += task.errors
            first_pass = task.pass_number if first_pass is None else first_pass
            if task.last or task.pass_number - first_pass > most_passes:
                break
        raise nothing_to_give(errors[0]) if errors else no_samples([self._stream], plan)


def no_samples(streams: list[int], plan: Plan) -> LoaderError:
    who = (named(streams) if plan.streams_per_rank == 1 else named(streams).replace("rank", "stream")).capitalize()
    return LoaderError(
        f"{who} would have no sample at all in this epoch. "
        "Use fewer ranks or streams, or more data, or pass a manifest so that samples are shared evenly."
    )


# `uneven="short"`: a stream with fewer batches than the longest spreads its last rows over the steps that are left.
#
# Nobody may know how many steps those are until they have passed. So the stream keeps a batch's worth of rows back,
# gives one of them at each step, and gives all that remain at the last. Each piece follows from its number and from how
# long the longest stream is, so a state needs to hold only where the last batches begin.

LOOK_AHEAD = 3  # batches: the two that may be spread, and one more, which shows that another stream is longer

AnyHas = Callable[[int], bool]  # whether some stream, on any rank, has so many batches


class SpreadSteps:
    """Takes the place of a `StreamSteps`. The batches before number `whole_until` were delivered whole."""

    def __init__(
        self, dispatcher: Dispatcher, number: int, position: StreamPosition, first: int, stride: int, whole_until: int
    ) -> None:
        self._mode, self._number, self._whole_until = dispatcher.mode, number, whole_until
        # A batch that lies further back than this can have no row left to give.
        earliest = first - dispatcher.mode.batch_size - 2 if dispatcher.mode.batch_size else 0
        self._next = max(position.batch, earliest)
        self._stream = StreamSteps(dispatcher, number, position, first, stride, all_from=self._next)
        self._seen: deque[tuple[StreamPosition, Step]] = deque()  # each with the position before it
        self._before = position
        self._failure: LoaderError | None = None
        self.ended = False  # whether all its batches have been seen

    @property
    def had_rows(self) -> bool:
        return self._stream.had_rows

    @property
    def known(self) -> int:
        return self._stream.known

    def close(self) -> None:
        self._seen.clear()
        self._failure = None
        self._stream.close()

    def has_more(self) -> bool:
        return not self.ended

    def look_ahead(self, batches: int) -> int:
        """Read on to so many batches, and return how many it has of those. An error waits for its turn."""
        while self._next < batches and not self.ended and not self._failure:
            try:
                step = self._stream.take(self._next)
            except (SampleError, ShardError) as error:
                self._failure = error
                break
            self.ended = step.ended
            if not step.ended:
                self._seen.append((self._before, step))
                self._before, self._next = step.position, step.index + 1
        return batches if self._failure else self.known

    def take(self, index: int, any_has: AnyHas) -> Step:
        """It must have looked LOOK_AHEAD batches beyond `index`."""
        while self._seen and self._seen[0][1].index < min(index, self.known - 2):
            self._seen.popleft()
        # The rows of two buckets cannot share a batch.
        first = max(self.known - (1 if self._mode.sorts else 2), self._whole_until)
        tail = [entry for entry in self._seen if entry[1].index >= first] if self.ended else []
        if tail and index >= tail[0][1].index and any_has(self.known + 1):
            return self._piece(index, tail, any_has)
        if whole := next((step for _, step in self._seen if step.index == index), None):
            return whole
        if self._failure:
            raise self._failure
        return self._stream.take(index)

    def _piece(self, index: int, tail: list[tuple[StreamPosition, Step]], any_has: AnyHas) -> Step:
        (before, first), row_length = tail[0], self._mode.format.row_length
        rows = sum(step.size - step.padding for _, step in tail)
        parts = [part for _, step in tail for part in _real_parts(step, row_length)]

        def given_by(batch: int) -> int:
            if batch < first.index:
                return 0
            at_first = max(rows - (self._mode.batch_size or rows), 1)
            return min(at_first + batch - first.index, rows) if any_has(batch + 2) else rows

        start, stop = given_by(index - 1), given_by(index)
        after_the_end = self._stream.take(index)
        if start == stop:
            return after_the_end
        own = outputs_between(parts, start * row_length, stop * row_length)
        return Step(self._number, index, before if stop < rows else after_the_end.position, stop - start, 0, own)

    def fill_with_padding(self, step: Step) -> None:
        self._stream.fill_with_padding(step)


def _real_parts(step: Step, row_length: int) -> list[Part]:
    parts = step.parts or ([Part(step.outputs, 0, step.size)] if step.reply else [])
    return outputs_between(parts, 0, (step.size - step.padding) * row_length)


def without_rows(batch: Any, stacked: int | None, *, outermost: bool = True) -> Any:
    """A batch of the same form with no rows, for a step at which a rank has nothing left.

    `stacked` is its number of rows if all its arrays are known to be stacked, so that a list of them holds columns.
    """
    emptied = partial(without_rows, stacked=stacked, outermost=False)
    if isinstance(batch, Mapping):
        return type(batch)({name: emptied(part) for name, part in batch.items()})  # type: ignore[call-arg]
    if is_dataclass(batch) and not isinstance(batch, type):
        return replace(batch, **{name: emptied(part) for name, part in vars(batch).items()})
    holds_columns = isinstance(batch, list) and (
        all(map(_has_rows, batch)) if outermost else {len(own) for own in leaves(batch) if _has_rows(own)} == {stacked}
    )
    if isinstance(batch, tuple) or holds_columns:
        parts = list(map(emptied, batch))
        return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)
    if _has_rows(batch):
        return batch[:0]
    if outermost or not isinstance(batch, int | float | str | None):
        raise LoaderError(
            f"This rank has no rows left for a step, and cannot make an empty {type(batch).__name__}. "
            'Pass uneven="allow" to let it end early, or uneven="pad" and leave out loader.padding rows.'
        )
    return batch


def _has_rows(value: Any) -> bool:
    return isinstance(value, list) or getattr(value, "ndim", 0) > 0
