"""What a format gives the shard reader: runs of samples, from any place where one begins."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np

from ..samples.table import Table
from ..storage.access import Unreadable


class Damaged(Unreadable):
    """The bytes came, but are not what the format allows."""

    def __init__(self, offset: int, problem: str) -> None:
        super().__init__(problem)
        self.offset = offset


class SampleRun(NamedTuple):
    """Samples that follow one another. An error is always its run's last row, unless it has lost all of them."""

    table: Table
    ends: Sequence[int | None]  # for each row, an offset from which the rest can be read with nothing lost
    stray: bool = False  # it is no sample, only a member that came late; with no row if its loss is known already

    def cut_after_errors(self) -> Iterator[SampleRun]:
        if not self.table.faulty:
            yield self
            return
        sound = self.table.sound_rows
        for start, stop in pairwise(sorted({0, *(np.flatnonzero(~sound) + 1).tolist(), len(sound)})):
            table = self.table[start:stop]
            table.faulty = not sound[stop - 1]
            yield SampleRun(table, self.ends[start:stop])


class Stored(Protocol):
    """An open shard's bytes."""

    size: int | None
    plain: bool

    def enter(self, offset: int) -> None: ...

    def judge(self, *, sound: bool) -> None: ...

    def close(self) -> None: ...


class Walker:
    offset = 0  # of the byte that is being read, for errors

    def runs(self, start: int, first: int = 0) -> Iterator[SampleRun]:
        """From an offset that is one of the runs' `ends`, where sample number `first` begins."""
        raise NotImplementedError

    def mark(self, table: Table, row: int) -> int | None:
        """A checksum by which a resume knows a sample again. The place of a lost one has none."""
        return zlib.crc32(key) if (key := table.keys[row]) else None
