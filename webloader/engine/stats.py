"""What an iteration delivered, and where its time went."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from ..errors import LoaderError

_LOSSES_KEPT = 100_000  # the latest, so that an endless iteration stays within bounds


@dataclass
class Tally:
    samples: int = 0
    batches: int = 0
    padded: int = 0
    dropped: int = 0
    dropped_tokens: int = 0
    filtered: int = 0
    unmatched: int = 0
    at_heads: bool = False
    sources: Counter[str] = field(default_factory=Counter)
    passes: dict[int, Sequence[int]] = field(default_factory=dict)  # by stream and source
    skipped: deque[LoaderError] = field(default_factory=lambda: deque(maxlen=_LOSSES_KEPT))
    read: float = 0.0
    decode: float = 0.0
    wait: float = 0.0
    ranks: float = 0.0
    inside: float = 0.0  # the loader's `next()`, waiting included
    consumer: float = 0.0

    def reset(self) -> None:
        vars(self).update(vars(Tally()))

    def report(self, restarts: int, processes: int, names: list[str]) -> Stats:
        seconds = {
            "read": self.read,
            "decode": self.decode,
            "wait": self.wait,
            "ranks": self.ranks,
            "convert": max(self.inside - self.wait - self.ranks, 0.0),
            "consumer": self.consumer,
        }
        counts = self.samples, self.batches, list(self.skipped), self.padded, self.dropped
        passes = [min((of_stream[n] for of_stream in self.passes.values()), default=0) for n in range(len(names))]
        sources = {name: {"samples": self.sources[name], "passes": passes[n]} for n, name in enumerate(names) if name}
        return Stats(*counts, restarts, processes, seconds, self.filtered, self.dropped_tokens, sources, self.unmatched)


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
    filtered: int
    dropped_tokens: int
    sources: dict[str, dict[str, int]]
    unmatched: int

    @property
    def bottleneck(self) -> Literal["read", "decode", "consumer", "ranks"]:
        """The stages run side by side, so the one that was busy longest sets the pace."""
        read, decode = self.seconds["read"], self.seconds["decode"] / max(self.processes, 1)
        consumer = self.seconds["convert"] + self.seconds["consumer"]
        if self.seconds["ranks"] > max(read, decode, consumer):
            return "ranks"
        if consumer >= max(read, decode):
            return "consumer"
        return "read" if read > decode else "decode"

    @property
    def advice(self) -> str:
        if self.bottleneck == "ranks":
            return "This rank waits for others: look at the slowest one's stats(), or pass a manifest."
        if self.bottleneck == "read":
            return "Store the shards as plain .tar on a faster disk, or set cache_dir if they are remote."
        if self.bottleneck == "decode":
            return 'Raise processes, use decode="rgb8" with the built-in crops, or lighten the transforms.'
        if self.seconds["convert"] > self.seconds["consumer"]:
            return "This process is busy with converters and stages: move that work into transforms."
        return "The loader keeps up with the loop."

    def __str__(self) -> str:
        elapsed = sum(self.seconds[stage] for stage in ("wait", "ranks", "convert", "consumer"))
        rate = f", {self.samples / elapsed:,.0f} samples/s" if elapsed else ""
        stages = ", ".join(f"{stage} {seconds:.2f}" for stage, seconds in self.seconds.items())
        sources = "".join("{}: {samples:,} samples, {passes} passes\n".format(n, **s) for n, s in self.sources.items())
        return (
            f"{self.samples:,} samples in {self.batches:,} batches{rate}, {self.processes} workers\n"
            f"filtered {self.filtered:,}, skipped {len(self.skipped)}, padded {self.padded}, dropped {self.dropped}, "
            f"unmatched {self.unmatched:,}, restarts {self.restarts}\n{sources}"
            f"seconds: {stages}\n"
            f"bottleneck: {self.bottleneck}. {self.advice}"
        )

    __repr__ = __str__
