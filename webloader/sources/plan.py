"""A source once its shards are found."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from ..samples.fields import Field, Selection
from ..samples.table import Layout, Table, encoded, text
from ..storage.access import format_of

if TYPE_CHECKING:
    from ..index.format import Index, Summary
    from .table_join import TableJoin


MOST_ITEMS = 1 << 16  # that `expand` may make of one sample


@dataclass(frozen=True)
class Partners:
    name: str  # of the join
    urls: Sequence[str]  # for each shard, the one that is joined to it
    index: Index | None = None


@dataclass(frozen=True)
class SourcePlan:
    name: str  # empty outside a mix
    weights: tuple[tuple[int, float], ...]  # each from so many samples of the mix on
    urls: Sequence[str]
    counts: Sequence[int] | None  # known from a manifest or an index
    selection: Selection
    first_shard: int = 0  # how many shards the sources before it have
    subset: tuple[float, float] | None = None
    selects: tuple[Callable[[Any], object], ...] = ()
    table_joins: tuple[TableJoin, ...] = ()
    partners: tuple[Partners, ...] = ()
    expand: Any = None  # a function, or "join"
    own_fields: tuple[Field, ...] | None = None  # that it would read if no other source had a `map`
    manifest: str | None = None  # a local one, beside which an index of format 1 may lie
    summaries: Mapping[str, Summary] = field(default_factory=dict)  # by shard or partner, from manifests
    index: Index | None = None
    media: Mapping[str, str] = field(default_factory=dict)  # these two are from Parquet's footers
    open_size: int = 0

    @property
    def format(self) -> str:
        return format_of(self.urls[0])

    def most_open(self, memory: int) -> int:
        """How many of its shards can be read side by side."""
        return max(memory // 4 // max(self.open_size, 1), 1)

    @property
    def filters(self) -> bool:
        return bool(self.subset or self.selects or self.expand)

    @property
    def joins(self) -> tuple[TableJoin | Partners, ...]:
        return *self.table_joins, *self.partners

    @property
    def items(self) -> int:
        """How many numbers each stored sample takes up."""
        return MOST_ITEMS if self.expand else 1


# The `exclude` argument.

_FORMS = 'a list of keys, or of (url, key) pairs as origins gives them, such as ["000123"]'


class Exclusion:
    """A key also stands for the samples that `expand` makes of it."""

    def __init__(self, entries: Any, shards: Collection[str], expanded: Collection[str | None]) -> None:
        """`expanded` are the sources that have an `expand`."""
        if isinstance(entries, str | bytes | Mapping) or not isinstance(entries, Iterable):
            raise TypeError(f"exclude must be {_FORMS}, not a {type(entries).__name__}.")
        self._expanded = expanded
        self._names: set[tuple[str | None, bytes]] = set()
        for entry in entries:
            url, key = entry if isinstance(entry, list | tuple) and len(entry) == 2 else (None, entry)
            if not isinstance(key, str) or (url is None and key in shards):
                raise TypeError(f"exclude has the entry {entry!r:.200}, but must be {_FORMS}.")
            if url is not None and url not in shards:
                raise ValueError(f"exclude names a shard of key {key!r} that this loader does not have.")
            self._names.add((url, encoded(key)))

    def __bool__(self) -> bool:
        return bool(self._names)

    def __contains__(self, name: tuple[Any, bytes | None]) -> bool:
        layout, key = name
        is_item = isinstance(layout, Layout) and layout.source in self._expanded
        url, keys = getattr(layout, "url", None), (key, key.rpartition(b"#")[0]) if key and is_item else (key,)
        return any((None, own) in self._names or (url, own) in self._names for own in keys)

    def rows(self, table: Table) -> np.ndarray:
        return np.array([name in self for name in zip(table.layouts.tolist(), table.keys.tolist(), strict=True)], bool)

    @property
    def entries(self) -> list[tuple[str, str]]:
        """Without their folders, so that a state outlives a move."""
        return sorted(((url or "").rpartition("/")[2], text(key)) for url, key in self._names)
