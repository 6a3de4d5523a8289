"""Whose turn each batch is.

The streams take turns: turn `t` of an epoch is batch `t // streams` of stream `t % streams`. The ranks take turns
too, so each takes every `world_size`-th turn. That is why any number of ranks gives the same batches.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple


class ResizePoint(NamedTuple):
    """Where a run stood when it was resumed with other ranks or another batch size."""

    next_turns: tuple[int, ...]  # each rank's, ordered by turn modulo world size; just one if they were in step
    batch_size: int | None  # until then

    def consumed(self, turn: int) -> bool:
        return turn < self.next_turns[turn % len(self.next_turns)]


@dataclass(frozen=True)
class BatchSchedule:
    streams: int
    batch_size: int | None
    resize_points: tuple[ResizePoint, ...] = ()

    def turn(self, stream: int, batch: int) -> int:
        return batch * self.streams + stream

    def consumed(self, turn: int) -> bool:
        """Whether it was taken before a resize."""
        return any(point.consumed(turn) for point in self.resize_points)

    def first_unconsumed(self, stream: int, turn: int, stride: int = 1) -> int:
        """The stream's first batch from `turn` on that is yet to be consumed, going by `stride` batches."""
        batch = self.batches_before(stream, turn)
        while self.consumed(self.turn(stream, batch)):
            batch += stride
        return batch

    def size(self, stream: int, batch: int) -> int | None:
        """The batch size that was in force for a batch."""
        turn = self.turn(stream, batch)
        for point in self.resize_points:
            if point.consumed(turn):
                return point.batch_size
        return self.batch_size

    @property
    def first_size(self) -> int | None:
        return self.resize_points[0].batch_size if self.resize_points else self.batch_size

    def batches(self, stream: int, samples: int, *, short: bool) -> int:
        """How many batches so many samples make. `short` counts a last one that is not full."""
        done, size = 0, self.batch_size or 1
        for point in self.resize_points:
            former_size = point.batch_size or 1
            count = max(self.batches_before(stream, max(point.next_turns)) - done, 0)
            if samples < count * former_size:
                size = former_size
                break
            done, samples = done + count, samples - count * former_size
        full, rest = divmod(samples, size)
        return done + full + (short and rest > 0)

    def streams_per_rank(self, world_size: int) -> int:
        return self.streams // math.gcd(self.streams, world_size)

    def ranks_per_stream(self, world_size: int) -> int:
        return world_size // math.gcd(self.streams, world_size)

    def streams_of(self, turn: int, world_size: int) -> dict[int, int]:
        """The streams of the rank that has this turn, each with that rank's first turn in it."""
        turns = range(turn, turn + self.streams_per_rank(world_size) * world_size, world_size)
        return {turn % self.streams: turn for turn in turns}

    def batches_before(self, stream: int, turn: int) -> int:
        return max(-((stream - turn) // self.streams), 0)
