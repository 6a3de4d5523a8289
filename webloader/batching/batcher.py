"""The reader's side of a batching mode: which samples make the next task.

Each choice follows from the waiting samples and the task's number alone, so a resumed batcher gives the same tasks.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..common.codec import to_msgpack
from ..decode.sample import Sample
from ..errors import LoaderError, ShardError
from ..order.context import ReaderContext
from ..order.mix import Mix
from ..state.positions import PendingPosition, ReaderPosition
from ..tar.table import EMPTY, Table
from .pending import PendingSamples
from .records import Task

NO_SAMPLES = np.arange(0)

# These decide the order.
PROBE = 8  # samples that are taken to learn how large samples are
LONGEST_WAIT = 1 << 16  # samples that may pass one that waits to be sorted; a resume reads them again
_CHUNK = 256  # samples that are taken at a time to be sorted


class Batcher:
    """Cuts tasks of the plan's size. Subclasses choose otherwise."""

    def __init__(self, context: ReaderContext, position: ReaderPosition) -> None:
        self.context, self.plan = context, context.plan
        # Where the waiting samples are known by their numbers, the sources go on after them.
        names = {source.name for source in self.plan.sources}
        after = position.pending and position.pending.sources_after
        sources = {**position.sources, **{name: at for name, at in (after or {}).items() if name in names}}
        self.mix = Mix(context, position._replace(sources=sources))
        self.pending = PendingSamples(self.mix, context)
        self.begun = deque(position.begun)
        self._idle_since: int | None = None  # the pass since which `exclude` has left no sample
        self.next_number, self._from_start = position.task, position.task == 0
        self._halted = False  # by an error that is to be raised
        if position.pending:
            self._draw_again(position.pending, position.sources)

    def next_task(self) -> Task:
        context, mix, number = self.context, self.mix, self.next_number
        begun = self.begun[0] if self.begun else None
        table, before = (EMPTY, b"") if self._halted else self.cut(number)
        context.named_members.look_at(table)
        has_ended = mix.ended and not self.pending and not self.begun
        last = not table and (self._halted or (has_ended and not context.halted))
        self._halted = self._halted or context.halted
        if not self._halted:
            context.check_stream([self._from_start and (last or passes > 0) for passes in mix.pass_numbers])
        if not last:
            self.next_number += 1
        task = Task(self.plan.stream, number, self.plan.is_padding, table, size=len(table), last=last)
        if begun:
            task.identity, task.skipped = begun.identity, begun.skipped
        task.before, task.after = before, self.position(self.next_number)
        task.pass_numbers, task.pass_number = mix.pass_numbers, mix.pass_number
        task.errors, task.counts, task.warning = context.errors, dict(context.counts), context.warning
        context.clear_notes()
        return task

    def skip_to(self, number: int) -> None:
        """Go on to a later task, or to the end. Those between are another rank's, or were consumed."""
        if number > self.next_number and self.jump(self.next_number, number):
            self.next_number = number
            self.context.clear_notes()
        while self.next_number < number and not (skipped := self.next_task()).last:
            if self._halted:
                raise skipped.errors[0]

    def choose(self, task: int) -> np.ndarray:
        """The numbers of a task's samples among the pending ones. After a resume, those are a task in progress."""
        return self.pending.waiting if self.pending else self.pending.fill(self.plan.task_size)

    def cut(self, task: int) -> tuple[Table, bytes]:
        """A task's samples, and the position from which they come again."""
        if self.begun:
            before, begun = self.position(task), self.begun.popleft()
            return self.mix.again(begun.sources, begun.numbers)[0], before
        numbers = self.choose(task)
        before = self.position(task)
        table = self.pending.remove(numbers)
        return self.without_excluded(table) if self.plan.is_padding else table, before

    def without_excluded(self, table: Table) -> Table:
        if not self.plan.exclude:
            return table
        kept = table[~self.plan.exclude.rows(table)]
        self.context.counts["filtered"] += len(table) - len(kept)
        if kept:
            self._idle_since = None
        elif self._idle_since is None:
            self._idle_since = self.mix.pass_number
        elif self.plan.passes is None and self.mix.pass_number > self._idle_since + self.plan.idle_passes:
            raise LoaderError("exclude leaves no sample, so epochs=None would spin.")
        return kept

    def jump(self, task: int, later: int) -> bool:
        """Go on to a later task without cutting those between, if that is possible."""
        return False

    def position(self, task: int) -> bytes:
        """The encoded ReaderPosition, if `task` is the next."""
        sources, pending = self.pending.position()
        return to_msgpack((task, sources, self.mix.served, pending, tuple(self.begun), self.mix.drawn))

    def _draw_again(self, pending: PendingPosition, before: Mapping[str, Any]) -> None:
        """What happens on the way was reported the first time, unless a shard has been lost since."""
        context = self.context
        lost: list[LoaderError] = []
        context.replaying = True
        for _ in self.pending.restore(pending, dict(before)):
            if context.halted:
                raise context.errors[0]
            lost += [error for error in context.errors if isinstance(error, ShardError)]
            context.clear_notes()
        context.errors, context.replaying = lost, False


class FixedBatcher(Batcher):
    """`batch_size` samples in their order. No sample ever waits, so it takes them straight from the mix."""

    def cut(self, task: int) -> tuple[Table, bytes]:
        size = self._size(task)
        table = self._take(size)
        if len(table) < size and not self.plan.keeps_short and not self.context.halted:
            self.context.counts["dropped"] = len(table)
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


class SortingBatcher(Batcher):
    """Holds many samples, within a quarter of `max_memory`, and puts similar ones together."""

    def cut(self, task: int) -> tuple[Table, bytes]:
        while True:
            chosen = self.pending.remove(self.choose(task))
            if (kept := self.without_excluded(chosen)) or not chosen:
                return kept, b""

    @property
    def room(self) -> int:
        """In bytes."""
        return self.plan.max_memory // 4 - self.pending.footprint

    def next_chunk(self) -> int:
        """How many samples to take now, going by the size of those that wait."""
        waiting = len(self.pending.waiting)
        fitting = self.room * waiting // self.pending.footprint if waiting else PROBE
        return min(max(fitting, 1), _CHUNK)

    def measure(self, numbers: np.ndarray, function: Callable[[Sample], Any], argument: str) -> list[tuple[Any, int]]:
        """The function's answer with each sample's number. A sample on which it fails is lost."""
        table = self.pending[numbers]
        answers = self.context.call(function, table, argument)
        self.pending.keep_fetched(numbers, table)
        sound = table.sound_rows
        if not sound.all():
            self.context.drop_errors(table)
            self.pending.remove(numbers[~sound])
        return [(answer, n) for answer, n, kept in zip(answers, numbers.tolist(), sound, strict=True) if kept]
