"""The part of a shard that one stream reads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Piece(NamedTuple):
    """The samples `start:stop` of a shard, or those among them whose number times `stride` is one of `residues`."""

    shard: int
    start: int = 0
    stop: int | None = None
    modulus: int = 1
    residues: range = range(1)
    stride: int = 1

    def rows(self, first: int, count: int) -> Sequence[int]:
        """Its rows in a run whose first is sample number `first`."""
        if self.modulus == 1:
            return range(max(self.start - first, 0), count)
        residues = np.arange(first, first + count) * self.stride % self.modulus
        rows: list[int] = np.flatnonzero((residues >= self.residues.start) & (residues < self.residues.stop)).tolist()
        return rows
