"""The decode workers' job: make outputs of a task, or a batch of tasks' outputs. Each depends on the request alone."""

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
from ..decode.recipe import Recipe
from ..decode.rows import RowBuilder, Rows
from ..decode.sample import Members, Name
from ..errors import LoaderError
from ..order.batching import Pack
from ..order.seeds import Identity, seeded, with_seeded_crops
from ..storage.files import OpenFiles
from ..tar.table import Table, pack
from ..workers import wire
from ..workers.parcels import unwrap, wrap
from .messages import ROWS_A_REQUEST, Batch, Decode, DecodedTask, Finish, pack_names, unpack_names

T = TypeVar("T")
Mark = Callable[[int], None]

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
                decodes = len(request) == len(Decode._fields)
                reply = (
                    self._decode(Decode(*request), allocate, own)
                    if decodes
                    else self._finish(Finish(*request), allocate)
                )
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
        return direct.applies(self.recipe) and not self.pack

    def _seeded(self, identity: Identity, work: Callable[[], T]) -> T:
        return (with_seeded_crops if self.recipe.only_crops else seeded)((*self.identity, *identity), work)

    def _decode(self, request: Decode, allocate: Allocate, mark: Mark) -> DecodedTask:
        stream, filler, number, samples, excluded, singly = request
        table: Table = Table.unpack(unwrap(samples)) if self.in_worker else samples
        self._members.files.check_again()
        whole = not filler and (len(table) == self.batch_size or (self.sorts and not self.fills))
        if self._direct and whole and not excluded and not table.faulty and self._rest <= 0:
            item = direct.direct_batch(self.recipe, table, self._members, allocate, mark)
            self._rest = _REST if item is None else 0
            if item is not None:
                layouts, keys = table.layouts.tolist(), table.keys.tolist()
                batch = self._batch(item, layouts, keys, len(table))
                return DecodedTask(
                    len(table), 0, batch, outputs=self._outputs(layouts), good=len(table), weight=_weight(item)
                )
        self._rest -= 1

        def work() -> DecodedTask:
            made = self._builders[filler].build(table, excluded, mark, singly=singly)
            mark(-1)
            task = DecodedTask()
            if made.rows:
                task = self._packed(made, allocate) if self.pack else self._rows(made, len(table), allocate, filler)
            good = (
                len(table)
                - len(made.errors)
                - len(excluded)
                - (table.layouts.tolist().count(None) if table.faulty else 0)
            )
            filtered = max(good - len(made.rows), 0) if self.recipe.pipeline else 0
            return task._replace(errors=made.errors, good=good, filtered=filtered)

        return self._seeded((stream, "padding", number) if filler else (stream, number), work)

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
                return task._replace(
                    batch=self._batch(batches.finish(recipe, rows, names, allocate), layouts, keys, real)
                )
        if self.batch_size is None and not self.sorts:
            return task._replace(parcel=[batches.as_item(recipe, row) for row in rows], names=pack_names(layouts, keys))
        return task._replace(parcel=self._wrapped(rows, allocate), names=pack_names(layouts, keys))

    def _packed(self, made: Rows, allocate: Allocate) -> DecodedTask:
        assert self.pack and self.recipe.fields
        values = [value for (value,) in made.rows]
        tokens, ends = packing.joined(values, made.names, str(self.recipe.fields[0]), self.pack.separator, allocate)
        layouts, keys = zip(*made.names, strict=True)
        outputs = self._outputs(
            layouts, [end - start for start, end in zip([0, *ends.tolist()], ends.tolist(), strict=False)]
        )
        return DecodedTask(
            len(tokens), 0, None, [tokens, ends], pack_names(layouts, keys), outputs, weight=tokens.nbytes
        )

    def _finish(self, request: Finish, allocate: Allocate) -> Batch:
        stream, index, parts, real = request
        pieces: list[Any] = []
        names: list[Name] = []
        counted = 0
        for number, (item, parcel, packed_names, start, stop, repeats_from) in enumerate(parts):
            named = unpack_names(packed_names)
            if self.pack:
                documents = packing.Documents(*parcel)
                piece, which = documents.between(start, stop)
                pieces.append(piece)
                own = named[which]
                # A document counts in the batch where it ends.
                counted += (len(own) - (documents.ends[which.stop - 1] > stop)) * (number < real)
            else:
                rows = batches.unstack(item, start, stop) if parcel is None else self._unwrapped(parcel)[start:stop]
                pieces += rows if number < real else copy.deepcopy(rows)
                own = named[start:stop]
                counted += max(min(stop, repeats_from) - start, 0) * (number < real)
            names += own
        work = partial(self._cut if self.pack else partial(batches.finish, self.recipe), pieces, names, allocate)
        item = self._seeded((stream, "step", index), work) if self.recipe.has_batch_functions else work()
        layouts, keys = zip(*names, strict=True)
        return Batch(*self._batch(item, layouts, keys, int(counted)))

    def _cut(self, pieces: list[packing.Documents], names: list[Name], allocate: Allocate) -> Any:
        assert self.pack
        recipe = replace(self.recipe, names=None)
        if not recipe.has_batch_functions:
            return packing.cut(pieces, self.pack.length, allocate)
        rows = list(zip(*packing.cut(pieces, self.pack.length, np.empty), strict=True))
        return batches.finish(replace(recipe, tensor_batches=True, planar=False), rows, names, allocate)

    def _batch(self, item: Any, layouts: Sequence[Any], keys: Sequence[Any], real: int) -> list[Any]:
        sources = dict(Counter(layout.source for layout in layouts[:real])) if self.mixed else {}
        return [item, pack_names(layouts, keys), sources]

    def _outputs(self, layouts: Sequence[Any], sizes: list[int] | None = None) -> bytes:
        needed = self.mixed and not self.sorts and not (self.exact and self.batch_size)
        return pack([(layout.source, sizes[n] if sizes else 1) for n, layout in enumerate(layouts)] if needed else ())

    def _wrapped(self, value: Any, allocate: Allocate) -> Any:
        return wrap(wire.Packer().pack(value), allocate) if self.in_worker else value

    def _unwrapped(self, parcel: Any) -> Any:
        """A user's function may change or keep what it gets, so it must not get the shared memory."""
        if not self.in_worker:
            return parcel
        return wire.unpack(unwrap(bytearray(parcel) if self.recipe.has_batch_functions else parcel))


def _marking(mark: Mark, first: int, row: int) -> None:
    mark(row if row < 0 else first + row)


def _weight(row: Any) -> int:
    values = row.values() if isinstance(row, dict) else row if isinstance(row, tuple | list) else [row]
    return sum(map(size_for_user, values))
