"""A source once its shards are found."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..tar.fields import Field, Selection

if TYPE_CHECKING:
    from ..index.summary import Index, Summary
    from .table_join import TableJoin


@dataclass(frozen=True)
class SourcePlan:
    name: str  # empty outside a mix
    weight: float
    urls: Sequence[str]
    counts: Sequence[int] | None  # known from a manifest or an index
    selection: Selection
    first_shard: int = 0  # how many shards the sources before it have
    subset: tuple[float, float] | None = None
    selects: tuple[Callable[[Any], object], ...] = ()
    table_join: TableJoin | None = None
    partners: Sequence[str] | None = None  # for each shard, the one that is joined to it
    own_fields: tuple[Field, ...] | None = None  # that it would read if no other source had a `map`
    manifest: str | None = None  # a local one, beside which an index of format 1 may lie
    summaries: Mapping[str, Summary] = field(default_factory=dict)  # by shard or partner, from manifests
    index: Index | None = None
    partner_index: Index | None = None

    @property
    def filters(self) -> bool:
        return bool(self.subset or self.selects)

    @property
    def joins(self) -> bool:
        return bool(self.table_join or self.partners)
