"""One rank's turns, taken from its streams in order."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from ..batching.records import Step
from ..ranks.step_policies import StepPolicy
from ..state.positions import EpochPosition, StreamPosition
from .spreading import LOOK_AHEAD, SpreadSteps
from .streams import Engine, StreamSteps, no_samples


class RankTurns:
    """It lasts into an iteration that goes on from this one, so that its shards stay open."""

    def __init__(self, engine: Engine, start: EpochPosition, ranks: tuple[int, int], uneven: str) -> None:
        self.engine, self._uneven = engine, uneven
        self._rank, self._world_size = ranks
        self.next_turn = self._rank if start.turn is None else start.turn
        self._positions, self._longest = dict(start.positions), start.longest
        self._streams: dict[int, Any] = {}  # all StreamSteps, or all SpreadSteps
        schedule = engine.plan.schedule
        stride = schedule.ranks_per_stream(self._world_size)
        for number, turn in schedule.streams_of(self.next_turn, self._world_size).items():
            position = self._positions.get(number, StreamPosition())
            first = schedule.first_unconsumed(number, turn, stride)
            if engine.mode.splits:
                whole_until = schedule.batches_before(number, start.whole_until)
                self._streams[number] = SpreadSteps(engine, number, position, first, stride, whole_until)
            else:
                self._streams[number] = StreamSteps(engine, number, position, first, stride)

    def close(self) -> None:
        for stream in self._streams.values():
            stream.close()

    __del__ = close

    def steps(self, policy: StepPolicy) -> Iterator[Step]:
        """A step for each turn, without end. Under "allow", only for those that have a batch."""
        plan, exhausted = self.engine.plan, False
        looks_ahead = policy.looks_ahead and self._uneven == "drop" and plan.passes is not None
        for turn in itertools.count(self.next_turn, self._world_size):
            if plan.schedule.resize_points and plan.schedule.consumed(turn):
                continue
            index, number = divmod(turn, plan.schedule.streams)
            step = self._spread(turn, policy) if self.engine.mode.splits else self._streams[number].take(index)
            self._positions[number] = step.position
            if step.ended:
                exhausted = exhausted or self._all_ended()
                if self._uneven == "allow" and exhausted:
                    return
                if self._uneven == "allow":
                    continue
                if not self._streams[number].had_rows:
                    raise no_samples([number], plan)
            self.next_turn = turn + self._world_size
            step.turn, step.next_turn, step.positions = turn, self.next_turn, dict(self._positions)
            step.exhausted, step.longest = exhausted, self._longest
            self._add_outlook(step, looks_ahead=looks_ahead)
            if not step.ended:
                self.engine.start_join(step)
            yield step

    def _spread(self, turn: int, policy: StepPolicy) -> Step:
        """Every rank says how long its streams are before any asks, so none waits for one that waits."""

        def any_has(batches: int) -> bool:
            """A yes is kept, also in states. Rows were held back on it, though it may have rested on an estimate."""
            if batches > self._longest and policy.any_has(batches):
                self._longest = batches
            return batches <= self._longest

        index, number = divmod(turn, self.engine.plan.schedule.streams)
        most = max(self._look_ahead(turn), self._longest)
        policy.note(most, final=all(stream.ended for stream in self._streams.values()))
        step: Step = self._streams[number].take(index, any_has)
        return step

    def _look_ahead(self, turn: int) -> int:
        """The most batches that one of the streams has, of those that the step's last rank may ask about."""
        needed = (turn - self._rank + self._world_size - 1) // self.engine.plan.schedule.streams + LOOK_AHEAD
        most: int = max(stream.look_ahead(needed) for stream in self._streams.values())
        return most

    def next_may_wait(self) -> bool:
        """Whether the next step may need the word of ranks that wait for this one to deliver the steps before it."""
        if not self.engine.mode.splits:
            return False
        self._look_ahead(self.next_turn)
        return any(stream.ended for stream in self._streams.values())

    def fill_with_padding(self, step: Step) -> None:
        self._streams[step.stream].fill_with_padding(step)
        self.engine.start_join(step)

    def _add_outlook(self, step: Step, *, looks_ahead: bool) -> None:
        streams, turn_of_rank_0 = self.engine.plan.schedule.streams, step.turn - self._rank
        step.needs = turn_of_rank_0 // streams + 1
        known = (stream.known for stream in self._streams.values())
        step.most = max(self._longest, *known) if step.ended else step.index + 1
        step.complete = not step.ended
        if looks_ahead and step.complete:
            needed_by_last_rank = (turn_of_rank_0 + self._world_size - 1) // streams + 1
            step.complete = all(stream.reaches(needed_by_last_rank) for stream in self._streams.values())

    def _all_ended(self) -> bool:
        """Every stream is asked, so that each then knows how many batches it has."""
        going_on = [stream for stream in self._streams.values() if stream.has_more()]
        if not going_on:
            self.engine.error_policy.conclude()
        return not going_on
