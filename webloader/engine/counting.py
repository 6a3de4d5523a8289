"""How many steps there are, where sample counts say."""

from __future__ import annotations

from ..order.deal import share
from ..order.plan import Plan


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
