"""Batches from anything that has a length and can be sliced, shared between ranks."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import DTypeLike

from ..common import checks
from ..decode.collate import is_tensor, stack_nested
from ..device.devices import as_tensor, is_numeric, map_leaves
from ..device.transfer import pinned
from ..errors import LoaderError, missing_extra
from ..order.plan import share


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


# Rows of one HDF5 dataset.


class H5Dataset:
    """An index gives one row, and a slice a stack of rows, counted within `data_range`."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        data_range: tuple[int, int | None] = (0, None),
        data_field: str = "data",
        clip: tuple[float | None, float | None] | None = None,
        dtype: DTypeLike | None = "float32",
    ) -> None:
        self._path, self._field, self._clip, self._dtype = os.path.abspath(path), data_field, clip, dtype
        self._open: tuple[int, Any, Any] | None = None  # the process that opened it, the file, the dataset
        self._preloaded: np.ndarray | None = None
        count, *shape = self._data().shape
        self.shape = tuple(shape)
        start, stop = data_range[0], count if data_range[1] is None else data_range[1]
        if not 0 <= start <= stop <= count:
            self.close()
            raise ValueError(f"data_range={data_range!r} must lie within the {count} rows of {data_field!r}.")
        self._rows = range(start, stop)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int | slice) -> np.ndarray:
        if self._preloaded is not None:
            return np.array(self._preloaded[index])
        rows = self._rows[index]
        if isinstance(rows, int):
            values = self._data()[rows]
        else:  # h5py reads forwards only
            forwards = rows if rows.step > 0 else rows[::-1]
            values = self._data()[forwards.start : forwards.stop : forwards.step] if rows else self._data()[:0]
            values = values if rows.step > 0 else values[::-1]
        if self._clip is not None:
            values = np.clip(values, *self._clip)
        return np.asarray(values, self._dtype or values.dtype.newbyteorder("="), order="C")

    def preload(self) -> None:
        """Read all of `data_range` into memory."""
        self._preloaded = self[:]

    def close(self) -> None:
        """Release the file. Reading opens it again."""
        if self._open is not None:
            self._open[1].close()
            self._open = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_open": None}

    def _data(self) -> Any:
        if self._open is None or self._open[0] != os.getpid():  # HDF5's handles do not survive a fork
            self.close()
            try:
                import h5py
            except ImportError:
                raise missing_extra("H5Dataset", "hdf5") from None
            file = h5py.File(self._path, "r")
            data = file.get(self._field)
            if not isinstance(data, h5py.Dataset) or not data.shape:
                with file:
                    problem = f"has no rows under data_field={self._field!r}. Choose from {list(file)}."
                raise LoaderError(f"{self._path} {problem}")
            self._open = os.getpid(), file, data
        return self._open[2]
