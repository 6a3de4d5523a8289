"""Random access to the samples of local plain tars."""

from __future__ import annotations

import operator
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from ..common import checks
from ..decode.batches import as_item
from ..decode.functions import Function
from ..decode.members import MAX_MEMBER_SIZE, MAX_PIXELS
from ..decode.recipe import Recipe
from ..decode.rows import RowBuilder
from ..decode.sample import Members
from ..index.format import IndexedTables
from ..sources.indexes import indexed
from ..sources.source import Source
from ..storage.access import DEFAULT_CACHE_SIZE, DEFAULT_TIMEOUT
from ..storage.files import OpenFiles
from ..storage.specs import Urls
from ..tar.table import encoded
from ..workers.cores import default_processes
from . import arguments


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
        key: str = "first_dot",
        cache_dir: str | os.PathLike[str] | None = None,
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
        access = arguments.access(DEFAULT_TIMEOUT, None, cache_dir, DEFAULT_CACHE_SIZE)
        given = Source(urls, key=key)  # type: ignore[arg-type]
        (source,) = arguments.source_plans({"": given}, None, recipe, access, sorts=False)
        arguments.named_members(recipe, None, [source])
        index = indexed(source, arguments.manifest(given), access, default_processes(), raise_on_error=True).index
        assert index is not None
        self._index, self._tables = index, IndexedTables(index, source.selection)
        self._local = threading.local()  # open files cannot be shared between threads

    def __len__(self) -> int:
        return len(self._index)

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and bool(self._index.find(encoded(key)))

    def __getitem__(self, which: int | str) -> Any:
        return self.__getitems__([which])[0]

    def __getitems__(self, several: Iterable[int | str]) -> list[Any]:
        """torch's DataLoader asks for a whole batch this way."""
        table = self._tables[np.array([self._number(which) for which in several], np.int64)]
        if not hasattr(self._local, "builder"):
            self._local.files = OpenFiles()
            self._local.builder = RowBuilder(self._recipe, Members(self._recipe.codecs, self._local.files))
            weakref.finalize(self._local.builder, self._local.files.close)
        self._local.files.check_again()
        made = self._local.builder.build(table, (), lambda number: None, singly=False)
        for error in [*table.errors(), *made.errors]:
            raise error
        return [as_item(self._recipe, row) for row in made.rows]

    def _number(self, which: int | str) -> int:
        if not isinstance(which, str):
            if not -len(self) <= (number := operator.index(which)) < len(self):
                raise IndexError(f"There is no sample {number} among {len(self):,}.")
            return number % len(self)
        if len(found := self._index.find(encoded(which))) != 1:
            raise KeyError(f"The samples {found[:4]} all have key {which!r}. Use a number." if found else which)
        return found[0]

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_local": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _local=threading.local())
