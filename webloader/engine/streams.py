"""One stream's batches, as far as they are this rank's."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ..errors import LoaderError, SampleError, ShardError
from ..order.agreement import named
from ..order.batching import Budget, Pack
from ..order.intake import IDLE_PASSES, nothing_to_give
from ..order.plan import Plan
from ..order.positions import ResumePoint, StreamState
from ..stats import Tally
from .dispatcher import Dispatcher, Lane
from .losses import ErrorPolicy, Result
from .messages import Part
from .regroup import Group, Groups, first_outputs, regrouped, whole_tasks

_FILLERS_IN_TURN = 8  # tasks that stand in for batches with no good row
_FILLER_PATIENCE = 1000  # bad samples, after which a stream is taken to have no good one


@dataclass(frozen=True)
class Engine:
    """What all of an iteration's streams share."""

    plan: Plan
    dispatcher: Dispatcher
    until: Callable[[Callable[[], bool], Lane | None], None]  # keeps the work going until a condition holds
    policy: ErrorPolicy
    tally: Tally
    warn: Callable[[str], None]
    pads: bool

    def result(self, lane: Lane) -> Result:
        asked = time.perf_counter()
        self.until(lane.ready, lane)
        task, decoded = self.dispatcher.pop(lane)
        self.tally.wait += time.perf_counter() - asked
        self.tally.read += task.seconds
        self.tally.decode += decoded.seconds
        return task, decoded


