"""One stream's batches in the parent, as far as they are this rank's."""

from __future__ import annotations

from collections.abc import Iterator

from ..batching.records import Part, Step, Task, total_size
from ..batching.steps import Steps, fill, regrouped_steps, seek, whole_task_steps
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
    who = named(streams) if plan.streams_per_rank == 1 else named(streams).replace("Rank", "Stream")
    return LoaderError(
        f"{who} would have no sample at all in this epoch. "
        "Use fewer ranks or streams, or more data, or pass a manifest so that samples are shared evenly."
    )
