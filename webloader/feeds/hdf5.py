"""Rows of one HDF5 dataset."""

from __future__ import annotations

import os
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from ..errors import LoaderError, missing_extra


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
