"""A job whose tasks and results pass unopened through a process that cannot import what they hold."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .parcels import LARGE
from .wire import Serializer, deserialize


class RelayedJob:
    """Its tasks and results are frames. It is opened where it is unpickled."""

    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled

    def __getstate__(self) -> bytes:
        return self._pickled

    def __setstate__(self, pickled: bytes) -> None:
        self._job = pickle.loads(pickled)

    def __call__(self, frames: list[Any], allocate: Any, mark: Callable[[int], None]) -> list[Any]:
        serializer = _LayoutKeeper(allocate)
        return serializer.serialize(self._job(deserialize(frames), serializer.allocate, mark))

    def close(self) -> None:
        if hasattr(self._job, "close"):
            self._job.close()


class _LayoutKeeper(Serializer):
    """A batch that was laid out channels first arrives so, as it does through the arena."""

    def __init__(self, allocate: Callable[[tuple[int, ...], DTypeLike], np.ndarray]) -> None:
        super().__init__()
        self._allocate = allocate
        self._allocated: dict[int, np.ndarray] = {}  # by address

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        array = self._allocate(shape, dtype)
        self._allocated[array.ctypes.data] = array
        return array

    def _describe(self, array: np.ndarray) -> list[Any]:
        whole = self._allocated.get(array.ctypes.data)
        if whole is None or not LARGE <= array.nbytes == whole.nbytes:
            return super()._describe(array)
        return [array.dtype.str, list(array.shape), list(array.strides), super()._describe(whole)[-1]]
