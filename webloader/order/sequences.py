"""Which sample stands at each place of a pass, when blocks of neighbouring samples are permuted."""

from __future__ import annotations

import math
from functools import lru_cache

import numpy as np

from ..index.format import Index
from ..samples.table import OVERHEAD
from ..sources.plan import SourcePlan
from ..storage.access import TAR
from .permutation import permuted
from .plan import Plan
from .seeds import SeedKey, number, permutation

# These decide the order.
_FEW_BLOCKS = 4096  # are quicker to permute outright
_LEAST_ROW = 2048  # bytes that a row counts for, or a window would hold only a block or two of short ones
_ENOUGH_GROUPS = 8  # in a window, to mix it well
_WIDEST_BAND = 16


def sequence_of(source: SourcePlan, plan: Plan, identity: SeedKey) -> BlockSequence | BandSequence:
    """It depends on nothing that a resume may change, such as the source's share of a mix."""
    assert source.index is not None
    index, size = source.index, min(plan.shuffle.block_size, plan.max_memory // 8)
    if plan.shuffle.kind != "blocks":  # a true shuffle
        return BlockSequence(index, 1, identity)
    mean = max(max(index.archive_size, 1) / max(len(index), 1), 0 if source.format == TAR else _LEAST_ROW)
    length, groups = _block_length(mean, size), len(index.group_starts) - 1
    if not groups:  # it is no Parquet
        return BlockSequence(index, length, identity)
    window = min(plan.shuffle.window, plan.max_memory / 2 / mean)
    if window * groups >= _ENOUGH_GROUPS * len(index):  # a window spans enough row groups as they come
        return BandSequence(index, length, identity, 1)
    if groups < _WIDEST_BAND and index.archive_size + OVERHEAD * len(index) <= plan.max_memory // 8:
        return BlockSequence(index, length, identity)  # its row groups are held whole
    return BandSequence(index, length, identity, min(_WIDEST_BAND, source.most_open(plan.max_memory)))


def _block_length(mean: float, size: int) -> int:
    """The power of two that comes nearest to `size` bytes. Seek points lie at such numbers of samples."""
    return 1 << max(math.floor(math.log2(1.4 * size / mean)), 0)


class BlockSequence:
    """A block has a fixed number of samples, so all of it is arithmetic.

    Each shard is cut into blocks from its start. The shards' tails are laid end to end and cut likewise, and the few
    samples that then remain are one short block.
    """

    def __init__(self, index: Index, length: int, identity: SeedKey) -> None:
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

    def block_length(self, window: int) -> int:
        return self.length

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


class BandSequence:
    """For Parquet, whose row groups can be read only from their starts.

    The groups are permuted, and each `width` of them form a band, in which they take turns row by row. So a window
    draws on several groups, however large they are, and each is still read forward.
    """

    def __init__(self, index: Index, length: int, identity: SeedKey, width: int) -> None:
        self.length = length  # which only sets the least that a window holds
        self._identity, self._starts = identity, index.group_starts
        self.width = min(width, len(self._starts) - 1)
        self._bands = lru_cache(2)(self._laid_out)

    def samples(self, pass_number: int, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The numbers of the samples at these places, and a number for each one's row group."""
        groups, rows_before, stage_starts = self._bands(pass_number)
        places = np.arange(start, stop)
        stages = np.searchsorted(stage_starts, places, "right") - 1
        rows, turns = np.divmod(places - stage_starts[stages], self.width - stages % self.width)
        return self._starts[groups[stages + turns]] + rows_before[stages] + rows, stages + turns

    def block_length(self, window: int) -> int:
        """About how many of a window's samples are of one row group."""
        return max(min(int(self._starts[-1]) // (len(self._starts) - 1), window // self.width), 1)

    def block_start(self, pass_number: int, place: int) -> int:
        """The latest place up to this one at which a window may well end."""
        starts = self._bands(pass_number)[2]
        return place if self.width > 1 else int(starts[np.searchsorted(starts, place, "right") - 1])

    def _laid_out(self, pass_number: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A band's groups are sorted by size, and each has a stage: the turns until it runs out.

        Return the groups, the rows that each has given before each stage, and the stages' first places.
        """
        sizes = np.append(np.diff(self._starts), 0)
        order = permutation(len(sizes) - 1, (*self._identity, pass_number))
        bands = np.pad(order, (0, -len(order) % self.width), constant_values=-1).reshape(-1, self.width)
        bands = np.take_along_axis(bands, np.argsort(sizes[bands], 1, kind="stable"), 1)
        rows = np.diff(sizes[bands], axis=1, prepend=0)
        places = (rows * np.arange(self.width, 0, -1)).ravel()
        return bands.ravel(), (sizes[bands] - rows).ravel(), np.cumsum(places) - places
