"""Where an epoch stands. Positions hold no samples, and form one tree:

EpochPosition              one rank's
  StreamPosition           for each stream that it draws on
    ReaderPosition         where that stream's next task begins
      WindowPosition, int  for each source, by its kind of order
      PendingPosition      the samples that wait for a task
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..common.codec import from_msgpack, to_msgpack
from .rules import CURRENT, Rules
from .schedule import ResizePoint

NOTHING = to_msgpack(())


class WindowPosition(NamedTuple):
    """`taken` samples into the window that these cursors fill."""

    taken: int = 0
    pass_number: int = 0
    window: int = 0  # within the pass
    opened: int = 0  # how many of the pass's pieces
    cursors: bytes = NOTHING  # each a piece's number, then its Cursor; encoded once, since many tasks carry them
    share: float = 1  # of `shuffle` and `max_memory`, which its source has
    key_sum: int | None = None  # of the samples taken, if `select` chose them


class PendingPosition(NamedTuple):
    """The samples after the sources' positions that have been drawn already. A resume draws them again."""

    names: tuple[str, ...]
    sources: bytes  # for each sample, its source's index in `names`; compressed
    waiting: bytes  # a bit for each that is not yet in a task; compressed
    key_sums: Mapping[str, int] = {}  # of all of them, by each source that has a `select`


class ReaderPosition(NamedTuple):
    """Where task number `task` begins."""

    task: int = 0
    sources: Mapping[str, Any] = {}  # by name a WindowPosition, or how many samples of a permutation are used
    served: Mapping[str, int] | None = None  # by each source that is still in the mix, its samples in this cycle
    pending: PendingPosition | None = None

    @classmethod
    def decode(cls, encoded: bytes) -> ReaderPosition:
        task, sources, served, pending = from_msgpack(encoded)
        sources = {name: at if isinstance(at, int) else WindowPosition(*at) for name, at in sources.items()}
        return cls(task, sources, served, pending and PendingPosition(*pending))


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


@dataclass(frozen=True)
class EpochPosition:
    epoch: int = 0
    streams: int | None = None  # None leaves it to the loader
    step: int = 0
    finished: bool = False
    turn: int | None = None  # this rank's next, once the epoch has begun
    positions: Mapping[int, StreamPosition] = field(default_factory=dict)  # a stream that is absent is at its start
    resize_points: tuple[ResizePoint, ...] = ()
    rules: Rules = CURRENT
    replayable: bool = True  # whether reading a stream from its start would give what was consumed
    retired: Mapping[str, Any] = field(default_factory=dict)  # the setups of sources that were left out of the mix
    maybe_finished: bool = False  # it comes from another rank that had ended, so this one may have too
    order_epoch: int | None = None  # with `rewind=False`, the earlier epoch whose order goes on
    first_turn: int = 0  # and rank 0's turn when this one began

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
