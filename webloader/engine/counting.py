"""How many steps there are, where sample counts say."""

from __future__ import annotations

from dataclasses import replace

from ..options import Options
from ..order.deal import share
from ..order.plan import Plan
from ..order.positions import EpochState


class Counts:
    """They are exact if each stored sample is one row, and else an estimate."""

    def __init__(self, plan: Plan, totals: list[int], passes: int) -> None:
        self._plan, self._totals, self._passes = plan, totals, passes

    @classmethod
    def of(cls, plan: Plan) -> Counts | None:
        if plan.passes is None or plan.batching or any(source.counts is None for source in plan.sources):
            return None
        return cls(plan, [sum(source.counts or ()) for source in plan.sources], plan.passes)

    def samples(self, stream: int) -> int:
        streams = self._plan.turns.streams
        if self._plan.permutes:
            return sum(len(range(stream, total * self._passes, streams)) for total in self._totals)
        return sum(len(share(total, stream, streams)) for total in self._totals) * self._passes

    def empty_streams(self) -> list[int]:
        streams = self._plan.turns.streams
        return [] if self.samples(streams - 1) else [stream for stream in range(streams) if not self.samples(stream)]

    def _batches(self, stream: int) -> int:
        return self._plan.turns.batches(stream, self.samples(stream), short=self._plan.keeps_short)

    def steps(self, uneven: str, slot: int, rank: int, world_size: int) -> int:
        """How many a rank takes, if rank 0's next slot is `slot`."""
        turns = self._plan.turns
        if uneven == "allow":
            count, stride = turns.sharing(world_size)
            firsts = (divmod(slot + rank + turn * world_size, turns.streams) for turn in range(count))
            return sum(len(range(index, self._batches(stream), stride)) for index, stream in firsts)
        # The first stream is the longest and the last the shortest, unless the batch size has changed.
        batches = list(map(self._batches, range(turns.streams) if turns.stops else (0, turns.streams - 1)))
        if uneven == "pad":
            return max(-((slot - max(batches) * turns.streams) // world_size), 0)
        return max((min(batches) * turns.streams - slot) // world_size, 0)


def _may_estimate(options: Options) -> bool:
    """Programs for the first release get an estimate. With any later argument, a length is exact or there is none."""
    plan = options.plan
    joins = any(source.table or source.partners for source in plan.sources)
    later = plan.permutes, options.streams, plan.sources[0].name, joins, options.errors == "replace"
    return not any(later) and not any(options.recipe.maps.values())


def check_countable(options: Options) -> None:
    plan = options.plan
    if plan.filters or plan.batching or not (plan.exact or _may_estimate(options)):
        raise TypeError(
            'This loader\'s length is unknown, since select, subset, batching, pipeline and errors="skip" make it '
            'depend on the data. Pass batches=N with epochs=None, or for bad samples errors="replace".'
        )


def counted_length(options: Options, plan: Plan, rank: int, world_size: int) -> int | None:
    if (counts := Counts.of(plan)) is None:
        return None
    steps = counts.steps(options.uneven_for(plan.turns.streams, world_size), 0, rank, world_size)
    return steps if options.batches is None else min(steps, options.batches)


def uncounted_length(options: Options) -> int:
    if options.batches is None or not _may_estimate(options):
        raise TypeError(
            "This loader's length is unknown. Pass a manifest as urls (`webloader index` writes one), or batches=N "
            "with epochs=None. If a DataLoader or Trainer asks, iterate the loader without it, or use "
            "webloader.huggingface.Trainer."
        )
    return options.batches


def with_counted_step(options: Options, plan: Plan, state: EpochState, rank: int, world_size: int) -> EpochState:
    """On a size that does not divide the batches consumed, keep the steps taken and left adding up to the length."""
    regular = options.uneven != "allow" and plan.exact and not (plan.filters or state.stops or state.retired)
    if state.slot is None or state.finished or not regular or (counts := Counts.of(plan)) is None:
        return state
    whole, left = (counts.steps(options.uneven, slot, rank, world_size) for slot in (0, state.slot - rank))
    return replace(state, step=whole - left)
