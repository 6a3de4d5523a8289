"""One stream's numbered tasks: its sources, mixed and cut."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ..errors import LoaderError, ShardError
from ..storage.files import OpenFiles
from ..tar.table import EMPTY, Table, pack
from .backlog import Backlog
from .cutters import cutter_for
from .intake import Intake, Notes
from .mix import Mix
from .plan import Plan
from .positions import Held, ReaderState


class Task(NamedTuple):
    """The last has no samples, and its number is how many there were."""

    number: int
    table: Table
    notes: Notes
    before: bytes  # a packed ReaderState from which this task comes again; empty if it is never consumed in part
    after: bytes
    laps: list[int]  # by source
    last: bool


class Stream:
    def __init__(self, plan: Plan, state: ReaderState, files: OpenFiles, progress: Callable[[int], None]) -> None:
        self._plan, self.task, self._fresh = plan, state.task, not state.task
        self._intake = Intake(plan, files, progress)
        self._mix = Mix(self._intake, state.places, state.served)
        self._backlog = Backlog(self._mix, self._intake)
        if state.held:
            self._replay(state.held)
        self._cutter = cutter_for(self._backlog, self._mix, self._intake)
        self._halted = False

    def _replay(self, held: Held) -> None:
        """What happens on the way was reported the first time, unless a shard has been lost since."""
        intake, lost = self._intake, list[LoaderError]()
        intake.replaying = True
        for _ in self._backlog.restore(held):
            if intake.halted:
                raise intake.notes.errors[0]
            lost += [error for error in intake.notes.errors if isinstance(error, ShardError)]
            intake.notes = Notes()
        intake.notes.errors, intake.replaying = lost, False

    def cut(self) -> Task:
        plan, intake, before = self._plan, self._intake, b""
        size = plan.turns.size(plan.stream, self.task) if plan.task_is_batch else None
        if self._halted:
            table = EMPTY
        elif plan.task_is_batch and not plan.sorts:  # nothing ever waits, so the backlog's cost is saved
            table, _ = self._mix.take(size or 0)
            if len(table) < (size or 0) and not plan.keeps_short and not intake.halted:
                table, intake.notes.dropped = EMPTY, len(table)
        else:
            numbers = self._cutter.choose(self.task, size)
            before = b"" if plan.task_is_batch else self._state()
            table = self._backlog.remove(numbers)
        last = not table and (self._halted or (self._mix.ended and not self._backlog and not intake.halted))
        number, self.task, self._halted = self.task, self.task + (not last), intake.halted or self._halted
        notes, intake.notes = intake.notes, Notes()
        notes.warning = notes.warning or intake.doubt(ended=last and self._fresh)
        return Task(number, table, notes, before, self._state(), self._mix.laps, last)

    def pass_over(self, task: int) -> None:
        """Go on to a later task, or to the end. Those between are another rank's, or were consumed."""
        plan = self._plan
        if task > self.task and plan.one_sequence:
            sizes = [plan.turns.size(plan.stream, n) or 0 for n in range(self.task, task)] if plan.turns.stops else None
            if self._mix.jump(sum(sizes) if sizes else (task - self.task) * plan.task_size):
                self.task, self._intake.notes = task, Notes()
        while self.task < task and not (passed := self.cut()).last:
            if self._halted:
                raise passed.notes.errors[0]

    def _state(self) -> bytes:
        places, held = self._backlog.state()
        return pack((self.task, places, self._mix.served, held))

    def close(self) -> None:
        self._mix.close()
