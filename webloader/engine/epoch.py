"""One iteration of one rank: from its streams' batches to the steps that the loop receives."""

from __future__ import annotations

import itertools
import warnings
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from ..batching.records import Outputs, Step
from ..errors import LoaderError
from ..order.plan import Plan
from ..ranks.agreement import agreement_in
from ..ranks.discovery import find_group
from ..ranks.steps import AgreedDropping, AgreedPadding, Counted, StepPolicy
from ..state.positions import EpochPosition, StreamPosition
from .counting import Counts
from .dispatcher import Dispatcher
from .error_policy import ErrorPolicy
from .options import Options, common_to_ranks
from .stats import Tally
from .streams import LOOK_AHEAD, SpreadSteps, StreamSteps, no_samples, without_rows
from .workers import Cancelled, CancelToken, WorkerGroup


class Epoch:
    """One rank's way through one order. If an iteration goes on from the one before, the shards stay open."""

    _dispatcher: Dispatcher  # once the first step is asked for

    def __init__(
        self, plan: Plan, ranks: tuple[int, int], workers: WorkerGroup, token: CancelToken, tally: Tally
    ) -> None:
        self._plan, self._workers, self.token, self._tally = plan, workers, token, tally
        self._rank, self._world_size = ranks
        self._streams: dict[int, Any] = {}  # all StreamSteps, or all SpreadSteps
        self.open_at: int | None = None  # the turn from which the next iteration can go on

    def steps(self, options: Options, start: EpochPosition) -> Generator[Step, None, None]:
        """One iteration's."""
        self._options, self._start, self.open_at = options, start, None
        self._next_turn = self._rank if start.turn is None else start.turn
        self._uneven = options.uneven_for(self._plan.schedule.streams, self._world_size)
        self.steps_taken = 0
        self.stopped_early = False  # because another rank left its loop
        finished = False
        try:
            with self._step_policy() as policy:
                yield from self._steps(policy)
            finished = True
        finally:
            if finished and options.may_go_on:
                self.open_at = self._next_turn
            else:
                self.close()
                self._workers.release(self.token, finished=finished)

    def close(self) -> None:
        while self._streams:
            self._streams.popitem()[1].close()
        vars(self).pop("_dispatcher", None)  # it holds outputs that lie in shared memory

    __del__ = close

    def _open(self) -> None:
        options, start, plan, schedule = self._options, self._start, self._plan, self._plan.schedule
        pads = self._uneven == "pad" and options.mode.mixes_in_repeats
        # Short buckets come anywhere in a stream. A lone one pads none, as on one rank.
        pads = pads and not (options.mode.sorts and schedule.streams == 1)
        mode = replace(options.mode, pads=pads, splits=options.spreads(plan))
        stride = schedule.ranks_per_stream(self._world_size)
        errors = ErrorPolicy(plan, options.max_errors, self._tally, fresh=not start.begun, sharers=stride, mode=mode)
        self._dispatcher = self._workers.begin(self.token, replace(options, mode=mode), plan, errors)
        self._positions, self._longest = dict(start.positions), start.longest
        for number, turn in schedule.streams_of(self._next_turn, self._world_size).items():
            position = start.positions.get(number, StreamPosition())
            first = schedule.first_unconsumed(number, turn, stride)
            if mode.splits:
                whole_until = schedule.batches_before(number, start.whole_until)
                self._streams[number] = SpreadSteps(self._dispatcher, number, position, first, stride, whole_until)
            else:
                self._streams[number] = StreamSteps(self._dispatcher, number, position, first, stride)

    def _steps(self, policy: StepPolicy) -> Iterator[Step]:
        limit = None if self._options.batches is None else max(self._options.batches - self._start.step, 0)
        if limit == 0:
            return
        if not self._streams:
            self._open()
        dispatcher = self._dispatcher
        dispatcher.error_policy.begin_iteration()
        steps = policy.watch(self._joined_ahead(itertools.islice(self._turns(policy), limit)))
        for step in steps:
            with self._tally.timing("ranks") if self._world_size > 1 else nullcontext():
                goes_on = policy.goes_on(step)
            if not goes_on:
                self.stopped_early = policy.stopped_early()
                beyond_limit = self._turns(policy) if self._options.may_go_on and not self.stopped_early else ()
                self._count_dropped(itertools.chain([step], steps, beyond_limit))
                break
            if step.ended:
                self._streams[step.stream].fill_with_padding(step)
                dispatcher.start_join(step)
            dispatcher.wait_for_join(step)
            if step.ended and self._uneven == "short":
                recipe = self._options.recipe
                stacked = step.size if recipe.tensor_batches and not recipe.has_batch_functions else None
                step.reply, step.size, step.padding = Outputs(item=without_rows(step.outputs.item, stacked)), 0, 0
            self.steps_taken += 1
            yield step
        dispatcher.error_policy.end_iteration()

    def _turns(self, policy: StepPolicy) -> Iterator[Step]:
        """A step for each turn, without end. Under "allow", only for those that have a batch."""
        plan, exhausted = self._plan, False
        looks_ahead = policy.looks_ahead and self._uneven == "drop" and plan.passes is not None
        for turn in itertools.count(self._next_turn, self._world_size):
            if plan.schedule.resize_points and plan.schedule.consumed(turn):
                continue
            index, number = divmod(turn, plan.schedule.streams)
            step = self._spread(turn, policy) if self._dispatcher.mode.splits else self._streams[number].take(index)
            self._positions[number] = step.position
            if step.ended:
                exhausted = exhausted or self._all_ended()
                if self._uneven == "allow" and exhausted:
                    return
                if self._uneven == "allow":
                    continue
                if not self._streams[number].had_rows:
                    raise no_samples([number], plan)
            self._next_turn = turn + self._world_size
            step.turn, step.next_turn, step.positions = turn, self._next_turn, dict(self._positions)
            step.exhausted, step.longest = exhausted, self._longest
            self._add_outlook(step, looks_ahead=looks_ahead)
            if not step.ended:
                self._dispatcher.start_join(step)
            yield step

    def _spread(self, turn: int, policy: StepPolicy) -> Step:
        """Every rank says how long its streams are before any asks, so none waits for one that waits."""

        def any_has(batches: int) -> bool:
            """A yes is kept, also in states. Rows were held back on it, though it may have rested on an estimate."""
            if batches > self._longest and policy.any_has(batches):
                self._longest = batches
            return batches <= self._longest

        index, number = divmod(turn, self._plan.schedule.streams)
        most = max(self._look_ahead(turn), self._longest)
        policy.note(most, final=all(stream.ended for stream in self._streams.values()))
        step: Step = self._streams[number].take(index, any_has)
        return step

    def _look_ahead(self, turn: int) -> int:
        """The most batches that one of the streams has, of those that the step's last rank may ask about."""
        needed = (turn - self._rank + self._world_size - 1) // self._plan.schedule.streams + LOOK_AHEAD
        most: int = max(stream.look_ahead(needed) for stream in self._streams.values())
        return most

    def _next_may_wait(self) -> bool:
        """Whether the next step may need the word of ranks that wait for this one to deliver the steps before it."""
        if not self._dispatcher.mode.splits:
            return False
        self._look_ahead(self._next_turn)
        return any(stream.ended for stream in self._streams.values())

    def _add_outlook(self, step: Step, *, looks_ahead: bool) -> None:
        streams, turn_of_rank_0 = self._plan.schedule.streams, step.turn - self._rank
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
            self._dispatcher.error_policy.conclude()
        return not going_on

    def _joined_ahead(self, steps: Iterator[Step]) -> Iterator[Step]:
        """Go on to later steps while workers join these ones' batches. An error never overtakes a batch."""
        waiting: deque[Step] = deque()
        limits = self._dispatcher.limits

        def at_a_worker(step: Step) -> bool:
            return step.sent and step.reply is None and limits.workers > 0

        try:
            for step in steps:
                waiting.append(step)
                while waiting and (
                    len(waiting) >= limits.messages or not at_a_worker(waiting[0]) or self._next_may_wait()
                ):
                    yield waiting.popleft()
        except LoaderError:
            yield from waiting
            raise
        yield from waiting

    def _count_dropped(self, rest: Iterator[Step]) -> None:
        """Count what "drop" leaves after the last step."""
        if self._uneven != "drop":
            return
        if self.stopped_early:
            problem = 'Another rank left its loop, which under uneven="drop" ends the epoch for all.'
            if self._plan.passes is None:
                raise LoaderError(problem)
            warnings.warn(f"{problem} The rest is counted in stats().dropped.", RuntimeWarning, stacklevel=2)
        for step in rest if self._plan.passes else ():
            self._tally.counts["dropped"] += step.size - step.padding
            if step.exhausted:
                break

    @contextmanager
    def _step_policy(self) -> Iterator[StepPolicy]:
        """Counts settle the number of steps if they are exact. Otherwise the ranks agree, if they can talk."""
        plan, options, uneven, world_size = self._plan, self._options, self._uneven, self._world_size
        if uneven == "allow" or options.batches == 0:
            yield StepPolicy(uneven)
            return
        counted = self._counted()
        # What is excluded only shortens a stream, which padding makes up for.
        counts_hold = (self._start.replayable or self._start.dealt) and (uneven != "drop" or not plan.exclude)
        settled = counted if options.mode.exact and not plan.filters and counts_hold else None
        group = find_group(options.group)
        if world_size > 1 and group is not None and group.size() >= world_size:
            agreement = agreement_in(group, self._rank, world_size, plan.access.timeout, self.token.check)
            try:
                with self._tally.timing("ranks"):
                    agreement.meet(common_to_ranks(options, plan, self._start, world_size, counted=bool(settled)))
                yield settled or (AgreedDropping if uneven == "drop" else AgreedPadding)(agreement)
            except BaseException as error:
                agreement.leave(GeneratorExit() if isinstance(error, Cancelled) else error)
                raise
            agreement.leave(None)
        elif world_size == 1 or plan.passes is None:
            yield settled or StepPolicy(uneven)
        elif counted:
            yield counted
        else:
            raise LoaderError(
                f"uneven={uneven!r} on {world_size} ranks needs a process group, or a manifest and no batching. "
                'Call torch.distributed.init_process_group() first, or pass uneven="allow".'
            )

    def _counted(self) -> Counted | None:
        counts = Counts.of(self._plan, self._options.mode, self._start)
        if counts is None:
            return None
        if empty := counts.empty_streams():
            raise no_samples(empty, self._plan)
        steps = counts.steps(self._uneven, self._next_turn - self._rank, self._rank, self._world_size)
        return Counted(self._uneven, self._next_turn + steps * self._world_size, counts.most_batches())
