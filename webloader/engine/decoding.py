"""The decode workers' job: make a task's outputs, or a batch of them. Each reply depends on the request alone."""

from __future__ import annotations

import copy
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np

from ..decode import batches, direct, packing
from ..decode.collate import Allocate, size_for_user
from ..decode.direct import Mark
from ..decode.recipe import Recipe
from ..decode.rows import RowBuilder, Rows
from ..decode.sample import Members
from ..errors import LoaderError
from ..order.batching import Pack
from ..order.seeds import Identity, seeded, with_seeded_crops
from ..storage.files import OpenFiles
from ..tar.table import Table, pack
from ..workers import wire
from ..workers.parcels import unwrap, wrap
from . import finishing
from .messages import ROWS_A_REQUEST, Batch, Decode, DecodedTask, Finish, pack_names

T = TypeVar("T")

_REST = 32  # a short cut that gives up has decoded in vain, and is likely to again


@dataclass
class DecodeJob:
    recipe: Recipe
    identity: Identity  # the seed and the epoch
    batch_size: int | None
    pack: Pack | None
    exact: bool
    sorts: bool  # whether a task is a batch, however many rows it has
    replaces: bool  # whether a bad sample's place goes to a repeat
    fills: bool  # whether a sorted task is brought up to `batch_size` by repeats
    mixed: bool
    in_worker: bool
    _rest = 0  # tasks until the short cut is tried again

    def __call__(self, requests: list[list[Any]], allocate: Allocate, mark: Mark) -> list[Any]:
        """A reply or an error for each request."""
        replies: list[Any] = []
        for number, request in enumerate(requests):
            started, own = time.perf_counter(), partial(_marking, mark, number * ROWS_A_REQUEST) if number else mark
            try:
                reply: DecodedTask | Batch
                if len(request) == len(Decode._fields):
                    reply = self._decode(Decode(*request), allocate, own)
                else:
                    reply = self._finish(Finish(*request), allocate)
                replies.append(list(reply._replace(seconds=time.perf_counter() - started)))
            except LoaderError as error:
                replies.append(error)
        return replies

    def close(self) -> None:
        self._members.files.close()

    @cached_property
    def _members(self) -> Members:
        return Members(self.recipe.codecs, OpenFiles(own_process=self.in_worker))

    @cached_property
    def _builders(self) -> tuple[RowBuilder, RowBuilder]:
        """For tasks, and for fillers."""
        return RowBuilder(self.recipe, self._members), RowBuilder(replace(self.recipe, halts=False), self._members)

    @cached_property
    def _direct(self) -> bool:
        return direct.applies(self.recipe)

    def _seeded(self, identity: Identity, work: Callable[[], T]) -> T:
        return (with_seeded_crops if self.recipe.only_crops else seeded)((*self.identity, *identity), work)

    def _decode(self, request: Decode, allocate: Allocate, mark: Mark) -> DecodedTask:
        stream, filler, number, samples, excluded, singly = request
        table: Table = Table.unpack(unwrap(samples)) if self.in_worker else samples
        self._members.files.check_again()
        whole = self.pack or len(table) == self.batch_size or (self.sorts and not self.fills)
        if whole and not (filler or excluded or table.faulty) and (task := self._directly(table, allocate, mark)):
            return task

        def work() -> DecodedTask:
            made = self._builders[filler].build(table, excluded, mark, singly=singly)
            mark(-1)
            task = DecodedTask()
            if made.rows and self.pack:
                layouts, keys = zip(*made.names, strict=True)
                task = self._packed([value for (value,) in made.rows], layouts, keys, allocate)
            elif made.rows:
                task = self._rows(made, len(table), allocate, filler)
            holes = table.layouts.tolist().count(None) if table.faulty else 0
            good = len(table) - holes - len(excluded) - len(made.errors)
            filtered = max(good - len(made.rows), 0) if self.recipe.pipeline else 0
            return task._replace(errors=made.errors, good=good, filtered=filtered)

        return self._seeded((stream, "padding", number) if filler else (stream, number), work)

    def _directly(self, table: Table, allocate: Allocate, mark: Mark) -> DecodedTask | None:
        self._rest -= 1
        if not self._direct or self._rest >= 0:
            return None
        layouts, keys, size = table.layouts.tolist(), table.keys.tolist(), len(table)
        if self.pack:
            if values := direct.direct_values(self.recipe, table, self._members, mark):
                return self._packed(values, layouts, keys, allocate)._replace(good=size)
        elif (item := direct.direct_batch(self.recipe, table, self._members, allocate, mark)) is not None:
            batch = self._batch(item, layouts, keys, size)
            return DecodedTask(size, batch=batch, outputs=self._outputs(layouts), good=size, weight=_weight(item))
        self._rest = _REST
        return None

    def _rows(self, made: Rows, places: int, allocate: Allocate, filler: bool) -> DecodedTask:
        recipe, rows, names, real = self.recipe, made.rows, made.names, len(made.rows)
        if not filler:
            size = max(real, places * self.replaces, (self.batch_size or 0) * self.fills)
            rows += [copy.deepcopy(rows[n % real]) for n in range(size - real)]
            names += [names[n % real] for n in range(size - real)]
        layouts, keys = zip(*names, strict=True)
        outputs, weight = self._outputs(layouts), len(rows) * _weight(rows[0])
        task = DecodedTask(len(rows), len(rows) - real, outputs=outputs, weight=weight)
        if not filler and not (made.errors and recipe.halts):
            full = len(rows) == self.batch_size
            if self.sorts or (full and (self.exact or batches.can_unstack(recipe, rows))):
                item = batches.finish(recipe, rows, names, allocate)
                return task._replace(batch=self._batch(item, layouts, keys, real))
        parcel: Any = rows
        if self.batch_size is None and not self.sorts:
            parcel = [batches.as_item(recipe, row) for row in rows]
        elif self.in_worker:
            parcel = wrap(wire.Packer().pack(rows), allocate)
        return task._replace(parcel=parcel, names=pack_names(layouts, keys))

    def _packed(
        self, values: list[Any], layouts: Sequence[Any], keys: Sequence[Any], allocate: Allocate
    ) -> DecodedTask:
        assert self.pack and self.recipe.fields
        named = zip(layouts, keys, strict=True)
        tokens, ends = packing.joined(values, named, str(self.recipe.fields[0]), self.pack.separator, allocate)
        names, outputs = pack_names(layouts, keys), self._outputs(layouts, np.diff(ends, prepend=0).tolist())
        return DecodedTask(len(tokens), parcel=[tokens, ends], names=names, outputs=outputs, weight=tokens.nbytes)

    def _finish(self, request: Finish, allocate: Allocate) -> Batch:
        def work() -> Batch:
            if self.pack:
                item, names, real = finishing.from_tokens(self.recipe, request, self.pack.length, allocate)
            else:
                item, names, real = finishing.from_rows(self.recipe, request, allocate, wrapped=self.in_worker)
            layouts, keys = zip(*names, strict=True)
            return Batch(*self._batch(item, layouts, keys, real))

        identity = request.stream, "step", request.number
        return self._seeded(identity, work) if self.recipe.has_batch_functions else work()

    def _batch(self, item: Any, layouts: Sequence[Any], keys: Sequence[Any], real: int) -> list[Any]:
        sources = dict(Counter(layout.source for layout in layouts[:real])) if self.mixed else {}
        return [item, pack_names(layouts, keys), sources]

    def _outputs(self, layouts: Sequence[Any], sizes: list[int] | None = None) -> bytes:
        needed = self.mixed and not self.sorts and not (self.exact and self.batch_size)
        return pack([(layout.source, sizes[n] if sizes else 1) for n, layout in enumerate(layouts)] if needed else ())


def _marking(mark: Mark, first: int, row: int) -> None:
    mark(row if row < 0 else first + row)


def _weight(row: Any) -> int:
    values = row.values() if isinstance(row, dict) else row if isinstance(row, tuple | list) else [row]
    return sum(map(size_for_user, values))
