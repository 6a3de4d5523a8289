"""One iteration of one rank: from results to the steps that the loop receives."""

from __future__ import annotations

import copy
import itertools
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from ..decode.recipe import Name
from ..errors import LoaderError
from ..options import Options
from ..order.ranks import Agreement, can_agree, no_samples
from ..order.seeds import seeded
from ..order.state import Place, Progress
from ..stats import Tally
from .crew import Crew, Run, Stopped
from .flow import Result
from .jobs import DecodeJob
from .losses import police
from .pacing import Agreed, Counted, Pacing
from .regroup import Group, regroup


class Step(NamedTuple):
    item: Any
    size: int  # rows that are not padding
    padding: int
    place: Place


class Epoch:
    def __init__(
        self,
        options: Options,
        crew: Crew,
        run: Run,
        start: Progress,
        rank: int,
        world_size: int,
        tally: Tally,
    ) -> None:
        self._options, self._crew, self._run, self._start, self._tally = options, crew, run, start, tally
        self._plan = replace(options.plan, epoch=start.epoch, rank=rank, world_size=world_size)
        self._recipe = options.recipe
        self._size = options.recipe.batch_size or 1
        self._identity = (self._plan.seed, start.epoch, rank)
        self._uneven = options.uneven if world_size > 1 else "allow"
        self._random = bool(self._recipe.collate or self._recipe.batch_transforms)

    def steps(self) -> Generator[Step, None, None]:
        finished = False
        try:
            with self._pacing() as pacing:
                yield from self._paced(pacing)
            finished = True
        finally:
            self._crew.release(self._run, finished=finished)

    def _paced(self, pacing: Pacing) -> Iterator[Step]:
        place = self._start.place or self._place_of_step()
        groups = pacing.watch(self._groups(place, pacing), self._start.step)
        for step in itertools.count(self._start.step):
            group = next(groups, None)
            if not pacing.goes_on(step, group is not None):
                break
            group = group or Group(0, None, [], (), place)
            place = group.place
            padding = 0 if self._uneven == "allow" else self._size - group.size
            yield Step(self._item(group, padding, step), group.size, padding, place)
        if group is not None and pacing.drains:
            rest = sum(other.size for other in groups) if self._plan.passes else 0
            self._tally.dropped += group.size + rest

    def _place_of_step(self) -> Place:
        """Fast-forward. When each sample is one row the reader does it alone, with nothing decoded."""
        rows = self._start.step * self._size
        task, consumed = divmod(rows, self._plan.task_size) if self._recipe.exact else (0, rows)
        return Place(task=task, consumed=consumed)

    def _groups(self, place: Place, pacing: Pacing) -> Iterator[Group]:
        options, plan = self._options, self._plan
        results = self._timed(self._crew.results(self._run, plan, DecodeJob(self._recipe, self._identity), place))
        results = police(results, plan, options.max_errors, self._tally.skipped, fresh=self._start.step == 0)
        groups = regroup(results, self._size, place.consumed, skip=plan.skip)
        limit = None if options.batches is None else max(options.batches - self._start.step, 0)
        for group in itertools.islice(groups, limit):
            if group.size == self._size or (options.partial_batches and self._uneven != "drop"):
                yield group
            else:
                self._tally.dropped += group.size
                pacing.saw_rows()

    def _timed(self, results: Iterator[Result]) -> Iterator[Result]:
        tally, asked = self._tally, time.perf_counter()
        for result in results:
            tally.wait += time.perf_counter() - asked
            tally.read += result.read_seconds
            tally.decode += result.chunk.seconds
            yield result
            asked = time.perf_counter()

    def _item(self, group: Group, padding: int, step: int) -> Any:
        recipe = self._recipe
        if group.rows is None:
            if recipe.exact:
                return group.batch
            work = partial(recipe.transformed, group.batch, group.names)
        else:
            rows, names = group.rows, group.names
            if padding:
                rows = rows + [copy.deepcopy(row) for row in self._filler[0][:padding]]
                names = [*names, *self._filler[1][:padding]]
            if recipe.batch_size is None:
                return rows[0]
            work = partial(recipe.finish, rows, names)
        return seeded((*self._identity, "step", step), work) if self._random else work()

    @cached_property
    def _filler(self) -> tuple[list[Any], list[Name]]:
        """Rows to pad with: this rank's first in stored order. Unlike its last, a resume can get them too."""
        plan = replace(self._plan, shuffle=0, skip=True, verbose=False)
        job = DecodeJob(replace(self._recipe, batch_size=None, skip=True), (*self._identity, "padding"))
        group = next(regroup(self._crew.results(self._run, plan, job, Place()), self._size, 0, skip=True), None)
        if group is None or group.rows is None:
            raise no_samples([plan.rank])
        laps = -(-self._size // group.size)
        return group.rows * laps, list(group.names) * laps

    @contextmanager
    def _pacing(self) -> Iterator[Pacing]:
        plan, options, pad = self._plan, self._options, self._uneven == "pad"
        if self._uneven == "allow" or options.batches == 0:
            yield Pacing()
            return
        if plan.shards.counts is not None and (total := sum(plan.shards.counts)) < plan.world_size:
            raise no_samples(list(range(total, min(plan.world_size, total + 4))))
        steps = options.counted_steps(plan.rank, plan.world_size)
        if can_agree(plan.world_size):
            with self._agreement() as agreement:
                settled = steps is not None and self._recipe.exact
                yield Counted(steps or 0, pad=pad) if settled else Agreed(agreement, pad=pad)
        elif steps is not None:
            yield Counted(steps, pad=pad)
        elif plan.passes is None:
            yield Pacing()
        else:
            raise LoaderError(
                f"uneven={self._uneven!r} on {plan.world_size} ranks needs a manifest or a process group. "
                'Call torch.distributed.init_process_group() first, or pass uneven="allow".'
            )

    @contextmanager
    def _agreement(self) -> Iterator[Agreement]:
        plan = self._plan
        agreement = Agreement(plan.rank, plan.world_size, plan.access.timeout, self._run.check)
        place = {"epoch": plan.epoch, "step": self._start.step, "batches": self._options.batches}
        # Ranks may draw other crops or have other memory, as long as they deal the shards alike.
        shared = ["shards", "counts", "epochs", "uneven", "shardshuffle", *["seed"] * plan.shardshuffle]
        try:
            agreement.meet({**place, **{name: self._options.setup[name] for name in shared}})
            yield agreement
        except BaseException as error:
            agreement.leave(GeneratorExit() if isinstance(error, Stopped) else error)
            raise
        agreement.leave(None)
