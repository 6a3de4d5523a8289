"""Whose turn each batch is. Slot `g` of a run holds batch `g // streams` of stream `g % streams`."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple


class Stop(NamedTuple):
    """Where a run stood when it was resumed with other ranks or another batch size."""

    slots: tuple[int, ...]  # each rank's next, by its residue; just one if the ranks were in step
    batch_size: int | None

    def passed(self, slot: int) -> bool:
        return slot < self.slots[slot % len(self.slots)]


@dataclass(frozen=True)
class Turns:
    streams: int
    batch_size: int | None
    stops: tuple[Stop, ...] = ()

    def slot(self, stream: int, index: int) -> int:
        return index * self.streams + stream

    def passed(self, slot: int) -> bool:
        """Whether it was consumed before a stop."""
        return any(stop.passed(slot) for stop in self.stops)

    def first_open(self, stream: int, slot: int, stride: int = 1) -> int:
        """The stream's first batch from `slot` on that is yet to be consumed, going by `stride` batches."""
        index = max(-((stream - slot) // self.streams), 0)
        while self.passed(self.slot(stream, index)):
            index += stride
        return index

    def size(self, stream: int, index: int) -> int | None:
        slot = self.slot(stream, index)
        return next((stop.batch_size for stop in self.stops if stop.passed(slot)), self.batch_size)

    @property
    def first_size(self) -> int | None:
        return self.stops[0].batch_size if self.stops else self.batch_size

    def batches(self, stream: int, samples: int, *, short: bool) -> int:
        """How many batches so many samples make. `short` counts a last one that is not full."""
        done = 0
        for stop in self.stops:
            count = max(-((stream - max(stop.slots)) // self.streams) - done, 0)
            if samples < count * (size := stop.batch_size or 1):
                break
            done, samples = done + count, samples - count * size
        else:
            size = self.batch_size or 1
        return done + (samples + (size - 1) * short) // size

    def sharing(self, world_size: int) -> tuple[int, int]:
        """How many streams each rank draws on, and how many ranks draw on each stream."""
        common = math.gcd(self.streams, world_size)
        return self.streams // common, world_size // common
