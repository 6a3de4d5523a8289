"""What an iteration delivered, and where its time went."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from typing import Literal

from .errors import LoaderError

_LOSSES_KEPT = 100_000  # the latest, so that an endless iteration stays within bounds


@dataclass
class Tally:
    samples: int = 0
    batches: int = 0
    padded: int = 0
    dropped: int = 0
    skipped: deque[LoaderError] = field(default_factory=lambda: deque(maxlen=_LOSSES_KEPT))
    read: float = 0.0
    decode: float = 0.0
    wait: float = 0.0
    inside: float = 0.0  # the loader's `next()`, waiting included
    consumer: float = 0.0

    def report(self, restarts: int, processes: int) -> Stats:
        seconds = {
            "read": self.read,
            "decode": self.decode,
            "wait": self.wait,
            "convert": max(self.inside - self.wait, 0.0),
            "consumer": self.consumer,
        }
        counts = self.samples, self.batches, list(self.skipped), self.padded, self.dropped
        return Stats(*counts, restarts, processes, seconds)


@dataclass(frozen=True)
class Stats:
    """The current or latest iteration. Only `restarts` counts over the loader's whole life."""

    samples: int
    batches: int
    skipped: list[LoaderError]
    padded: int
    dropped: int
    restarts: int
    processes: int
    seconds: dict[str, float]

    @property
    def bottleneck(self) -> Literal["read", "decode", "consumer"]:
        """The stages run side by side, so the one that was busy longest sets the pace."""
        read, decode = self.seconds["read"], self.seconds["decode"] / max(self.processes, 1)
        if self.seconds["convert"] + self.seconds["consumer"] >= max(read, decode):
            return "consumer"
        return "read" if read > decode else "decode"

    @property
    def advice(self) -> str:
        if self.bottleneck == "read":
            return "Store the shards as plain .tar on a faster disk, or set cache_dir if they are remote."
        if self.bottleneck == "decode":
            return 'Raise processes, use decode="rgb8" with the built-in crops, or lighten the transforms.'
        if self.seconds["convert"] > self.seconds["consumer"]:
            return "This process is busy with converters and stages: move that work into transforms."
        return "The loader keeps up with the loop."

    def __str__(self) -> str:
        elapsed = sum(self.seconds[stage] for stage in ("wait", "convert", "consumer"))
        rate = f", {self.samples / elapsed:,.0f} samples/s" if elapsed else ""
        stages = ", ".join(f"{stage} {seconds:.2f}" for stage, seconds in self.seconds.items())
        return (
            f"{self.samples:,} samples in {self.batches:,} batches{rate}, {self.processes} workers\n"
            f"skipped {len(self.skipped)}, padded {self.padded}, dropped {self.dropped}, restarts {self.restarts}\n"
            f"seconds: {stages}\n"
            f"bottleneck: {self.bottleneck}. {self.advice}"
        )

    __repr__ = __str__
