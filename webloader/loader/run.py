"""What lies behind a loader: which epoch comes next, where its loop is, and its workers."""

from __future__ import annotations

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from ..batching.records import Step
from ..common import Guarded, announce_first_use
from ..common.meter import Traffic, total
from ..engine.counting import length, with_counted_step
from ..engine.epoch import Epoch
from ..engine.options import Options, setup_of, with_saved_members, with_saved_weights
from ..engine.stats import Stats, Tally, WorkerFigures
from ..engine.workers import Cancelled, WorkerGroup, local_processes
from ..errors import LoaderError, StateError
from ..legacy.states import migrated
from ..order.plan import Plan
from ..ranks.agreement import be_reachable, gathered
from ..ranks.discovery import check_is_alone, find_group, find_rank
from ..sources.indexes import indexed, weighed_by_size
from ..sources.plan import SourcePlan
from ..state import formats
from ..state.compatibility import check_indexes
from ..state.positions import EpochPosition
from ..state.resume import Resuming, must_start_afresh, resume, resume_unrewound
from .choices import (
    caught_up,
    warn_after_epoch,
    warn_before_epoch,
    warn_of_a_thread,
    with_saved_shuffle,
    with_settled_shuffle,
)
from .delivery import Delivery, Iteration, LoopPosition

_MOST_AHEAD = 64  # batches that a rank may have taken beyond one that saves, as it accumulates gradients


