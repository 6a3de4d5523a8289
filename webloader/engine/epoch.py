"""One iteration of one rank: from its streams' batches to the steps that the loop receives."""

from __future__ import annotations

import itertools
import warnings
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial

from ..batching.records import Outputs, Step
from ..errors import LoaderError
from ..order.plan import Plan
from ..ranks.agreement import agreement_in
from ..ranks.discovery import find_group
from ..ranks.step_policies import AgreedDropping, AgreedPadding, Counted, StepPolicy
from ..state.positions import EpochPosition
from .counting import counts_from
from .error_policy import ErrorPolicy
from .options import Options
from .setup import common_to_ranks
from .spreading import without_rows
from .stats import Tally
from .streams import Engine, no_samples
from .turns import RankTurns
from .workers import Cancelled, CancelToken, WorkerGroup


class Epoch:
    """If the next may go on from its end, it leaves its turns open. It may be given those of the one before."""

    def __init__(
        self,
        options: Options,
        plan: Plan,
        start: EpochPosition,
        ranks: tuple[int, int],
        workers: WorkerGroup,
        token: CancelToken,
        tally: Tally,
        open_turns: RankTurns | None,
    ) -> None:
        self.options, self._plan, self._start = options, plan, start
        self._workers, self.token, self._tally = workers, token, tally
        self._rank, self._world_size = ranks
        self._first_turn = self._rank if start.turn is None else start.turn
        self._uneven = options.uneven_for(plan.schedule.streams, self._world_size)
        self._limit = None if options.batches is None else max(options.batches - start.step, 0)
        self._turns = open_turns
        self.open_turns: RankTurns | None = None
        self.steps_taken = 0
        self.stopped_early = False  # because another rank left its loop

    def steps(self) -> Generator[Step, None, None]:
        finished = False
        try:
            with self._step_policy() as policy:
                yield from self._steps(policy)
            finished = True
        finally:
            turns, self._turns = self._turns, None
            if finished and self.options.may_go_on:
                self.open_turns = turns
            else:
                if turns:
                    turns.close()
                self._workers.release(self.token, finished=finished)

    def _steps(self, policy: StepPolicy) -> Iterator[Step]:
        if self._limit == 0:
            return
        if self._turns is None:
            self._turns = RankTurns(self._engine(), self._start, (self._rank, self._world_size), self._uneven)
        turns, engine = self._turns, self._turns.engine
        engine.error_policy.begin_iteration()
        own = itertools.islice(turns.steps(policy), self._limit)
        steps = policy.watch(self._joined_ahead(turns, own))
        for step in steps:
            with self._tally.timing("ranks") if self._world_size > 1 else nullcontext():
                goes_on = policy.goes_on(step)
            if not goes_on:
                self.stopped_early = policy.stopped_early()
                beyond_limit = turns.steps(policy) if self.options.may_go_on and not self.stopped_early else ()
                self._count_dropped(itertools.chain([step], steps, beyond_limit))
                break
            if step.ended:
                turns.fill_with_padding(step)
            engine.wait_for_join(step)
            if step.ended and self._uneven == "short":
                step.reply, step.size, step.padding = Outputs(item=without_rows(step.outputs.item)), 0, 0
            self.steps_taken += 1
            yield step
        engine.error_policy.end_iteration()

    def _engine(self) -> Engine:
        plan, options = self._plan, self.options
        pads = self._uneven == "pad" and options.mode.mixes_in_repeats
        # Short buckets come anywhere in a stream. A lone one pads none, as on one rank.
        pads = pads and not (options.mode.sorts and plan.schedule.streams == 1)
        mode = replace(options.mode, pads=pads, splits=options.spreads(plan))
        dispatcher = self._workers.begin(self.token, options, plan, mode)
        sharers = plan.schedule.ranks_per_stream(self._world_size)
        error_policy = ErrorPolicy(
            plan, options.max_errors, self._tally, fresh=not self._start.begun, sharers=sharers, mode=mode
        )
        work_until = partial(self._workers.until, self.token, dispatcher)
        return Engine(plan, mode, dispatcher, work_until, error_policy, self._tally, options.warn_once)

    def _joined_ahead(self, turns: RankTurns, steps: Iterator[Step]) -> Iterator[Step]:
        """Go on to later steps while workers join these ones' batches. An error never overtakes a batch."""
        waiting: deque[Step] = deque()
        limits = turns.engine.dispatcher.limits

        def at_a_worker(step: Step) -> bool:
            return step.sent and step.reply is None and limits.workers > 0

        try:
            for step in steps:
                waiting.append(step)
                while waiting and (
                    len(waiting) >= limits.messages or not at_a_worker(waiting[0]) or turns.next_may_wait()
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
            self._tally.dropped += step.size - step.padding
            if step.exhausted:
                break

    @contextmanager
    def _step_policy(self) -> Iterator[StepPolicy]:
        """Counts settle the number of steps if they are exact. Otherwise the ranks agree, if they can talk."""
        plan, options, uneven, world_size = self._plan, self.options, self._uneven, self._world_size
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
        counts = counts_from(self._start, self._plan, self.options.mode)
        if counts is None:
            return None
        if empty := counts.empty_streams():
            raise no_samples(empty, self._plan)
        steps = counts.steps(self._uneven, self._first_turn - self._rank, self._rank, self._world_size)
        return Counted(self._uneven, self._first_turn + steps * self._world_size, counts.most_batches())
