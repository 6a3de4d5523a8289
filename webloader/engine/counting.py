"""How many steps there are, where sample counts say."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..batching.mode import BatchingMode
from ..order.plan import Plan
from ..state.positions import Dealt, EpochPosition
from .options import Options


@dataclass(frozen=True)
class Counts:
    """They are exact if each stored sample is one row, and else an estimate."""

    plan: Plan
    totals: list[int]
    dealt: Dealt | None  # of such streams only the longest and the shortest matter, so they stand for all

    @classmethod
    def of(cls, plan: Plan, mode: BatchingMode, position: EpochPosition) -> Counts | None:
        """After a change of the mix, the turns that were consumed may hold samples that the counts do not."""
        if plan.passes is None or not mode.countable or (position.retired and not position.dealt):
            return None
        if any(source.counts is None for source in plan.sources):
            return None
        return cls(plan, [sum(source.counts or ()) for source in plan.sources], position.dealt)

    def empty_streams(self) -> list[int]:
        """After a new deal near an epoch's end, some may have nothing left. Those pad."""
        streams = range(self.plan.schedule.streams)
        return [] if self.dealt or self._samples(streams[-1]) else [n for n in streams if not self._samples(n)]

    def steps(self, uneven: str, turn: int, rank: int, world_size: int) -> int:
        """How many a rank takes, if rank 0's next turn is `turn`."""
        schedule, streams = self.plan.schedule, self.plan.schedule.streams
        if uneven == "allow":
            stride, own = schedule.ranks_per_stream(world_size), schedule.streams_of(turn + rank, world_size)
            return sum(len(range(first // streams, self._batches(stream), stride)) for stream, first in own.items())
        if uneven == "drop":
            return max((min(self._extremes()) * streams - turn) // world_size, 0)
        return len(range(turn, self.most_batches() * streams, world_size))

    def most_batches(self) -> int:
        return max(self._extremes())

    def _extremes(self) -> list[int]:
        """The first stream is the longest and the last the shortest, unless the batch size has changed."""
        streams = self.plan.schedule.streams
        return list(map(self._batches, range(streams) if self.plan.schedule.resize_points else (0, streams - 1)))

    def _samples(self, stream: int) -> int:
        if self.dealt:
            return self.dealt.fewest if stream else self.dealt.most
        return self.plan.shuffle.samples(self.totals, self.plan.passes or 0, stream, self.plan.schedule.streams)

    def _batches(self, stream: int) -> int:
        earlier = self.dealt.batch if self.dealt else 0
        return earlier + self.plan.schedule.batches(stream, self._samples(stream), short=self.plan.keeps_short)


def length(options: Options, plan: Plan, rank: int, world_size: int) -> int:
    """Of a finite loader. It is exact, or else the user's own `batches`, unless the counts speak against that."""
    counts, batches = Counts.of(plan, options.mode, EpochPosition()), options.batches
    uneven = options.uneven_for(plan.schedule.streams, world_size)
    steps = counts.steps(uneven, 0, rank, world_size) if counts else None
    follows_from_counts = options.mode.exact and not plan.filters and (not plan.exclude or uneven in ("pad", "short"))
    if steps is not None and follows_from_counts:
        return steps if batches is None else min(steps, batches)
    if batches is not None and (steps is None or batches < steps):
        return batches
    if follows_from_counts and options.mode.countable:
        raise TypeError(
            "This loader's length is unknown. Pass shuffle=True, or a manifest as urls (`webloader index` writes one), "
            "or batches=N with epochs=None. If a DataLoader or Trainer asks, iterate the loader without it, or use "
            "webloader.huggingface.Trainer."
        )
    raise TypeError(
        'This loader\'s length is unknown, since select, subset, exclude, expand, batching, pipeline and errors="skip" '
        'make it depend on the data. Pass batches=N with epochs=None, or for bad samples errors="replace".'
    )


def with_counted_step(
    options: Options, plan: Plan, position: EpochPosition, rank: int, world_size: int
) -> EpochPosition:
    """On a size that does not divide the batches consumed, keep the steps taken and left adding up to the length."""
    is_exact = options.uneven != "allow" and options.mode.exact and not plan.filters
    is_plain = not (position.resize_points or position.first_turn or position.finished)
    if not (is_exact and is_plain and (counts := Counts.of(plan, options.mode, position))) or position.turn is None:
        return position
    whole = replace(counts, dealt=None).steps(options.uneven, 0, rank, world_size)
    left = counts.steps(options.uneven, position.turn - rank, rank, world_size)
    return replace(position, step=max(whole - left, 0))
