"""Places in an epoch. They hold no samples, and formats.py says how they are stored."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..tar.table import pack, unpack
from .turns import Stop

VERSION = 2


class WindowPlace(NamedTuple):
    """`taken` rows into the window that these cursors fill."""

    taken: int = 0
    lap: int = 0  # the pass
    window: int = 0
    opened: int = 0  # how many of the pass's pieces
    cursors: bytes = pack(())  # each a piece's number, then its Cursor; packed once, since many tasks carry them
    share: float = 1  # of `shuffle` and `max_memory`, which its source has
    key_sum: int | None = None  # of the rows taken, if `select` chose them


class Held(NamedTuple):
    """The samples that follow the sources' places and have been taken already."""

    names: tuple[str, ...]
    sources: bytes  # for each, its source's place in `names`; compressed
    waiting: bytes  # a bit for each that is not yet in a task; compressed
    key_sums: Mapping[str, int] = {}  # of all of them, by each source that has a `select`


class ReaderState(NamedTuple):
    """Where task number `task` begins."""

    task: int = 0
    places: Mapping[str, Any] = {}  # by source a WindowPlace, or how much of a permutation is used
    served: Mapping[str, int] | None = None  # by each source that is still in the mix, its samples in this cycle
    held: Held | None = None

    @classmethod
    def unpack(cls, packed: bytes) -> ReaderState:
        task, places, served, held = unpack(packed)
        places = {name: place if isinstance(place, int) else WindowPlace(*place) for name, place in places.items()}
        return cls(task, places, served, held and Held(*held))


class ResumePoint(NamedTuple):
    """What comes next: the outputs of the tasks from number `task` on, less the first `consumed`."""

    reader: bytes = pack(ReaderState())  # that task's state, or an earlier one's
    task: int = 0
    consumed: int = 0  # rows, or tokens
    outputs: bytes = pack(())  # in a mix, the source and size of each of that task's outputs

    def consumed_by_source(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        left = self.consumed
        for name, size in unpack(self.outputs):
            counts[name] += min(size, left)
            left -= min(size, left)
        return +counts


class StreamState(NamedTuple):
    batch: int = 0  # the one that begins at `point`
    point: ResumePoint = ResumePoint()
    total: int | None = None  # how many batches it had, once it is known to have ended


@dataclass(frozen=True)
class EpochState:
    """One rank's place in an epoch."""

    epoch: int = 0
    streams: int | None = None  # None leaves it to the loader
    step: int = 0
    finished: bool = False
    slot: int | None = None  # its next, once the epoch has begun
    places: Mapping[int, StreamState] = field(default_factory=dict)  # a stream that is absent is at its start
    stops: tuple[Stop, ...] = ()
    version: int = VERSION  # of the state whose rules made this order
    replayable: bool = True  # whether reading a stream from its start would give what was consumed
    retired: Mapping[str, Any] = field(default_factory=dict)  # the setups of sources that were left out of the mix
    maybe_finished: bool = False  # it comes from another rank that had ended, so this one may have too
