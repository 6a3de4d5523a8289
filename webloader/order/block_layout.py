"""Which sample stands at each place of a pass, when blocks of neighbouring samples are permuted.

A block has a fixed number of samples, so all of it is arithmetic. Each shard is cut into blocks from its start. The
shards' tails are laid end to end and cut likewise, and the few samples that then remain are one short block.
"""

from __future__ import annotations

import math

import numpy as np

from ..index.summary import Index
from .permutation import permuted
from .seeds import Identity, number, permutation

_FEW_BLOCKS = 4096  # are quicker to permute outright; it decides the order


def block_length(index: Index, size: int) -> int:
    """The power of two that comes nearest to `size` bytes. Seek points lie at such numbers of samples."""
    mean = max(index.archive_size, 1) / max(len(index), 1)
    return 1 << max(math.floor(math.log2(1.4 * size / mean)), 0)


class BlockLayout:
    def __init__(self, index: Index, length: int, identity: Identity) -> None:
        self.length, self._identity, self._starts = length, identity, index.starts
        tails = np.diff(index.starts) % length
        self._before_tail = np.diff(index.starts) - tails
        self._body_starts = np.concatenate([[0], np.cumsum(self._before_tail)])
        self._tail_starts = np.concatenate([[0], np.cumsum(tails)]) + self._body_starts[-1]
        self._blocks, self._short = divmod(len(index), length)

    def samples(self, pass_number: int, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The numbers of the samples at these places, and each one's block, counted from the first."""
        key, short_start = self._drawn(pass_number)
        places = np.arange(start, stop)
        in_short = (places >= short_start) & (places < short_start + self._short)
        slots, within = np.divmod(places - self._short * (places >= short_start), self.length)
        slots[in_short], within[in_short] = self._blocks, places[in_short] - short_start
        distinct, block_of = np.unique(slots, return_inverse=True)
        if (whole := distinct < self._blocks).any():
            distinct[whole] = self._permuted(distinct[whole], key)
        return self._stored(distinct[block_of] * self.length + within), block_of

    def block_start(self, pass_number: int, place: int) -> int:
        """The latest place up to this one at which a block begins."""
        _, short_start = self._drawn(pass_number)
        if place >= short_start + self._short:
            return place - (place - self._short) % self.length
        return min(place - place % self.length, short_start)

    def _permuted(self, slots: np.ndarray, key: int) -> np.ndarray:
        if self._blocks <= _FEW_BLOCKS:
            return np.asarray(permutation(self._blocks, (key,))[slots])
        return permuted(slots, self._blocks, np.full(len(slots), key, np.uint64))

    def _drawn(self, pass_number: int) -> tuple[int, int]:
        """A pass's key, and the place of its short block."""
        key = number((*self._identity, pass_number))
        return key, key % (self._blocks + 1) * self.length

    def _stored(self, laid_out: np.ndarray) -> np.ndarray:
        in_body = np.searchsorted(self._body_starts, laid_out, "right") - 1
        in_tail = np.maximum(np.searchsorted(self._tail_starts, laid_out, "right") - 1, 0)
        from_body = self._starts[in_body] + laid_out - self._body_starts[in_body]
        from_tail = self._starts[in_tail] + self._before_tail[in_tail] + laid_out - self._tail_starts[in_tail]
        return np.asarray(np.where(laid_out < self._body_starts[-1], from_body, from_tail))
