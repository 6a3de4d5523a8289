"""The modes in which each task is one batch, so that the reader decides every batch before anything is decoded."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Self

from ..order.context import ReaderContext
from ..state.positions import ReaderPosition, StreamPosition
from ..state.schedule import BatchSchedule
from ..tar.table import EMPTY, Table
from .batcher import Batcher
from .mode import BatchingMode, Steps
from .records import Part, Step, Task
from .worker import WorkerContext


class WholeTasks(BatchingMode):
    @property
    def decodes_only_its_own(self) -> bool:
        return self.exact

    def seek(self, position: StreamPosition, first: int, stride: int) -> tuple[StreamPosition, int, int]:
        if not self.exact:  # a task that loses all its samples is no batch
            return super().seek(position, first, stride)
        return position, position.task + first - position.batch, stride

    def steps(self, tasks: Iterable[Task], stream: int, start: StreamPosition, schedule: BatchSchedule) -> Steps:
        index, exact, task = start.batch, self.exact, None
        for task in tasks:
            outputs = task.outputs
            if exact:  # other ranks' tasks do not come at all
                index = start.batch + task.number - start.task
            if task.errors and self.errors == "raise":
                continue
            after = task.position_after(index + 1)
            if outputs.is_batch:
                yield Step(stream, index, after, outputs.size, outputs.repeats, reply=outputs)
            elif outputs.size:
                yield Step(stream, index, after, outputs.size, outputs.repeats, [Part(outputs, 0, outputs.size)])
            elif self.replaces and task.size:  # all its samples were bad
                yield Step(stream, index, after, task.size, task.size)
            else:
                continue
            index += 1
        assert task is not None
        return task.position_after(index)._replace(total=index)


class FixedBatches(WholeTasks):
    """`batch_size` samples in their order, where each gives one row."""

    seekable = True

    def batcher(self, context: ReaderContext, position: ReaderPosition) -> Batcher:
        return _FixedBatcher(context, position)

    def _is_batch(self, rows: list[Any], worker: WorkerContext) -> bool:
        return len(rows) == self.batch_size  # a shorter one may yet be padded


class _FixedBatcher(Batcher):
    """No sample ever waits, so it takes them straight from the mix."""

    def cut(self, task: int) -> tuple[Table, bytes]:
        size = self._size(task)
        table = self._take(size)
        if len(table) < size and not self.plan.keeps_short and not self.context.halted:
            self.context.dropped = len(table)
            return EMPTY, b""
        return table, b""

    def _take(self, count: int) -> Table:
        parts = []
        while count:
            taken, _ = self.mix.take(count)
            parts.append(self.without_excluded(taken))
            count = 0 if len(taken) < count else count - len(parts[-1])
        return Table.joined(parts)

    def jump(self, task: int, later: int) -> bool:
        if not self.plan.seekable:
            return False
        if self.plan.schedule.resize_points:
            return self.mix.jump(sum(map(self._size, range(task, later))))
        return self.mix.jump((later - task) * self.plan.task_size)

    def _size(self, task: int) -> int:
        return self.plan.schedule.size(self.plan.stream, task) or 0


class SortedBatches(WholeTasks):
    """The batcher puts similar samples together, and however many it chooses are a batch."""

    countable = False
    sorts = True

    def for_workers(self) -> Self:
        return replace(self, argument=None)

    def _is_batch(self, rows: list[Any], worker: WorkerContext) -> bool:
        return True

    def missing_rows(self, step: Step) -> int:
        return 0  # other samples would not be similar
