"""The reader's side of a batching mode: which samples make the next task.

Each choice follows from the waiting samples and the task's number alone, so a resumed batcher gives the same tasks.
"""

from __future__ import annotations

import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from ..common import to_msgpack
from ..decode.sample import Sample
from ..errors import LoaderError, ShardError
from ..order.context import ReaderContext
from ..order.mix import Mix
from ..samples.table import EMPTY, Table
from ..state.positions import SOURCE, PendingPosition, ReaderPosition
from ..state.unread import NUMBER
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
        self.begun = deque(task for task in position.begun if names.issuperset(task.sources))
        self._of_absent_sources = [task for task in position.begun if not names.issuperset(task.sources)]
        self._set_aside = dict(position.set_aside)
        self._idle_since: int | None = None  # the pass since which `exclude` has left no sample
        self.next_number, self._from_start = position.task, position.task == 0
        self._halted = False  # by an error that is to be raised
        if position.pending:
            self._draw_again(position.pending, position.sources)

    def next_task(self) -> Task:
        context, mix, number = self.context, self.mix, self.next_number
        begun = self.begun[0] if self.begun else None
        skipped = 0 if self._halted or self.pending else self.take_up_set_aside()
        table, before = (EMPTY, b"") if self._halted else self.cut(number)
        context.named_members.look_at(table, context.members, context.progress)
        has_ended = mix.ended and not self.pending and not self.begun
        last = not table and (self._halted or (has_ended and not context.halted))
        self._halted = self._halted or context.halted
        if not self._halted:
            context.check_stream([self._from_start and (last or passes > 0) for passes in mix.pass_numbers])
        if not last:
            self.next_number += 1
        task = Task(self.plan.stream, number, self.plan.is_padding, table, size=len(table), skipped=skipped, last=last)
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
        begun = *self.begun, *self._of_absent_sources
        return to_msgpack((task, sources, self.mix.served, pending, begun, self.mix.drawn, self._set_aside))

    def take_up_set_aside(self) -> int:
        """Let the samples of one source that has returned wait again. Return how many of their outputs are consumed."""
        name = next((name for name in self._set_aside if name in self.mix.names), None)
        if name is None:
            return 0
        pending, consumed = self._set_aside.pop(name)
        self._draw_again(pending, self.mix.positions)
        return consumed if self.pending else 0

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

    def __init__(self, context: ReaderContext, position: ReaderPosition) -> None:
        super().__init__(context, position)
        for _ in position.set_aside:  # all at once, since here they make no tasks of their own
            self.take_up_set_aside()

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


# Samples that have left their order and wait for a task, and how to find them again after a resume.

_REPLAYED_AT_A_TIME = 256


