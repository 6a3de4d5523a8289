"""Batches from anything that has a length and can be sliced, shared between ranks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np

from ..common import checks
from ..decode.collate import is_tensor, stack_nested
from ..device.devices import as_tensor, is_numeric
from ..device.nested import map_leaves
from ..device.transfer import pinned
from ..order.deal import share


class DistributedDataLoader:
    """CPU tensors from this rank's contiguous block of rows, in order and with their dtype unchanged."""

    def __init__(
        self,
        dataset: Any,
        rank: int,
        size: int,
        batch_size: int = 1,
        pin_memory: bool = False,
        drop_last: bool = False,
        *,
        uneven: Literal["allow", "pad", "drop"] = "allow",
    ) -> None:
        self._dataset, self._pin_memory, self._drop_last = dataset, pin_memory, drop_last
        self._size, self._batch_size = checks.whole("size", size), checks.whole("batch_size", batch_size)
        self._uneven = checks.one_of("uneven", uneven, ("allow", "pad", "drop"))
        self._epoch = 0
        self.rank = rank
        self.padding = 0

    @property
    def rank(self) -> int:
        return self._rank

    @rank.setter
    def rank(self, rank: int) -> None:
        if checks.whole("rank", rank, 0) >= self._size:
            raise ValueError(f"rank={rank} must be below size={self._size}.")
        self._rank = int(rank)

    @property
    def data_range(self) -> tuple[int, int]:
        block = share(len(self._dataset), (self._rank + self._epoch) % self._size, self._size)
        return block.start, block.stop

    @property
    def n_iter(self) -> int:
        whole, rest = divmod(self._rows(), self._batch_size)
        return whole + bool(rest and not self._drop_last)

    def __len__(self) -> int:
        return self.n_iter

    def set_epoch(self, epoch: int) -> None:
        """Move to block `(rank + epoch) % size`."""
        self._epoch = checks.whole("epoch", epoch, 0)

    def __iter__(self) -> Iterator[Any]:
        start, stop = self.data_range
        end = start + min(self._rows(), self.n_iter * self._batch_size)
        for first in range(start, end, self._batch_size):
            last = min(first + self._batch_size, end)
            self.padding = max(last - stop, 0)  # blocks differ by one row at most
            real = [self._read(first, last - self.padding)] if first < stop else []
            parts = [*real, self._read(0, 1)] if self.padding else real
            batch = _joined(parts)
            yield map_leaves(pinned, batch) if self._pin_memory else batch

    def _rows(self) -> int:
        block = {"pad": 0, "drop": self._size - 1}.get(self._uneven, (self._rank + self._epoch) % self._size)
        return len(share(len(self._dataset), block, self._size))

    def _read(self, start: int, stop: int) -> Any:
        rows = self._dataset[start:stop]
        listed = isinstance(rows, list | range) or isinstance(self._dataset, tuple)
        return stack_nested(list(rows)) if listed else rows


def _joined(parts: list[Any]) -> Any:
    """Join slices into tensors of their own: a slice is often a view of the dataset."""
    import torch

    first = parts[0]
    if isinstance(first, Mapping):
        return {name: _joined([part[name] for part in parts]) for name in first}
    if isinstance(first, list) and not (isinstance(first[0], np.ndarray | list | dict) or is_tensor(first[0])):
        return [row for part in parts for row in part]
    if isinstance(first, tuple | list):
        return [_joined(list(column)) for column in zip(*parts, strict=True)]
    if is_tensor(first):
        return torch.cat(parts).cpu()
    array = np.concatenate(parts)
    return as_tensor(array) if is_numeric(array) else array
