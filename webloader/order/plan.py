"""Everything that fixes one stream's tasks for one epoch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..decode.functions import Chain
from ..decode.members import Codecs
from ..storage.access import Access
from ..tar.fields import Selection
from .batching import Batching, Buckets, Budget
from .turns import Turns

if TYPE_CHECKING:
    from ..tar.columns import TableJoin
    from ..tar.index import Index

UNBATCHED_TASK = 16  # samples; it decides the order, like a batch size


@dataclass(frozen=True)
class SourcePlan:
    name: str  # empty outside a mix
    weight: int
    urls: Sequence[str]
    counts: Sequence[int] | None  # known from a manifest or an index
    selection: Selection
    first: int = 0  # how many shards the sources before it have
    subset: tuple[float, float] | None = None
    selects: Chain = ()
    table: TableJoin | None = None
    partners: Sequence[str] | None = None
    index: Index | None = None
    partner_index: Index | None = None

    @property
    def filters(self) -> bool:
        return bool(self.subset or self.selects)


@dataclass(frozen=True)
class Plan:
    sources: tuple[SourcePlan, ...]
    access: Access
    codecs: Codecs
    passes: int | None
    shuffle: int  # the window's size
    permutes: bool  # for shuffle="all"
    shardshuffle: bool
    seed: int
    batching: Batching | None
    max_memory: int  # half for windows, a quarter to read ahead, an eighth each to hold and to have in flight
    errors: str  # "replace" only where a sample has a place in a batch; else it is "skip"
    exact: bool  # whether each sample is one row, so that batches can be counted with nothing decoded
    verbose: bool
    turns: Turns
    keeps_short: bool = True  # whether a batch that is not full is delivered
    epoch: int = 0
    stream: int = 0
    version: int = 0  # of the state whose rules hold
    filler: bool = False  # whether its rows only serve as padding
    lanes: int = 1  # how many streams share this reader

    @property
    def sorts(self) -> bool:
        return isinstance(self.batching, Buckets | Budget)

    @property
    def task_is_batch(self) -> bool:
        """Otherwise the tasks' outputs are joined and cut into batches after decoding."""
        return self.sorts or (self.exact and self.turns.batch_size is not None)

    @property
    def keeps_places(self) -> bool:
        """Whether a sample that the reader finds bad keeps its place in a batch."""
        return self.errors == "replace" and not self.sorts

    @property
    def filters(self) -> bool:
        return any(source.filters for source in self.sources)

    @property
    def one_sequence(self) -> bool:
        """Whether any task can be reached by arithmetic, so that any number of ranks share one stream at no cost."""
        return self.permutes and self.task_is_batch and not self.sorts and not self.filters

    @property
    def task_size(self) -> int:
        return self.turns.first_size or UNBATCHED_TASK

    def url(self, shard: int) -> str:
        source = next(source for source in reversed(self.sources) if source.first <= shard)
        return source.urls[shard - source.first]
