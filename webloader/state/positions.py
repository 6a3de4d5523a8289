"""Where an epoch stands. Positions hold no samples, and form one tree:

EpochPosition              one rank's
  StreamPosition           for each stream that it draws on
    ReaderPosition         where that stream's next task begins
      WindowPosition,      for each source, by its kind of order
        Unread, int
      PendingPosition      the samples that wait for a task
      SetAside             for a source that has left the mix, its pending samples
      BegunTask            the half-used tasks that it took over when the run was dealt again
"""

from __future__ import annotations

import math
import zlib
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ..common import from_msgpack, to_msgpack
from .unread import NUMBER, Unread

# Whose turn each batch is.
#
# The streams take turns: turn `t` of an epoch is batch `t // streams` of stream `t % streams`. The ranks take turns
# too, so each takes every `world_size`-th turn. That is why any number of ranks gives the same batches.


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


NOTHING = to_msgpack(())
SOURCE = np.uint16  # a source's number


class WindowPosition(NamedTuple):
    """`taken` samples into the window that these cursors fill."""

    taken: int = 0
    pass_number: int = 0
    window: int = 0  # within the pass
    opened: int = 0  # how many of the pass's pieces
    cursors: bytes = NOTHING  # each a piece's number, then its Cursor; encoded once, since many tasks carry them
    share: float | None = None  # of `shuffle` and `max_memory`, which its source has; None leaves it to the mix
    key_sum: int | None = None  # of the samples taken, by which a resume knows that it has the same
    # What is fixed for this order, where it is not the usual:
    residues: Sequence[int] = ()  # for each shard that the deal leaves over, which of its samples the stream reads
    walk: Mapping[str, Any] = {}  # fields of the source's Selection


class PendingPosition(NamedTuple):
    """The samples after the sources' positions that have been drawn already. A resume draws them again."""

    names: tuple[str, ...]
    sources: bytes  # for each sample, its source's index in `names`; compressed
    waiting: bytes  # a bit for each that is not yet in a task; compressed
    key_checksums: Mapping[str, int] = {}  # of all of them, by source
    # If the order can be dealt again, the same in a form that needs no drawing:
    numbers: bytes = b""  # of those that wait
    sources_after: Mapping[str, Any] = {}  # the sources' positions after all of them

    @classmethod
    def decode(cls, plain: Sequence[Any]) -> PendingPosition:
        return cls._make([*plain[:-1], _source_positions(plain[-1])])

    @classmethod
    def of(
        cls, names: tuple[str, ...], sources: np.ndarray, waiting: np.ndarray, key_checksums: Mapping[str, int]
    ) -> PendingPosition:
        bits = np.packbits(waiting).tobytes()
        return cls(names, zlib.compress(sources.tobytes(), 1), zlib.compress(bits, 1), key_checksums)

    def drawn(self) -> tuple[np.ndarray, np.ndarray]:
        """Each sample's source, and whether it waits."""
        sources = np.frombuffer(zlib.decompress(self.sources), SOURCE)
        bits = np.frombuffer(zlib.decompress(self.waiting), np.uint8)
        return sources, np.unpackbits(bits, count=len(sources)).view(bool)

    def waiting_samples(self) -> list[tuple[str, int]]:
        sources, waiting = self.drawn()
        names = [self.names[source] for source in sources[waiting].tolist()]
        return list(zip(names, np.frombuffer(self.numbers, NUMBER).tolist(), strict=True))

    def part(self, names: Collection[str]) -> PendingPosition | None:
        """The samples of these sources, if they gave any."""
        sources, waiting = self.drawn()
        own = np.array([name in names for name in self.names])[sources]
        if not own.any():
            return None
        checksums = {name: checksum for name, checksum in self.key_checksums.items() if name in names}
        part = self.of(self.names, sources[own], waiting[own], checksums)
        if not self.sources_after:
            return part
        numbers = np.frombuffer(self.numbers, NUMBER)[own[waiting]].tobytes()
        return part._replace(
            numbers=numbers, sources_after={n: at for n, at in self.sources_after.items() if n in names}
        )


class SetAside(NamedTuple):
    """What was pending of a source when it left the mix. It goes on with these when it returns."""

    pending: PendingPosition
    consumed: int  # outputs, if they were part of a task in progress


