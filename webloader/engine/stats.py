"""What an iteration delivered, and where its time went."""

from __future__ import annotations

import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from .. import kernels
from ..common.meter import Traffic
from ..errors import LoaderError

_COUNTS = "samples", "batches", "padded", "dropped", "dropped_tokens", "filtered", "unmatched"
_LOSSES_KEPT = 100_000  # the latest, so that an endless iteration stays within bounds


class WorkerFigures(NamedTuple):
    size: int = 0
    restarts: int = 0
    ready: int = 0
    decoding: bool = False


@dataclass
class Tally:
    counts: Counter[str] = field(default_factory=Counter)  # by their names in `Stats`
    sources: Counter[str] = field(default_factory=Counter)
    passes: dict[int, Sequence[int]] = field(default_factory=dict)  # by stream and source
    skipped: deque[LoaderError] = field(default_factory=lambda: deque(maxlen=_LOSSES_KEPT))
    read: float = 0.0
    decode: float = 0.0
    wait: float = 0.0
    ranks: float = 0.0
    inside: float = 0.0  # the loader's `next()`, waiting included
    consumer: float = 0.0
    waiting: tuple[str, float] | None = None  # for which of "wait" and "ranks" just now, and since when
    earlier_traffic: Traffic = field(default_factory=Traffic)

    def reset(self, traffic: Traffic) -> None:
        vars(self).update(vars(Tally(earlier_traffic=traffic)))

    @contextmanager
    def timing(self, kind: str) -> Iterator[None]:
        self.waiting = kind, (started := time.perf_counter())
        try:
            yield
        finally:
            self.waiting = None
            setattr(self, kind, getattr(self, kind) + time.perf_counter() - started)

    def report(self, workers: WorkerFigures, traffic: Traffic, names: list[str]) -> Stats:
        """Any thread may ask."""
        seconds = {
            "read": self.read,
            "decode": self.decode,
            "wait": self.wait,
            "ranks": self.ranks,
            "convert": max(self.inside - self.wait - self.ranks, 0.0),
            "consumer": self.consumer,
        }
        traffic = traffic.since(self.earlier_traffic)
        if waiting := self.waiting:
            seconds[waiting[0]] += (so_far := time.perf_counter() - waiting[1])
            if waiting[0] == "wait":  # the stage that it waits for has not yet said how long it took
                seconds["decode" if workers.decoding else "read"] += so_far * max(workers.decoding * workers.size, 1)
        streams = list(self.passes.values())
        passes = [min((of_stream[n] for of_stream in streams), default=0) for n in range(len(names))]
        sources = {name: {"samples": self.sources[name], "passes": passes[n]} for n, name in enumerate(names) if name}
        return Stats(
            **{name: self.counts[name] for name in _COUNTS},
            **{name: getattr(traffic, name) for name in Traffic._fields[:-1]},
            skipped=list(self.skipped),
            restarts=workers.restarts,
            processes=workers.size,
            seconds=seconds,
            sources=sources,
            ready=workers.ready,
            kernels=kernels.instructions,
            _outage=traffic.outage,
        )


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
    fetched: int
    requests: int
    retries: int
    cache_hits: int
    ready: int
    kernels: str | None
    _outage: str

    def as_dict(self) -> dict[str, float]:
        """Flat names and numbers, for a metrics logger."""
        flat = {name: value for name, value in vars(self).items() if isinstance(value, int)}
        sources = {f"sources/{name}/{what}": n for name, own in self.sources.items() for what, n in own.items()}
        seconds = {f"seconds/{stage}": value for stage, value in self.seconds.items()}
        return {**flat, "skipped": len(self.skipped), **seconds, **sources}

    @property
    def bottleneck(self) -> Literal["read", "decode", "consumer", "ranks"]:
        """The stages run side by side, so the one that was busy longest sets the pace."""
        if self._outage:
            return "read"
        read, decode = self.seconds["read"], self.seconds["decode"] / max(self.processes, 1)
        consumer = self.seconds["convert"] + self.seconds["consumer"]
        if self.seconds["ranks"] > max(read, decode, consumer):
            return "ranks"
        if consumer >= max(read, decode):
            return "consumer"
        return "read" if read > decode else "decode"

    @property
    def advice(self) -> str:
        if self._outage:
            return f"There is an outage. {self._outage}. Check the store and the network."
        if self.bottleneck == "ranks":
            return "This rank waits for others: look at the slowest one's stats(), or pass a manifest."
        if self.bottleneck == "read":
            return "Store the shards as plain .tar on a faster disk, or set cache_dir if they are remote."
        if self.bottleneck == "decode" and not self.kernels:
            return "The compiled kernels are not in use. Install webloader again with a C compiler, or raise processes."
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
        traffic = f"fetched {self.fetched:,} bytes, requests {self.requests:,}, retries {self.retries:,}, "
        traffic = f"{traffic}cache hits {self.cache_hits:,}\n" * bool(self.requests or self.cache_hits)
        kernels = f"{self.kernels} kernels" if self.kernels else "no kernels"
        return (
            f"{self.samples:,} samples in {self.batches:,} batches{rate}, {self.processes} workers, {kernels}\n"
            f"filtered {self.filtered:,}, skipped {len(self.skipped)}, padded {self.padded}, dropped {self.dropped}, "
            f"unmatched {self.unmatched:,}, restarts {self.restarts}\n{sources}{traffic}"
            f"seconds: {stages}\n"
            f"bottleneck: {self.bottleneck}. {self.advice}"
        )

    __repr__ = __str__
