"""Everything that fixes one stream's samples for one epoch."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from ..common import checks
from ..decode.members import Codecs
from ..formats.reader import ShardSlice
from ..sources.plan import Exclusion, SourcePlan
from ..state.positions import BatchSchedule
from ..storage.access import Access

IDLE_PASSES = 32  # an endless stream that is this many passes without a sample has none to give
UNBATCHED_TASK = 16  # samples; it decides the order, like a batch size


@dataclass(frozen=True)
class Blocks:
    """Permute blocks of about `size` bytes over the whole source, and shuffle `window` samples of them at a time."""

    window: int = 10_000
    size: int = 1 << 20

    def __post_init__(self) -> None:
        object.__setattr__(self, "window", checks.whole("window", self.window))
        object.__setattr__(self, "size", checks.whole("size", self.size))


class Shuffle(NamedTuple):
    """The `shuffle` argument. "dealt" is "all" with `streams="ranks"`, where ranks cannot share a stream at no cost."""

    kind: Literal["window", "all", "dealt", "blocks"]
    window: int = 0  # in samples; under "window", 0 keeps the stored order
    block_size: int = 0

    @property
    def needs_index(self) -> bool:
        return self.kind != "window"

    @property
    def can_be_dealt_again(self) -> bool:
        """Whether its positions say what is unread."""
        return self.kind in ("dealt", "blocks")

    @property
    def setup(self) -> int | str:
        """What a state records of it."""
        if self.kind == "blocks":
            return f"Blocks({self.window}, {self.block_size})"
        return {"all": "all", "dealt": 'all, with streams="ranks"'}.get(self.kind, self.window)

    @property
    def sort_window(self) -> int:
        """How many samples a batching mode may sort at a time. It decides the order."""
        return self.window or (10_000 if self.needs_index else 1000)

    def samples(self, totals: Sequence[int], passes: int, stream: int, streams: int) -> int:
        """How many a stream gets of sources that have so many each."""
        if self.needs_index:
            return sum(len(range(stream, total * passes, streams)) for total in totals)
        return sum(len(share(total, stream, streams)) for total in totals) * passes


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
            shuffle=self.shuffle._replace(window=int(self.shuffle.kind == "blocks")),  # whose start is cheap to reach
            passes=None,
            schedule=replace(self.schedule, resize_points=()),
            raise_on_error=False,
            keeps_lost_places=False,
            seekable=False,
            keeps_short=True,
            verbose=False,
        )


# Share the shards of one pass between streams.


def deal(
    order: Sequence[int], counts: Sequence[int] | None, stream: int, streams: int, residues: Sequence[int] = ()
) -> list[ShardSlice]:
    """`residues` may say which samples the stream reads of each shard that is left over."""
    if counts is not None:
        return _equal_run(order, counts, stream, streams)
    whole = len(order) - len(order) % streams
    given = [
        ShardSlice(shard, 0, None, streams, range(r, r + 1)) for shard, r in zip(order[whole:], residues, strict=False)
    ]
    shared = given or _equal_stretch(order[whole:], stream, streams)
    return [ShardSlice(shard) for shard in order[stream:whole:streams]] + shared


def _equal_stretch(shards: Sequence[int], stream: int, streams: int) -> list[ShardSlice]:
    """Each shard has as many residues as there are streams. Laid end to end, a stream's lie in at most two shards."""
    # A stride near the golden ratio spreads even a short shard's samples evenly over the residues.
    strides = itertools.count(round(streams * 0.618) if len(shards) > 1 else 1)
    stride = next(stride for stride in strides if math.gcd(stride, streams) == 1)
    start, stop = stream * len(shards), (stream + 1) * len(shards)
    places = range(start // streams, -(-stop // streams))
    return [
        ShardSlice(shards[n], 0, None, streams, range(start - n * streams, stop - n * streams), stride) for n in places
    ]


def share(total: int, rank: int, world_size: int) -> range:
    """A rank's contiguous run of `total` items. The first ranks take the extra ones."""
    each, extra = divmod(total, world_size)
    start = rank * each + min(rank, extra)
    return range(start, start + each + (rank < extra))


def _equal_run(order: Sequence[int], counts: Sequence[int], stream: int, streams: int) -> list[ShardSlice]:
    run = share(sum(counts), stream, streams)
    pieces, first = [], 0
    for shard in order:
        count = counts[shard]
        start, stop = max(run.start - first, 0), min(run.stop - first, count)
        # Whoever reads a shard's last sample reads on to its end, which checks the count.
        if start < stop or (count == 0 and shard % streams == stream):
            pieces.append(ShardSlice(shard, start if count else 0, stop if 0 <= stop < count else None))
        first += count
    return pieces