class BegunTask(NamedTuple):
    """It is decoded again as it was the first time, and the outputs that were consumed then are left out."""

    identity: Sequence[int]  # the stream and the number that seeded it
    sources: Sequence[str]  # of its samples
    numbers: Sequence[int]
    consumed: Sequence[tuple[str | None, int]] = ()  # outputs, by source

    @property
    def skipped(self) -> int:
        return sum(count for _, count in self.consumed)


class ReaderPosition(NamedTuple):
    """Where task number `task` begins."""

    task: int = 0
    sources: Mapping[str, Any] = {}  # by name a WindowPosition, what is Unread, or how much of a permutation is used
    served: Mapping[str, int] | None = None  # by each source that is still in the mix, its samples in this cycle
    pending: PendingPosition | None = None
    begun: tuple[BegunTask, ...] = ()  # these come first, or wait until their source is back in the mix
    drawn: int = 0  # samples that the mix has given, by which its weights change
    set_aside: Mapping[str, SetAside] = {}

    @classmethod
    def decode(cls, encoded: bytes) -> ReaderPosition:
        task, sources, served, pending, begun, drawn, set_aside = from_msgpack(encoded)
        return cls(
            task,
            _source_positions(sources),
            served,
            pending and PendingPosition.decode(pending),
            tuple(BegunTask(*task) for task in begun),
            drawn,
            {name: SetAside(PendingPosition.decode(own), consumed) for name, (own, consumed) in set_aside.items()},
        )


def _source_positions(plain: Mapping[str, Any]) -> dict[str, Any]:
    def decoded(at: Any) -> Any:
        return Unread.decode(at) if len(at) == len(Unread._fields) else WindowPosition(*at)

    return {name: at if isinstance(at, int) else decoded(at) for name, at in plain.items()}


START = to_msgpack(ReaderPosition())


class StreamPosition(NamedTuple):
    """Batch number `batch` begins with the outputs of task number `task`, less the first `consumed`."""

    batch: int = 0
    reader: bytes = START  # that task's ReaderPosition, or an earlier one's; the parent passes it on unopened
    task: int = 0
    consumed: int = 0  # rows, or tokens
    output_sources: bytes = NOTHING  # in a mix, the source and size of each of that task's outputs
    total: int | None = None  # how many batches the stream had, once it is known to have ended

    def consumed_by_source(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        left = self.consumed
        for name, size in from_msgpack(self.output_sources):
            counts[name] += min(size, left)
            left -= min(size, left)
        return +counts


class Dealt(NamedTuple):
    """The streams were dealt again, and from this batch on each has between so many samples."""

    batch: int
    fewest: int
    most: int


@dataclass(frozen=True)
class EpochPosition:
    epoch: int = 0
    streams: int | None = None  # None leaves it to the loader
    step: int = 0
    finished: bool = False
    turn: int | None = None  # this rank's next, once the epoch has begun
    positions: Mapping[int, StreamPosition] = field(default_factory=dict)  # a stream that is absent is at its start
    resize_points: tuple[ResizePoint, ...] = ()
    replayable: bool = True  # whether reading a stream from its start would give what was consumed
    retired: Mapping[str, Any] = field(default_factory=dict)  # the setups of sources that were left out of the mix
    maybe_finished: bool = False  # it comes from another rank that had ended, so this one may have too
    order_epoch: int | None = None  # if it goes on from an earlier epoch, the one that seeds its order
    first_turn: int = 0  # and rank 0's turn when this one began
    dealt: Dealt | None = None
    whole_until: int = 0  # the turn before which uneven="short" has spread no batch
    longest: int = 0  # and the number of batches over which it has begun to spread rows

    @property
    def begun(self) -> bool:
        return self.turn is not None

    @property
    def seeding_epoch(self) -> int:
        return self.epoch if self.order_epoch is None else self.order_epoch

    def continued(self, epoch: int, rank: int) -> EpochPosition:
        """The start of an epoch that goes on from here."""
        assert self.turn is not None
        start = replace(self, epoch=epoch, step=0, finished=False, maybe_finished=False)
        return replace(start, order_epoch=self.seeding_epoch, first_turn=self.turn - rank)
