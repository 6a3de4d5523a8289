"""The decode workers' job: make a task's outputs, or join a step's batch. Each reply depends on the request alone."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeVar

from ..batching.mode import BatchingMode, WorkerContext
from ..batching.records import Outputs, Part, Step, Task
from ..decode import pipelines
from ..decode.collate import Allocate
from ..decode.columns import Mark
from ..decode.recipe import Recipe
from ..decode.rows import RowBuilder
from ..decode.sample import Members
from ..errors import LoaderError
from ..order.seeds import SeedKey, number, seeded, with_seeded_crops
from ..samples.table import Layout, Table
from ..storage.access import Access
from ..storage.files import OpenFiles
from ..workers.holdings import OwnGenerators, holdings_of
from ..workers.wire import unwrap

T = TypeVar("T")
ROWS_A_REQUEST = 1 << 32  # a worker's mark is a row, plus this for each request before that row's in the message

_DECODE, _JOIN = range(2)


def request_for(work: Task | Step) -> list[Any]:
    """In plain lists, which are the quickest to send."""
    if isinstance(work, Task):
        return [_DECODE, *work.for_worker()]
    return [_JOIN, work.stream, work.index, _plain(work.parts), _plain(work.padding_parts)]


def _plain(parts: list[Part]) -> list[list[Any]]:
    return [[start, stop, o.size, o.repeats, o.item, o.parcel, o.names] for o, start, stop in parts]


def _parts(plain: list[list[Any]]) -> list[Part]:
    return [Part(Outputs(*outputs), start, stop) for start, stop, *outputs in plain]


@dataclass
class DecodeJob:
    recipe: Recipe
    mode: BatchingMode
    identity: SeedKey  # the seed and the epoch
    is_mix: bool
    own_process: bool
    access: Access
    _generators: OwnGenerators | None = None

    def __call__(self, requests: list[list[Any]], allocate: Allocate, mark: Mark) -> list[Any]:
        """For each request its Outputs as a list, or an error."""
        replies: list[Any] = []
        for place, (kind, *request) in enumerate(requests):
            started = time.perf_counter()
            own_mark = partial(_mark_after, mark, place * ROWS_A_REQUEST) if place else mark
            worker = WorkerContext(
                self.mode, self.recipe, self._members, allocate, own_mark, self.is_mix, self.own_process
            )
            try:
                outputs = self._decode(Task(*request), worker) if kind == _DECODE else self._join(worker, *request)
                replies.append(list(outputs._replace(seconds=time.perf_counter() - started)))
            except LoaderError as error:
                replies.append(error)
        return replies

    def close(self) -> None:
        self._members.files.close()

    def _decode(self, task: Task, worker: WorkerContext) -> Outputs:
        table: Table = Table.from_buffers(unwrap(task.samples)) if self.own_process else task.samples
        task.size = len(table)
        self._members.files.check_again()
        identity: Any = (
            (task.stream, "padding", task.number) if task.is_padding else task.identity or (task.stream, task.number)
        )
        mark = _RepeatableMark(worker.mark)
        with self._members.fetching(table, mark.again) as fetch:
            if fetch:
                fetch.start()
                worker.mark = mark
                if not any(self.recipe.functions()):  # rows are decoded as they arrive, but columns need them all
                    fetch.finish()
            outputs = self._seeded(identity, partial(self._outputs, task, table, worker))
            is_ordinary = not (task.is_padding or task.crashing_rows or task.singly or outputs.errors)
            if self.recipe.pipeline and is_ordinary and pipelines.is_due(task.number):
                pipelines.check_independence(partial(self._trial, identity, table, worker.mark), len(table))
        return (
            self.mode.format.with_holes(outputs, self.recipe.exclude)
            if self.recipe.exclude and outputs.size
            else outputs
        )

    def _outputs(self, task: Task, table: Table, worker: WorkerContext) -> Outputs:
        builder = self._padding_builder if task.is_padding else self._builder
        stacks = self.mode.batched and not self.mode.format.packs and not task.is_padding
        allocate = worker.allocate if stacks else None
        made = builder.build(table, task.crashing_rows, worker.mark, allocate, singly=task.singly)
        worker.mark(-1)
        outputs = self.mode.format.make(made, task, worker) if made.rows else Outputs()
        lost_before = table.layouts.tolist().count(None) if table.faulty else 0
        good = len(table) - lost_before - len(task.crashing_rows) - len(made.errors)
        filtered = max(good - len(made.rows), 0) if self.recipe.pipeline else made.excused
        gave_rows = self._gave_rows(table, (layout for layout, _ in made.names))
        return outputs._replace(
            errors=made.errors, good=good, filtered=filtered + outputs.filtered, gave_rows=gave_rows
        )

    def _trial(self, identity: SeedKey, table: Table, mark: Mark, stretches: list[slice]) -> list[Any]:
        def run() -> list[Any]:
            return pipelines.fingerprints(out for rows in stretches for out in self._builder.piped(table, rows, mark))

        return self._seeded(identity, run)

    def _gave_rows(self, table: Table, rows: Iterable[Layout]) -> dict[str, bool] | None:
        if not self.is_mix:
            return None
        giving = {layout.source for layout in set(rows)}  # None is a row whose origin is unknown
        present = {layout.source for layout in set(table.layouts.tolist()) if layout}
        return {source: source in giving or None in giving for source in present}

    def _join(self, worker: WorkerContext, stream: int, index: int, parts: list[Any], padding: list[Any]) -> Outputs:
        join = partial(self.mode.format.join, _parts(parts), _parts(padding), worker)
        return self._seeded((stream, "step", index), join) if self.recipe.has_batch_functions else join()

    def _seeded(self, identity: SeedKey, work: Callable[[], T]) -> T:
        identity = *self.identity, *identity
        if self.recipe.only_crops:
            return with_seeded_crops(identity, work)
        is_first = self._generators is None
        generators = self._generators = self._find_generators() if self._generators is None else self._generators
        with generators.seeded(number(identity)):
            result = seeded(identity, work)
        # A function that makes its generator when it is first called has just drawn from it unseeded.
        if is_first and len(found := self._find_generators()) > len(generators):
            self._generators = found
            return self._seeded(identity[len(self.identity) :], work)
        return result

    def _find_generators(self) -> OwnGenerators:
        return OwnGenerators(holdings_of(function for _, function in self.recipe.functions()).generators)

    @cached_property
    def _members(self) -> Members:
        return Members(self.recipe.codecs, OpenFiles(own_process=self.own_process), self.access, self.identity)

    @cached_property
    def _builder(self) -> RowBuilder:
        return RowBuilder(self.recipe, self._members)

    @cached_property
    def _padding_builder(self) -> RowBuilder:
        return RowBuilder(replace(self.recipe, raise_on_error=False), self._members)


class _RepeatableMark:
    """Shows that a worker is alive while it waits for the network, and still says which row it is at."""

    def __init__(self, mark: Mark) -> None:
        self._mark, self._row = mark, -1

    def __call__(self, row: int) -> None:
        self._row = row
        self._mark(row)

    def again(self) -> None:
        self._mark(self._row)


def _mark_after(mark: Mark, first: int, row: int) -> None:
    mark(row if row < 0 else first + row)
