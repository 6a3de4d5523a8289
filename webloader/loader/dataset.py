"""Random access to samples."""

from __future__ import annotations

import operator
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..common import checks
from ..decode.batches import as_item
from ..decode.members import MAX_MEMBER_SIZE, MAX_PIXELS
from ..decode.recipe import Function, Recipe
from ..decode.rows import RowBuilder
from ..decode.sample import Members
from ..index.rows import tables_of
from ..index.tables import Lookup, Tables
from ..samples.table import encoded
from ..sources.indexes import indexed
from ..sources.source import KeyRule, Source
from ..storage.access import DEFAULT_CACHE_SIZE, DEFAULT_TIMEOUT
from ..storage.files import OpenFiles
from ..storage.specs import Urls
from ..workers.pool import default_processes
from . import arguments


class _Reader(NamedTuple):
    """Open files and connections cannot be shared, so each thread of each process has its own."""

    process: int
    members: Members
    tables: Tables
    builder: RowBuilder


class ShardDataset:
    """A map-style dataset: `dataset[7]` in stored order, or `dataset["n01/0007"]` by key."""

    def __init__(
        self,
        urls: Urls,
        *,
        fields: str | Iterable[str] | Mapping[str, str] | None = None,
        decode: bool | str | Function = True,
        decoders: Mapping[str, str | Callable[[bytes], Any]] | None = None,
        map: Function | None = None,
        transforms: Any = None,
        key: KeyRule = "first_dot",
        key_column: str | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_size: int = DEFAULT_CACHE_SIZE,
        storage_options: Mapping[str, Any] | None = None,
        max_memory: int = 4 << 30,
        allow_pickle: bool = False,
        max_member_size: int = MAX_MEMBER_SIZE,
        max_pixels: int = MAX_PIXELS,
    ) -> None:
        parts = arguments.item_fields(fields)
        self._recipe = recipe = Recipe(
            *parts,
            codecs=arguments.codecs(decode, decoders, parts, allow_pickle, max_member_size, max_pixels),
            decode=decode if callable(decode) else None,
            maps={None: () if map is None else (checks.function("map", map),)},
            transforms=arguments.per_field("transforms", transforms, parts),
        )
        self._access = access = arguments.access(DEFAULT_TIMEOUT, storage_options, cache_dir, cache_size)
        self._memory = checks.whole("max_memory", max_memory, 1 << 12)
        given = Source(urls, key=key, key_column=key_column)
        (source,) = arguments.source_plans({"": given}, None, recipe, access, sorts=False, indexed=True)
        arguments.named_members(recipe, None, [source])
        index = indexed(source, access, default_processes(), raise_on_error=True).index
        assert index is not None
        self._index, self._selection = index, source.selection
        self._local = threading.local()

    def __len__(self) -> int:
        return len(self._index)

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and bool(self._reader.tables.find(encoded(key)))

    def __getitem__(self, which: int | str) -> Any:
        return self.__getitems__([which])[0]

    def __getitems__(self, several: Iterable[int | str]) -> list[Any]:
        """torch's DataLoader asks for a whole batch this way."""
        _, members, tables, builder = self._reader
        table = tables.fetched(tables[np.array([self._number(which) for which in several], np.int64)])
        members.files.check_again()
        made = builder.build(table, (), lambda number: None, None, singly=False)
        for error in [*table.errors(), *made.errors]:
            raise error
        return [as_item(self._recipe, row) for row in made.rows]

    @property
    def _reader(self) -> _Reader:
        reader: _Reader | None = getattr(self._local, "reader", None)
        if reader is None or reader.process != os.getpid():
            members = Members(self._recipe.codecs, OpenFiles(), self._access)
            weakref.finalize(members, members.files.close)
            tables = tables_of(
                self._index, Lookup(self._selection, members.fetcher, members.files, self._memory, lambda: None)
            )
            reader = self._local.reader = _Reader(os.getpid(), members, tables, RowBuilder(self._recipe, members))
        return reader

    def _number(self, which: int | str) -> int:
        if not isinstance(which, str):
            if not -len(self) <= (number := operator.index(which)) < len(self):
                raise IndexError(f"There is no sample {number} among {len(self):,}.")
            return number % len(self)
        if len(found := self._reader.tables.find(encoded(which))) != 1:
            raise KeyError(f"The samples {found[:4]} all have key {which!r}. Use a number." if found else which)
        return found[0]

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_local": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _local=threading.local())