class PendingSamples:
    """Samples are known by numbers that count them as they come. Only differences between those mean anything.

    Their position is the sources' positions before the oldest one that waits, and a bit for each sample since.
    """

    def __init__(self, mix: Mix, context: ReaderContext) -> None:
        self._mix, self._context = mix, context
        self._table, self._numbers = EMPTY, np.arange(0)
        self._marks: deque[tuple[int, dict[str, Any]]] = deque()  # the sources' positions before some of the numbers
        self._sources, self._waiting = np.zeros(0, SOURCE), np.zeros(0, bool)  # from the first mark on
        self._key_codes = np.arange(0)  # likewise
        self.taken = 0
        self.footprint = 0

    def __bool__(self) -> bool:
        return bool(self._marks)

    @property
    def _first(self) -> int:
        return self.taken - len(self._waiting)

    @property
    def waiting(self) -> np.ndarray:
        return np.flatnonzero(self._waiting) + self._first

    def fill(self, count: int) -> np.ndarray:
        """Take more from the mix, and return their numbers."""
        positions = self._mix.positions
        table, sources = self._mix.take(count)
        return self._add(positions, table, sources, np.ones(len(table), bool))

    def restore(self, pending: PendingPosition, before: dict[str, Any]) -> Iterator[None]:
        """Take the same samples again, and yield after each few. An old state may name sources that have left."""
        names = self._mix.names
        sources, waiting = pending.drawn()
        draws = np.array([names.index(name) if name in names else -1 for name in pending.names])[sources]
        draws, waiting = draws[draws >= 0].astype(SOURCE), waiting[draws >= 0]
        if pending.sources_after:
            self._look_up(
                [sample for sample in pending.waiting_samples() if sample[0] in names], before, draws, waiting
            )
            yield
            return
        again = [(np.zeros(0, SOURCE), EMPTY.key_codes)]
        for start in range(0, len(draws), _REPLAYED_AT_A_TIME):
            positions = self._mix.positions
            table, given = self._mix.gather(draws[start : start + _REPLAYED_AT_A_TIME])
            self._add(positions, table, given, waiting[start : start + len(given)])
            again.append((given, table.key_codes))
            yield
        found = self._key_checksums(*map(np.concatenate, zip(*again, strict=True)))
        self._context.diverged |= any(pending.key_checksums.get(name, own) != own for name, own in found.items())

    def _look_up(
        self, samples: list[tuple[str, int]], before: dict[str, Any], sources: np.ndarray, waiting: np.ndarray
    ) -> None:
        """By their numbers, so it does not matter whether the samples between them are still what they were."""
        table, found = self._mix.again([name for name, _ in samples], [number for _, number in samples])
        waiting[waiting] = found
        if table:
            self._add(before, table[np.maximum(waiting.cumsum() - 1, 0)], sources, waiting)

    def _key_checksums(self, sources: np.ndarray, key_codes: np.ndarray) -> dict[str, int]:
        """Their order counts too, since what is consumed is known by its place."""
        return {name: zlib.crc32(key_codes[sources == source].tobytes()) for source, name in enumerate(self._mix.names)}

    def _add(self, positions: dict[str, Any], table: Table, sources: np.ndarray, waiting: np.ndarray) -> np.ndarray:
        numbers = np.flatnonzero(waiting) + self.taken
        kept = np.searchsorted(self._numbers, self.waiting)
        self._key_codes = np.append(self._key_codes, table.key_codes)
        table = table if waiting.all() else table[waiting]
        self._table = Table.joined([self._table[kept], table]) if len(kept) else table
        self._numbers = np.concatenate([self._numbers[kept], numbers])
        self._marks.append((self.taken, positions))
        self._sources, self._waiting = np.append(self._sources, sources), np.append(self._waiting, waiting)
        self.taken, self.footprint = self.taken + len(waiting), self.footprint + int(table.footprints.sum())
        self._forget()
        return numbers

    def __getitem__(self, numbers: np.ndarray) -> Table:
        return self._table[np.searchsorted(self._numbers, numbers)]

    def keep_fetched(self, numbers: np.ndarray, table: Table) -> None:
        """Take over the members that were fetched into a copy of these rows, so that no worker fetches them again."""
        self._table.data[np.searchsorted(self._numbers, numbers)] = table.data

    def remove(self, numbers: np.ndarray) -> Table:
        rows = np.searchsorted(self._numbers, numbers)
        table = self._table[rows]
        self._table.data[rows] = None
        self._waiting[numbers - self._first] = False
        self.footprint -= int(table.footprints.sum())
        self._forget()
        return table

    def _forget(self) -> None:
        """Keep the last mark that lies before every waiting sample, and what follows it."""
        oldest = self._first + int(self._waiting.argmax()) if self._waiting.any() else None
        while self._marks and (oldest is None or (len(self._marks) > 1 and self._marks[1][0] <= oldest)):
            self._marks.popleft()
        start = (self._marks[0][0] if self._marks else self.taken) - self._first
        self._sources, self._waiting = self._sources[start:], self._waiting[start:]
        self._key_codes = self._key_codes[start:]

    def position(self) -> tuple[dict[str, Any], PendingPosition | None]:
        if not self._marks:
            return self._mix.positions, None
        checksums = self._key_checksums(self._sources, self._key_codes)
        pending = PendingPosition.of(self._mix.names, self._sources, self._waiting, checksums)
        if self._context.plan.shuffle.can_be_dealt_again and self._table.numbers is not None:
            numbers = self._table.numbers[np.searchsorted(self._numbers, self.waiting)]
            pending = pending._replace(numbers=numbers.astype(NUMBER).tobytes(), sources_after=self._mix.positions)
        return self._marks[0][1], pending