class StreamBatches:
    """This rank takes the batches number `first`, `first + stride` and so on, less those consumed before a stop."""

    def __init__(self, engine: Engine, number: int, state: StreamState, first: int, stride: int) -> None:
        self._engine, self._plan, self.number = engine, engine.plan, number
        self._first, self._stride = first, stride
        self._unit = self._plan.batching.length if isinstance(self._plan.batching, Pack) else 1
        self.state = state  # after the last batch taken
        self.known = state.batch if state.total is None else state.total  # how many batches it is known to have
        self.had_rows = self.known > 0
        self._end = None if state.total is None else state
        self._next: Group | None = None
        self._failure: LoaderError | None = None
        self._groups = None if self._end else self._open(state)
        self._filler: Lane | None = None
        self._fillers: dict[int, Part] = {}  # the latest, by the number of the task that was asked for

    def close(self) -> None:
        """Its generator refers to it, and holds results that lie in the arena."""
        self._groups = self._next = self._filler = self._failure = None
        self._fillers = {}

    def looks_ahead(self) -> bool:
        """Whether a batch is still to come. An error counts as one, and waits for its turn."""
        try:
            return self._failure is not None or self._peek() is not None
        except (SampleError, ShardError) as error:
            self._failure = error
            return True

    def reaches(self, count: int) -> bool:
        """Whether it has so many batches, where this rank's next is the last of them or a later one."""
        return self.known >= count or self.looks_ahead() or self.known >= count  # its end tells how many it had

    def _peek(self) -> Group | None:
        while self._next is None and self._groups is not None:
            try:
                self._next = self._own(next(self._groups))
            except StopIteration as stop:
                self._groups, self._end = None, stop.value
                self.known = max(self.known, stop.value.batch) if self._plan.task_is_batch else self.known
        return self._next

    def take(self, index: int) -> Group | None:
        """None if the stream has ended before it."""
        if self._failure:
            raise self._failure
        group, self._next = self._peek(), None
        if group is None:
            assert self._end is not None
            self.state = StreamState(index + 1, self._end.point, self.known)
            return None
        self.state = StreamState(index + 1, group.point)
        missing = (self._plan.turns.batch_size or 1) - group.size
        if self._engine.pads and missing and not self._plan.sorts:
            group.size, group.padding = group.size + missing, group.padding + missing
        if group.batch is None:
            have = group.outputs
            if rest := have % self._unit:  # tokens that fill no row
                group.parts, have = first_outputs(group.parts, have - rest), have - rest
            if have < group.size * self._unit:
                self._fill(group, group.size * self._unit - have, 0 if have else index % _FILLERS_IN_TURN)
        return group

    def padding(self, index: int) -> Group:
        """A batch of repeats, for a turn after the stream's end."""
        group = Group(index, self._plan.turns.batch_size or 1, 0, self.state.point)
        self._fill(group, group.size * self._unit, index - self.known + 1 if self._plan.version > 1 else 0)
        group.padding = group.size
        return group

    def _own(self, group: Group) -> Group | None:
        plan, tally = self._plan, self._engine.tally
        mine = group.index >= self._first and (group.index - self._first) % self._stride == 0
        mine = mine and not plan.turns.passed(plan.turns.slot(self.number, group.index))
        rest = group.outputs % self._unit
        short = not plan.task_is_batch and group.size < (plan.turns.size(self.number, group.index) or 1)
        dropped = not group.size or (short and not plan.keeps_short)
        self.had_rows = True
        self.known = max(self.known, group.index + (not dropped))
        if mine and dropped:
            tally.dropped += group.size
        if mine and isinstance(plan.batching, Pack) and (dropped or rest):
            tally.dropped += rest > 0  # the row that is not full
            tally.dropped_tokens += rest + (group.size * self._unit if dropped else 0)
        return group if mine and not dropped else None

    def _open(self, state: StreamState) -> Groups:
        plan, engine, point = self._plan, self._engine, state.point
        halts, replaces, stride = plan.errors == "raise", plan.errors == "replace", 1
        task = point.task
        if plan.exact and plan.task_is_batch:
            task, stride = task + self._first - state.batch, self._stride
        elif plan.exact:  # batches are single samples
            tasks, consumed = divmod(point.consumed + self._first - state.batch, plan.task_size)
            task += tasks
            if tasks:
                state = StreamState(self._first - consumed, ResumePoint(point.reader, task))
        engine.dispatcher.add(lane := Lane(self.number, False, point.reader, task, stride))
        results = engine.policy.apply(self._results(lane))
        if plan.task_is_batch:
            return whole_tasks(results, state, exact=plan.exact, halts=halts, replaces=replaces)
        return regrouped(
            results, state, lambda n: plan.turns.size(self.number, n) or 1, self._unit, halts=halts, replaces=replaces
        )

    def _results(self, lane: Lane) -> Iterator[Result]:
        engine, tally = self._engine, self._engine.tally
        wanted, last = lane.next, False
        while not last:
            task, decoded = engine.result(lane)
            if (last := task.last) and task.number != wanted:  # what was left at the end is another rank's to report
                task, decoded = task._replace(filtered=0, dropped=0), decoded._replace(errors=())
            wanted += lane.stride
            tally.filtered += task.filtered + decoded.filtered
            tally.dropped += task.dropped
            tally.passes[self.number] = task.laps
            self.had_rows = self.had_rows or task.dropped > 0 or (task.number > 0 and self._plan.exact)
            if task.warning:
                engine.warn(task.warning)
            yield task, decoded

    def _fill(self, group: Group, count: int, task: int) -> None:
        if task not in self._fillers:
            self._fillers = {task: self._filler_from(task)}
        part = self._fillers[task]
        if isinstance(self._plan.batching, Budget):
            group.size = group.padding = count = part.stop
        group.fillers = first_outputs([part], count)

    def _filler_from(self, number: int) -> Part:
        """The outputs of the first task from this one on that has any."""
        if (lane := self._filler) is None or lane.upcoming > number:
            lane = self._filler = Lane(self.number, True, ResumePoint().reader, number)
        errors: list[LoaderError] = []
        first_lap = None
        while len(errors) < _FILLER_PATIENCE:
            task, decoded = self._engine.result(lane)
            if task.number >= number and decoded.size:
                return Part(decoded, 0, decoded.size)
            errors += decoded.errors
            first_lap = min(task.laps) if first_lap is None else first_lap
            if task.last or min(task.laps) - first_lap > (1 if self._plan.turns.streams == 1 else IDLE_PASSES):
                break
        raise nothing_to_give(errors[0]) if errors else no_samples([self.number], self._plan)


def no_samples(streams: list[int], plan: Plan) -> LoaderError:
    who = named(streams) if plan.lanes == 1 else named(streams).replace("Rank", "Stream")
    return LoaderError(
        f"{who} would have no sample at all in this epoch. "
        "Use fewer ranks or streams, or more data, or pass a manifest so that samples are shared evenly."
    )
