"""A source once its shards are found."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..tar.fields import Field, Selection

if TYPE_CHECKING:
    from ..index.summary import Index, Summary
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
