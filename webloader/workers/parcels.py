"""Several buffers as one value, which the parent can pass on without looking at any of them."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np

LARGE = 1 << 15  # smaller arrays are copied, so that keeping the labels does not pin the images' slot
ALIGNMENT = 64

_TRIM_STEP = 1 << 26


def wrap(buffers: list[Any], allocate: Callable[..., np.ndarray]) -> bytes | np.ndarray:
    """Large parcels are arrays, so that the arena carries them. The list is emptied as its buffers are copied."""
    sizes = [len(buffers), *map(len, buffers)]
    buffers.insert(0, np.array(sizes, np.int64).tobytes())
    starts = _starts([len(buffer) for buffer in buffers])
    parcel = allocate((trimmed := starts.pop(),), np.uint8)
    while buffers:
        start = starts.pop()
        parcel.data[start : start + len(buffers[-1])] = buffers[-1]
        buffers.pop()
        if trimmed - start > _TRIM_STEP:  # or glibc would keep a second copy's worth of freed memory
            trimmed = start
            getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    return parcel if len(parcel) >= LARGE else parcel.tobytes()


def unwrap(parcel: Any) -> list[memoryview]:
    view = memoryview(parcel)
    header = 8 + 8 * view[:8].cast("q")[0]
    sizes = view[8:header].cast("q").tolist()
    return [view[start : start + size] for start, size in zip(_starts([header, *sizes])[1:], sizes, strict=False)]


def _starts(sizes: list[int]) -> list[int]:
    starts = [0]
    for size in sizes:
        starts.append(starts[-1] + size + -size % ALIGNMENT)
    return starts
