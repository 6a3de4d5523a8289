"""The reader's side of a batching mode: which samples make the next task.

Each choice follows from the waiting samples and the task's number alone, so a resumed batcher gives the same tasks.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from ..common.codec import to_msgpack
from ..decode.sample import Sample
from ..errors import LoaderError, ShardError
from ..order.context import ReaderContext
from ..order.mix import Mix
from ..state.positions import PendingPosition, ReaderPosition
from ..tar.table import Table
from .pending import PendingSamples

NO_SAMPLES = np.arange(0)

# These decide the order.
PROBE = 8  # samples that are taken to learn how large samples are
LONGEST_WAIT = 1 << 16  # samples that may pass one that waits to be sorted; a resume reads them again
_CHUNK = 256  # samples that are taken at a time to be sorted


class Batcher:
    """Cuts tasks of the plan's size. Subclasses choose otherwise."""

    def __init__(self, context: ReaderContext, position: ReaderPosition) -> None:
        self.context, self.plan = context, context.plan
        self.mix = Mix(context, position.sources, position.served)
        self.pending = PendingSamples(self.mix, context)
        self.begun = deque(position.begun)
        if position.pending:
            self._draw_again(position.pending)

    def choose(self, task: int) -> np.ndarray:
        """The numbers of a task's samples among the pending ones. After a resume, those are a task in progress."""
        return self.pending.waiting if self.pending else self.pending.fill(self.plan.task_size)

    def cut(self, task: int) -> tuple[Table, bytes]:
        """A task's samples, and the position from which they come again."""
        if self.begun:
            before, begun = self.position(task), self.begun.popleft()
            return self.mix.again(begun.sources, begun.numbers), before
        numbers = self.choose(task)
        before = self.position(task)
        return self.pending.remove(numbers), before

    def jump(self, task: int, later: int) -> bool:
        """Go on to a later task without cutting those between, if that is possible."""
        return False

    def position(self, task: int) -> bytes:
        """The encoded ReaderPosition, if `task` is the next."""
        sources, pending = self.pending.position()
        return to_msgpack((task, sources, self.mix.served, pending, tuple(self.begun)))

    @property
    def ended(self) -> bool:
        return self.mix.ended and not self.pending and not self.begun

    def _draw_again(self, pending: PendingPosition) -> None:
        """What happens on the way was reported the first time, unless a shard has been lost since."""
        context = self.context
        lost: list[LoaderError] = []
        context.replaying = True
        for _ in self.pending.restore(pending):
            if context.halted:
                raise context.errors[0]
            lost += [error for error in context.errors if isinstance(error, ShardError)]
            context.clear_notes()
        context.errors, context.replaying = lost, False


class SortingBatcher(Batcher):
    """Holds many samples, within a quarter of `max_memory`, and puts similar ones together."""

    def cut(self, task: int) -> tuple[Table, bytes]:
        return self.pending.remove(self.choose(task)), b""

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
