"""One iteration of one rank: from its streams' batches to the steps that the loop receives."""

from __future__ import annotations

import itertools
import time
import warnings
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from ..batching.records import Step
from ..errors import LoaderError
from ..order.plan import Plan
from ..ranks.agreement import agreement_in
from ..ranks.discovery import find_group
from ..ranks.step_policies import AgreedDropping, AgreedPadding, Counted, StepPolicy
from ..state.positions import EpochPosition, StreamPosition
from .counting import Counts
from .error_policy import ErrorPolicy
from .options import Options
from .setup import common_to_ranks
from .stats import Tally
from .streams import Engine, StreamSteps, no_samples
from .workers import Cancelled, CancelToken, WorkerGroup


class Epoch:
    def __init__(
        self,
        options: Options,
        plan: Plan,
        start: EpochPosition,
        ranks: tuple[int, int],
        workers: WorkerGroup,
        token: CancelToken,
        tally: Tally,
    ) -> None:
        self._options, self._plan, self._start = options, plan, start
        self._workers, self._token, self._tally = workers, token, tally
        self._rank, self._world_size = ranks
        self._first_turn = self._rank if start.turn is None else start.turn
        self._uneven = options.uneven_for(plan.schedule.streams, self._world_size)
        self._limit = None if options.batches is None else max(options.batches - start.step, 0)
        self._streams: dict[int, StreamSteps] = {}

    def steps(self) -> Generator[Step, None, None]:
        finished = False
        try:
            with self._step_policy() as policy:
                yield from self._steps(policy)
            finished = True
        finally:
            for stream in self._streams.values():
                stream.close()
            self._workers.release(self._token, finished=finished)

    def _steps(self, policy: StepPolicy) -> Iterator[Step]:
        if self._limit == 0:
            return
        engine = self._engine()
        self._open_streams(engine)
        own = itertools.islice(self._own_turns(engine, looks_ahead=policy.looks_ahead), self._limit)
        steps = policy.watch(self._joined_ahead(engine, own))
        for step in steps:
            asked = time.perf_counter()
            goes_on = policy.goes_on(step)
            if self._world_size > 1:
                self._tally.ranks += time.perf_counter() - asked
            if not goes_on:
                self._count_dropped(policy, itertools.chain([step], steps))
                break
            if step.ended:
                self._streams[step.stream].fill_with_padding(step)
                engine.start_join(step)
            engine.wait_for_join(step)
            yield step

    def _engine(self) -> Engine:
        plan, options = self._plan, self._options
        mode = replace(options.mode, pads=self._uneven == "pad")
        dispatcher = self._workers.begin(self._token, options, plan, mode)
        shares_streams = plan.schedule.ranks_per_stream(self._world_size) > 1
        sees_all = not self._start.begun and not shares_streams
        error_policy = ErrorPolicy(plan, options.max_errors, self._tally, sees_all=sees_all)
        work_until = partial(self._workers.until, self._token, dispatcher)
        return Engine(plan, mode, dispatcher, work_until, error_policy, self._tally, options.warn_once)

    def _open_streams(self, engine: Engine) -> None:
        schedule = self._plan.schedule
        stride = schedule.ranks_per_stream(self._world_size)
        for number, turn in schedule.streams_of(self._first_turn, self._world_size).items():
            position = self._start.positions.get(number, StreamPosition())
            first = schedule.first_unconsumed(number, turn, stride)
            self._streams[number] = StreamSteps(engine, number, position, first, stride)

    def _own_turns(self, engine: Engine, *, looks_ahead: bool) -> Iterator[Step]:
        """A step for each of this rank's turns, without end. Under "allow", only for those that have a batch."""
        schedule, streams = self._plan.schedule, list(self._streams.values())
        looks_ahead = looks_ahead and self._uneven == "drop" and self._plan.passes is not None
        positions, exhausted = dict(self._start.positions), False
        for turn in itertools.count(self._first_turn, self._world_size):
            if schedule.resize_points and schedule.consumed(turn):
                continue
            index, number = divmod(turn, schedule.streams)
            step = self._streams[number].take(index)
            positions[number] = step.position
            if step.ended:
                exhausted = exhausted or self._all_ended(engine)
                if self._uneven == "allow" and exhausted:
                    return
                if self._uneven == "allow":
                    continue
                if not self._streams[number].had_rows:
                    raise no_samples([number], self._plan)

            turn_of_rank_0 = turn - self._rank
            step.turn, step.next_turn, step.positions = turn, turn + self._world_size, dict(positions)
            step.needs = turn_of_rank_0 // schedule.streams + 1
            step.complete, step.exhausted = not step.ended, exhausted
            if looks_ahead and step.complete:
                needed_by_last_rank = (turn_of_rank_0 + self._world_size - 1) // schedule.streams + 1
                step.complete = all(stream.reaches(needed_by_last_rank) for stream in streams)
            if step.ended:
                step.most = max(stream.known for stream in streams)
            else:
                step.most = index + 1
                engine.start_join(step)
            yield step

    def _all_ended(self, engine: Engine) -> bool:
        """Every stream is asked, so that each then knows how many batches it has."""
        going_on = [stream for stream in self._streams.values() if stream.has_more()]
        if not going_on:
            engine.error_policy.conclude()
        return not going_on

    def _joined_ahead(self, engine: Engine, steps: Iterator[Step]) -> Iterator[Step]:
        """Go on to later steps while workers join these ones' batches. An error never overtakes a batch."""
        waiting: deque[Step] = deque()
        limits = engine.dispatcher.limits

        def at_a_worker(step: Step) -> bool:
            return step.sent and step.reply is None and limits.workers > 0

        try:
            for step in steps:
                waiting.append(step)
                while waiting and (len(waiting) >= limits.messages or not at_a_worker(waiting[0])):
                    yield waiting.popleft()
        except LoaderError:
            yield from waiting
            raise
        yield from waiting

    def _count_dropped(self, policy: StepPolicy, rest: Iterator[Step]) -> None:
        """Count what "drop" leaves after the last step."""
        if self._uneven != "drop":
            return
        if policy.stopped_early():
            problem = 'Another rank left its loop, which under uneven="drop" ends the epoch for all.'
            if self._plan.passes is None:
                raise LoaderError(problem)
            warnings.warn(f"{problem} The rest is counted in stats().dropped.", RuntimeWarning, stacklevel=2)
        for step in rest if self._plan.passes else ():
            self._tally.dropped += step.size - step.padding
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
        settled = counted if options.mode.exact and not plan.filters and self._start.replayable else None
        group = find_group(options.group)
        if world_size > 1 and group is not None and group.size() >= world_size:
            agreement = agreement_in(group, self._rank, world_size, plan.access.timeout, self._token.check)
            try:
                asked = time.perf_counter()
                agreement.meet(common_to_ranks(options, plan, self._start.step, world_size, counted=bool(settled)))
                self._tally.ranks += time.perf_counter() - asked
                yield settled or (AgreedPadding if uneven == "pad" else AgreedDropping)(agreement)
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
        counts = Counts.of(self._plan, self._options.mode)
        # After a change of the mix, the turns that were consumed may hold samples that the counts do not.
        if counts is None or self._start.retired:
            return None
        if empty := counts.empty_streams():
            raise no_samples(empty, self._plan)
        steps = counts.steps(self._uneven, self._first_turn - self._rank, self._rank, self._world_size)
        return Counted(self._uneven, self._first_turn + steps * self._world_size)
