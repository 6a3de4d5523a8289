"""One iteration of one rank: from its streams' batches to the steps that the loop receives."""

from __future__ import annotations

import copy
import itertools
import time
import warnings
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from ..decode.sample import Name
from ..errors import LoaderError
from ..options import Options
from ..order.agreement import agreement_in
from ..order.batching import Buckets, Pack
from ..order.plan import Plan
from ..order.positions import EpochState, StreamState
from ..order.ranks import find_group
from ..stats import Tally
from .counting import Counts
from .decoding import DecodeJob
from .losses import ErrorPolicy
from .messages import Batch, Finish, pack_names, unpack_names
from .regroup import Group
from .steps import AgreedDropping, AgreedPadding, Counted, StepPolicy, Turn
from .streams import Engine, StreamBatches, no_samples
from .workers import Cancelled, CancelToken, WorkerGroup


class Step(NamedTuple):
    batch: Batch
    size: int  # rows that are not padding
    padding: int
    slot: int  # this rank's next
    places: Mapping[int, StreamState]


class Epoch:
    def __init__(
        self,
        options: Options,
        plan: Plan,
        start: EpochState,
        ranks: tuple[int, int],
        workers: WorkerGroup,
        token: CancelToken,
        tally: Tally,
    ) -> None:
        self._options, self._plan, self._start = options, plan, start
        self._workers, self._token, self._tally = workers, token, tally
        self._rank, self._world_size = ranks
        self._slot = self._rank if start.slot is None else start.slot
        self._uneven = options.uneven_for(plan.turns.streams, self._world_size)
        self._limit = None if options.batches is None else max(options.batches - start.step, 0)
        self._unbatched = plan.turns.batch_size is None and not plan.sorts
        self._streams: dict[int, StreamBatches] = {}
        self._named: tuple[bytes, list[Name]] = b"", []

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
        engine, tally = self._engine(), self._tally
        streams = self._streams = self._open_streams(engine)
        own = itertools.islice(self._turns(engine, streams, looks_ahead=policy.looks_ahead), self._limit)
        turns = policy.watch(self._finishing(engine, own))
        for turn in turns:
            asked = time.perf_counter()
            goes_on = policy.goes_on(turn)
            tally.ranks += time.perf_counter() - asked if self._world_size > 1 else 0
            if not goes_on:
                self._drop(policy, itertools.chain([turn], turns))
                break
            index, number = divmod(turn.slot, self._plan.turns.streams)
            group = turn.group or self._begun(engine, number, streams[number].padding(index))
            batch = self._made(engine, group)
            yield Step(batch, group.size - group.padding, group.padding, turn.slot + self._world_size, turn.places)

    def _engine(self) -> Engine:
        plan, options, pads = self._plan, self._options, self._uneven == "pad"
        _, sharers = plan.turns.sharing(self._world_size)
        job = DecodeJob(
            recipe=options.recipe,
            identity=(plan.seed, plan.epoch),
            batch_size=plan.turns.batch_size,
            pack=plan.batching if isinstance(plan.batching, Pack) else None,
            exact=plan.exact,
            sorts=plan.sorts,
            replaces=plan.errors == "replace",
            fills=pads and isinstance(plan.batching, Buckets),
            mixed=bool(plan.sources[0].name),
            in_worker=self._workers.size > 0,
        )
        dispatcher = self._workers.begin(self._token, plan, job, options.functions())
        policy = ErrorPolicy(plan, options.max_errors, self._tally, fresh=self._start.slot is None, shared=sharers > 1)
        until = partial(self._workers.until, self._token, dispatcher)
        return Engine(plan, dispatcher, until, policy, self._tally, options.warn_once, pads)

    def _open_streams(self, engine: Engine) -> dict[int, StreamBatches]:
        turns, streams = self._plan.turns, {}
        count, stride = turns.sharing(self._world_size)
        for slot in range(self._slot, self._slot + count * self._world_size, self._world_size):
            number = slot % turns.streams
            state = self._start.places.get(number, StreamState())
            streams[number] = StreamBatches(engine, number, state, turns.first_open(number, slot, stride), stride)
        return streams

    def _turns(self, engine: Engine, streams: dict[int, StreamBatches], *, looks_ahead: bool) -> Iterator[Turn]:
        """Under "allow", only those that have a batch."""
        turns, uneven, every = self._plan.turns, self._uneven, list(streams.values())
        places, exhausted = dict(self._start.places), False
        for slot in itertools.count(self._slot, self._world_size):
            if turns.stops and turns.passed(slot):
                continue
            index, number = divmod(slot, turns.streams)
            group = (stream := streams[number]).take(index)
            places[number] = stream.state
            if group is None and not exhausted:
                exhausted = sum(other.looks_ahead() for other in every) == 0  # each then knows what it has
                if exhausted:
                    engine.policy.conclude()
            if group is None and uneven == "allow":
                if exhausted:
                    return
                continue
            if group is None and not stream.had_rows:
                raise no_samples([number], self._plan)
            first, complete = slot - self._rank, group is not None
            if uneven == "drop" and looks_ahead and self._plan.passes is not None:
                needed = (first + self._world_size - 1) // turns.streams + 1
                complete = complete and all(other.reaches(needed) for other in every)
            most = index + 1 if group else max(other.known for other in every)
            group = group and self._begun(engine, number, group)
            yield Turn(slot, group, dict(places), first // turns.streams + 1, most, complete, exhausted)

    def _begun(self, engine: Engine, stream: int, group: Group) -> Group:
        """Have a worker make the batch, unless it is made."""
        parts = [*group.parts, *group.fillers]
        if group.batch is None and self._unbatched:
            ((task, row, _),) = parts
            if self._named[0] is not task.names:
                self._named = task.names, unpack_names(task.names)
            layout, key = self._named[1][row]
            item = copy.deepcopy(task.parcel[row]) if group.fillers else task.parcel[row]
            group.batch = Batch(
                item, pack_names([layout], [key]), {layout.source: 1} if layout.source and not group.padding else {}
            )
        elif group.batch is None:
            packed = [part.packed() for part in parts]
            group.work = engine.dispatcher.finish(Finish(stream, group.index, packed, len(group.parts)))
        group.parts, group.fillers = [], []
        return group

    def _finishing(self, engine: Engine, turns: Iterator[Turn]) -> Iterator[Turn]:
        """Go on to later turns while workers make these ones' batches. An error never overtakes a batch."""
        waiting: deque[Turn] = deque()

        def made(turn: Turn) -> bool:
            return not (turn.group and turn.group.work) or turn.group.work.reply is not None or not self._workers.size

        try:
            for turn in turns:
                waiting.append(turn)
                while waiting and (len(waiting) >= engine.dispatcher.limit or made(waiting[0])):
                    yield waiting.popleft()
        except LoaderError:
            yield from waiting
            raise
        yield from waiting

    def _made(self, engine: Engine, group: Group) -> Batch:
        if (work := group.work) is None:
            assert group.batch is not None
            return group.batch
        asked = time.perf_counter()
        engine.until(lambda: work.reply is not None, None)
        batch = Batch(*work.get())
        self._tally.wait += time.perf_counter() - asked
        self._tally.decode += batch.seconds
        return batch

    def _drop(self, policy: StepPolicy, turns: Iterator[Turn]) -> None:
        """Count what is left after the last step."""
        if self._uneven == "drop" and policy.stopped_early():
            problem = 'Another rank left its loop, which under uneven="drop" ends the epoch for all.'
            if self._plan.passes is None:
                raise LoaderError(problem)
            warnings.warn(f"{problem} The rest is counted in stats().dropped.", RuntimeWarning, stacklevel=2)
        for turn in turns if self._uneven == "drop" and self._plan.passes else ():
            self._tally.dropped += turn.group.size - turn.group.padding if turn.group else 0
            if turn.exhausted:
                break

    @contextmanager
    def _step_policy(self) -> Iterator[StepPolicy]:
        plan, uneven, world_size = self._plan, self._uneven, self._world_size
        if uneven == "allow" or self._options.batches == 0:
            yield StepPolicy(uneven)
            return
        counted = None
        # After a change of the mix, the slots that were consumed may hold samples that the counts do not.
        if not self._start.retired and (counts := Counts.of(plan)):
            if empty := counts.empty_streams():
                raise no_samples(empty, plan)
            steps = counts.steps(uneven, self._slot - self._rank, self._rank, world_size)
            counted = Counted(uneven, self._slot + steps * world_size)
        settled = counted if plan.exact and not plan.filters and self._start.replayable else None
        group = find_group(self._options.group)
        if world_size > 1 and group is not None and group.size() >= world_size:
            agreement = agreement_in(group, self._rank, world_size, plan.access.timeout, self._token.check)
            try:
                asked = time.perf_counter()
                agreement.meet(self._common(settled is not None))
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

    def _common(self, counted: bool) -> dict[str, object]:
        """What all ranks must have alike. With streams of their own they may differ in much, if they deal alike."""
        plan, setup = self._plan, self._options.setup_with(self._plan.sources)
        names = ["shards", "counts", "sources", "epochs", "uneven", "shardshuffle", *["seed"] * plan.shardshuffle]
        names += ["batch_size", "partial_batches"] * counted
        if plan.turns.streams != self._world_size or plan.permutes:
            names = list(setup)
        place = {"epoch": plan.epoch, "step": self._start.step, "batches": self._options.batches}
        more = {"streams": plan.turns.streams, "rules": plan.version, "counted": counted}
        return {**place, **{name: setup.get(name) for name in names}, **more}