class Run:
    """The trainers' adapters use it too, so its names are open to this package but not to users."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._sources = options.plan.sources  # with their indexes, once those are needed
        self._workers: WorkerGroup | None = None
        self._iteration: weakref.ref[Iteration] | None = None
        self._next = EpochPosition()  # where the next iteration starts
        self._goes_on = False  # whether it starts where the loop is instead, so that of `_next` only the epoch counts
        self._last_epoch: Epoch | None = None
        self._epoch_named = False  # whether set_epoch() has chosen the epoch of `_next`
        self.delivery = Delivery(self._next)  # where the loop is
        self.in_use: LoopPosition | None = None  # set by a trainer that has taken batches ahead of the one it works on
        self._ranks: tuple[int, int] | None = None  # for which those positions hold
        self.trainer_ranks: tuple[int, int] | None = None  # the data-parallel rank and size, if a trainer says
        # The options and the sources that were last asked about, and their setup.
        self._setup: tuple[object, object, dict[str, Any]] = None, None, {}
        self._tally = Tally()
        self._weighed_by_size = False  # whether a finite mix's weights follow from its sizes, and not from a state
        self._takes_seed = False  # from a trainer
        self._home_thread = threading.get_ident()
        self._recent: deque[LoopPosition] = deque(maxlen=_MOST_AHEAD)

        announce_first_use()
        self._be_reachable()
        if options.rank is not None and options.world_size is not None:
            self.find_rank()
        for table_join in (table_join for source in self._sources for table_join in source.table_joins):
            weakref.finalize(self, table_join.forget)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        announce_first_use()  # a trainer that spawns its ranks sends each a copy

    def __getstate__(self) -> dict[str, Any]:
        return {
            **self.__dict__,
            "_workers": None,
            "_iteration": None,
            "_last_epoch": None,
            "_recent": deque(maxlen=_MOST_AHEAD),
            "_tally": replace(self._tally, earlier_traffic=Traffic()),
        }

    @property
    def loop_position(self) -> LoopPosition:
        """At the batch that the training code is working on."""
        return self.in_use or self.delivery.position

    @property
    def at_last_batch(self) -> bool:
        """Whether the latest batch taken is known to end the iteration."""
        return self.delivery.position.last or self.delivery.position.start.finished

    def find_rank(self) -> tuple[int, int]:
        options = self.options
        if self.trainer_ranks and not options.names_ranks:
            return self.trainer_ranks
        return find_rank(options.rank, options.world_size, options.group)

    def length(self) -> int:
        options = self.options
        if options.plan.passes is None and options.batches is not None:
            return options.batches
        rank, world_size = self.find_rank()
        sources = self._sources if self._sources[0].index is not None else self._settle_and_index()  # it is asked often
        plan = self.options.plan_for(EpochPosition(streams=self._next.streams), sources, world_size)
        return length(self.options, plan, rank, world_size)

    def take_seed(self, seed: int) -> None:
        """A trainer's, unless the loader was given one."""
        if "seed" in self.options.left_open:
            self.options, self._takes_seed = replace(self.options, plan=replace(self.options.plan, seed=seed)), True

    def pad_by_default(self) -> None:
        if "uneven" in self.options.left_open:
            self.options = replace(self.options, uneven="pad")

    def set_epoch(self, epoch: int) -> None:
        if epoch != self._next.epoch:
            self._next = self._after(self._next, epoch)
        if not self._goes_on:
            self.delivery = Delivery(self._next)
        self._epoch_named = True

    def save(self) -> dict[str, Any]:
        self.delivery.check_position()
        return self._encoded(self.loop_position.in_epoch)

    def save_all(self, own: dict[str, Any] | None = None) -> list[dict[str, Any]]:
        """Every process's state. If the others do not call this too, it waits until they are stuck, and asks them."""
        own = own or self.save()
        question = [self._name(), own["epoch"], own["step"]]
        states = gathered(find_group(None), own, question, self.options.plan.access.timeout)
        position = self.loop_position.in_epoch
        needs_all = self.options.streams_by_ranks or not position.replayable
        if None in states and needs_all and position.begun and not position.finished:
            raise StateError("Here no rank's state follows from another's, so every rank must take part in saving.")
        return [own] if None in states else states

    def _be_reachable(self) -> None:
        """Ranks agree in the loader's group, and save in the default one."""
        for group in self.options.group, find_group(None):
            be_reachable(group, self._saved_at)

    def _name(self) -> str:
        """The same on all ranks, and seldom that of another loader."""
        setup = self._setup_of(self._sources)
        return formats.digest([setup.get(name) for name in ("shards", "sources", "shuffle", "epochs", "fields")])

    def _saved_at(self, question: list[Any]) -> dict[str, Any] | None:
        """For a rank that saves alone. This one may have taken a few more batches meanwhile."""
        if self._ranks is None or self.delivery.drifted or question[0] != self._name():
            return None
        positions = (own.in_epoch for own in (self.delivery.position, *reversed(self._recent)))
        return next((self._encoded(own) for own in positions if [own.epoch, own.step] == question[1:]), None)

    def _encoded(self, position: EpochPosition) -> dict[str, Any]:
        rank, world_size = self._ranks or self.find_rank()
        position = replace(position, streams=self.options.streams_for(position, world_size))
        return formats.encode(formats.State(self._setup_of(self._sources), rank, world_size, position))

    def alone(self, **changes: Any) -> Run:
        """Another run of the same data, from its start and in this process, as if there were one rank."""
        own = {"rank": 0, "world_size": 1, "group": None, "streams": None, "processes": 0}
        return Run(replace(self.options, **own | changes))  # type: ignore[arg-type]

    def load(self, documents: Mapping[str, Any] | Sequence[Mapping[str, Any]], *, ended: bool = False) -> None:
        """`ended` says that a trainer has ended the states' epoch, though the loader may have had more."""
        before = self.options, self._sources
        several = formats.verified(documents)
        if all(document["version"] == formats.VERSION for document in several):
            states = list(map(formats.decode, several))
        else:
            states = migrated(several, self.options.plan.sources)
        try:
            self._load(states, ended)
        except BaseException:
            self.options, self._sources = before
            raise

    def _load(self, states: list[formats.State], ended: bool) -> None:
        _, world_size = ranks = self.find_rank()
        if ended:
            states = [state._replace(position=replace(state.position, finished=True)) for state in states]
        self._take_choices_of(states[0])
        sources, options = self._settle_and_index(), self.options
        by_size = self._weighed_by_size
        if "weights" in options.left_open:
            goes_on = options.goes_on_from(states[0].position) or not all(s.position.finished for s in states)
            saved = with_saved_weights(sources, states[0]) if goes_on and states[0].position.begun else None
            sources, by_size = saved or self._weighed_sources(), not saved
        sources = with_saved_members(sources, states[0])
        streams = None if options.plan.seekable else options.streams
        totals = {source.name: len(source.index) for source in sources if source.index is not None}
        loader = Resuming(
            self._setup_of(sources), *ranks, streams, options.streams_by_ranks, totals, options.mode.sorts
        )
        position = _resumed(options, states, loader)
        position = with_counted_step(options, options.plan_for(position, sources, world_size), position, *ranks)
        self._end_iteration()
        self._sources, self._ranks, self._last_epoch = sources, ranks, None
        self._weighed_by_size = by_size
        self._next, self.delivery = position, Delivery(position)
        self._goes_on = self._epoch_named = False

    def _take_choices_of(self, state: formats.State) -> None:
        """What the user left to us stays as it was when the state was saved."""
        if self._takes_seed and isinstance(seed := state.setup.get("seed"), int):
            self.take_seed(seed)
        if "shuffle" in self.options.left_open:
            self.options = with_saved_shuffle(self.options, state.setup.get("shuffle"))

    def stats(self) -> Stats:
        workers, names = self._workers, [source.name for source in self._sources]
        return self._tally.report(workers.figures() if workers else WorkerFigures(), self._traffic(), names)

    def close(self) -> None:
        if self._workers is not None:
            self._workers.close()
        self._end_iteration()
        self._last_epoch = None

    def plan(self, position: EpochPosition, world_size: int) -> Plan:
        before, sources = self._sources, self._settle_and_index()
        if position.begun and sources is not before:
            try:
                check_indexes(setup_of(self.options, before), self._setup_of(sources))
            except StateError:
                self._sources = before
                raise
        if "weights" in self.options.left_open and not self._weighed_by_size and not position.begun:
            sources = self._sources = self._weighed_sources()
            self._weighed_by_size = True
        return self.options.plan_for(position, sources, world_size)

    def iteration(self, check_caller: Callable[..., None]) -> Iteration:
        """Nothing happens until its first batch is asked for. Then it ends the iteration before it."""

        def iterate() -> Generator[Any, None, None]:
            options = self.options
            varies = options.plan.shuffles or options.may_go_on or any(options.recipe.functions())
            check_caller(repeats_in_a_copy=varies and not self._epoch_named)
            outer = self._iteration and self._iteration()
            if outer and not self.delivery.position.last:
                outer.displaced = True
            self._end_iteration()
            self._iteration = this
            yield from self._next_epoch()

        iteration = Iteration(iterate())
        this = weakref.ref(iteration)
        return iteration

    def _traffic(self) -> Traffic:
        return total(
            [self.options.plan.access.meter.read(), self._workers.meters.read() if self._workers else Traffic()]
        )

    def _setup_of(self, sources: tuple[SourcePlan, ...]) -> dict[str, Any]:
        if self._setup[0] is not self.options or self._setup[1] is not sources:
            self._setup = self.options, sources, setup_of(self.options, sources)
        return self._setup[2]

    def _after(self, position: EpochPosition, epoch: int) -> EpochPosition:
        """The start of the epoch that follows a position."""
        if self._ranks is None or not self.options.goes_on_from(position):
            return EpochPosition(epoch, position.streams)
        return position.continued(epoch, self._ranks[0])

    def _settle_and_index(self) -> tuple[SourcePlan, ...]:
        """Choose what `shuffle=True` means here, and return the sources, with indexes if that needs them."""
        if "shuffle" in self.options.left_open:
            self.options = with_settled_shuffle(self.options, self._with_indexes)
        if not self.options.plan.shuffle.needs_index:
            if self._sources[0].index is not None:
                self._sources = self.options.plan.sources
            return self._sources
        return self._with_indexes()

    def _with_indexes(self) -> tuple[SourcePlan, ...]:
        plan, processes = self.options.plan, local_processes(self.options.processes)
        sources = tuple(
            indexed(own, plan.access, processes, raise_on_error=plan.raise_on_error) for own in self._sources
        )
        if any(new is not old for new, old in zip(sources, self._sources, strict=True)):
            self._sources = sources
        return self._sources

    def _weighed_sources(self) -> tuple[SourcePlan, ...]:
        return self._sources if self._weighed_by_size else weighed_by_size(self._sources, self.options.plan.access)

    def _end_iteration(self) -> None:
        if self._iteration is not None and (iteration := self._iteration()) is not None:
            iteration.close()  # if it is running, it will find that it has been cancelled

    def _next_epoch(self) -> Iterator[Any]:
        options, start, named = self.options, self._next, self._epoch_named
        if self._goes_on:
            start = self._after(self.delivery.position.in_epoch, start.epoch)
        elif start.finished and not named:
            start = self._after(start, start.epoch + 1)
        self._ranks = _, world_size = self._ranks_for(start)
        self._be_reachable()  # the group may be younger than the loader
        self._next, self._epoch_named = EpochPosition(start.epoch + 1, start.streams), False
        self._goes_on = options.may_go_on
        tally, delivery = self._tally, Delivery(start)
        self.delivery = delivery
        tally.reset(self._traffic())
        if start.finished:
            return
        plan = self.plan(start, world_size)
        if (later := caught_up(self.options, start, plan, *self._ranks)) is not start:
            start, plan = later, self.plan(later, world_size)
        options = self.options
        delivery.restart(replace(start, streams=plan.schedule.streams))
        warn_before_epoch(options, plan, world_size)
        yield from self._items(plan, start, self._ranks, delivery)
        if not delivery.position.last:
            return
        if start.maybe_finished and not tally.counts["batches"] and not named:
            yield from self._next_epoch()
        elif not delivery.drifted and not start.begun:
            warn_after_epoch(options, tally)

    def _ranks_for(self, start: EpochPosition) -> tuple[int, int]:
        options, ranks = self.options, self.find_rank()
        if start.begun and ranks != self._ranks:
            raise StateError(
                f"The state was loaded for (rank, world size) {self._ranks}, but now they are {ranks}. "
                "Load it after the process group has started."
            )
        if ranks[1] == 1 and not options.names_ranks:
            check_is_alone()
        return ranks

    def _steps(self, this: Epoch, options: Options, start: EpochPosition) -> Generator[Step, None, None]:
        """An iteration that went on from an earlier one runs into the next order, so that it has all its batches."""
        self._last_epoch = this if options.may_go_on else None
        yield from this.steps(options, start)
        step = start.step + this.steps_taken
        if start.order_epoch is None or not options.plan.passes or step >= (options.batches or 0) or this.stopped_early:
            return
        assert self._workers and self._ranks
        world_size = self._ranks[1]
        start = EpochPosition(
            start.epoch, start.streams, step, order_epoch=start.order_epoch + 1, first_turn=-step * world_size
        )
        plan = self.plan(start, world_size)
        self._last_epoch = this = Epoch(plan, self._ranks, self._workers, this.token, self._tally)
        order_start = replace(start, streams=plan.schedule.streams)
        with closing(this.steps(options, start)) as steps:
            for taken in steps:
                taken.order_start = order_start
                yield taken

    def _items(self, plan: Plan, start: EpochPosition, ranks: tuple[int, int], delivery: Delivery) -> Iterator[Any]:
        options = self.options
        if self._workers is None or self._workers.pid != os.getpid():
            self._workers = WorkerGroup(options.processes, options.queue_size, plan.access.timeout)
            weakref.finalize(self, self._workers.close)
        if start.order_epoch is not None and plan.passes:
            with suppress(TypeError):  # on more ranks than before, a whole order may have fewer steps than `batches`
                if (steps_in_all := length(options, plan, *ranks)) != options.batches:
                    options = replace(options, batches=steps_in_all)
        workers = self._workers
        # What the last iteration left open serves if its loop received every batch. Otherwise this is a resume.
        this = self._last_epoch
        if not (this and start.begun and this.open_at == start.turn and workers.can_go_on(this.token, self.options)):
            this = Epoch(plan, ranks, workers, workers.claim(), self._tally)
        token, epoch = this.token, self._steps(this, options, start)
        steps = Guarded(epoch if workers.size else warn_of_a_thread(epoch, options, self._home_thread))
        failure = None
        try:
            with suppress(Cancelled):
                yield from delivery.items(steps, options, token, self._tally, self._recent)
        except Exception as error:
            failure = LoaderError(f"{type(error).__name__}: {error}")  # for the other ranks to hear
            raise
        finally:
            if workers.pid == os.getpid() and not steps.close(failure):  # a stage runs it in a thread of its own
                workers.close(token)
                steps.close(failure, wait=True)


def _resumed(options: Options, states: list[formats.State], loader: Resuming) -> EpochPosition:
    if not options.goes_on_from(states[0].position):
        return resume(states, loader)
    try:
        return resume_unrewound(states, loader)
    except StateError:
        if options.rewind is not None or not must_start_afresh(states, loader):
            raise
    position = resume(states, loader)
    return EpochPosition(position.epoch, position.streams, position.step, position.finished)
