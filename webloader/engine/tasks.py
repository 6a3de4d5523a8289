"""One stream's numbered tasks, in the reader."""

from __future__ import annotations

from ..batching.mode import BatchingMode
from ..batching.records import Task
from ..order.context import ReaderContext
from ..state.positions import ReaderPosition
from ..tar.table import EMPTY


class StreamTasks:
    def __init__(self, mode: BatchingMode, context: ReaderContext, position: ReaderPosition) -> None:
        self.context, self._plan = context, context.plan
        self._batcher = mode.batcher(context, position)
        self.next_number = position.task
        self._from_start = position.task == 0
        self._halted = False  # by an error that is to be raised

    def cut(self) -> Task:
        context, batcher, number = self.context, self._batcher, self.next_number
        begun = batcher.begun[0] if batcher.begun else None
        table, before = (EMPTY, b"") if self._halted else batcher.cut(number)
        context.named_members.look_at(table)
        last = not table and (self._halted or (batcher.ended and not context.halted))
        self._halted = self._halted or context.halted
        if not self._halted:
            context.check_stream([self._from_start and (last or passes > 0) for passes in batcher.mix.pass_numbers])
        if not last:
            self.next_number += 1
        task = Task(
            self._plan.stream,
            number,
            self._plan.is_padding,
            table,
            identity=begun.identity if begun else (),
            size=len(table),
            skipped=begun.skipped if begun else 0,
            before=before,
            after=batcher.position(self.next_number),
            pass_numbers=batcher.mix.pass_numbers,
            pass_number=batcher.mix.pass_number,
            last=last,
            errors=context.errors,
            filtered=context.filtered,
            unmatched=context.unmatched,
            dropped=context.dropped,
            warning=context.warning,
        )
        context.clear_notes()
        return task

    def skip_to(self, number: int) -> None:
        """Go on to a later task, or to the end. Those between are another rank's, or were consumed."""
        if number > self.next_number and self._batcher.jump(self.next_number, number):
            self.next_number = number
            self.context.clear_notes()
        while self.next_number < number:
            skipped = self.cut()
            if skipped.last:
                return
            if self._halted:
                raise skipped.errors[0]

    def close(self) -> None:
        self._batcher.mix.close()
