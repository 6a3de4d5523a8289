"""Everything that fixes one stream's samples for one epoch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ..decode.members import Codecs
from ..sources.exclusion import Exclusion
from ..sources.plan import SourcePlan
from ..state.schedule import BatchSchedule
from ..storage.access import Access
from .shuffles import Shuffle

IDLE_PASSES = 32  # an endless stream that is this many passes without a sample has none to give
UNBATCHED_TASK = 16  # samples; it decides the order, like a batch size


@dataclass(frozen=True)
class Plan:
    sources: tuple[SourcePlan, ...]
    access: Access
    codecs: Codecs
    passes: int | None
    shuffle: Shuffle
    shardshuffle: bool
    seed: int
    schedule: BatchSchedule
    max_memory: int  # a quarter to read ahead, an eighth each to hold and to have in flight, and the rest for windows
    window_share: float  # of `max_memory`; a batching mode that sorts samples takes some for itself
    raise_on_error: bool
    keeps_lost_places: bool  # whether a sample that the reader finds bad keeps its place in a batch
    seekable: bool  # whether any task is reached by arithmetic, so that all ranks can share one stream at no cost
    verbose: bool
    named_members: Mapping[str, str]  # that should turn up in the samples, each with the argument that names it
    exclude: Exclusion | None = None
    reports_joins: bool = False  # whether keys that do not fit are only reported, as `webloader check` does
    keeps_short: bool = True  # whether a batch that is not full is delivered
    epoch: int = 0
    streams_per_rank: int = 1
    stream: int = 0
    is_padding: bool = False  # whether its samples only serve as padding

    @property
    def filters(self) -> bool:
        return any(source.filters for source in self.sources)

    @property
    def shuffles(self) -> bool:
        return self.shardshuffle or bool(self.shuffle.setup)

    @property
    def is_mix(self) -> bool:
        return bool(self.sources[0].name)

    @property
    def task_size(self) -> int:
        return self.schedule.first_size or UNBATCHED_TASK

    @property
    def idle_passes(self) -> int:
        """If each pass is dealt anew, a stream has to wait its turn for the few samples that a source may have."""
        dealt_anew = self.shardshuffle or self.shuffle.needs_index
        return IDLE_PASSES * (self.schedule.streams if dealt_anew else 1)

    def url(self, shard: int) -> str:
        source = next(source for source in reversed(self.sources) if source.first_shard <= shard)
        return source.urls[shard - source.first_shard]

    def for_padding(self) -> Plan:
        """A stream pads with its first samples. Unlike its last, a resume can get them too."""
        return replace(
            self,
            is_padding=True,
            shuffle=self.shuffle.for_padding(),
            passes=None,
            schedule=replace(self.schedule, resize_points=()),
            raise_on_error=False,
            keeps_lost_places=False,
            seekable=False,
            keeps_short=True,
            verbose=False,
        )
