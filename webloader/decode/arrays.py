"""Decode `npy` members, in a byte order and layout that torch accepts."""

from __future__ import annotations

import io
import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np
from numpy.lib import format as npy_format

NpyLayout = tuple[bytes, tuple[int, ...], np.dtype, int]  # header, shape, type, and the whole member's size

NEEDS_PICKLE = "loading it would unpickle, which can run code. Pass allow_pickle=True if you trust the shards"

_UNUSUAL: NpyLayout = (b"", (), np.dtype(np.uint8), -1)


def array_decoder(allow_pickle: bool) -> Callable[[bytes], np.ndarray]:
    """Gives a read-only view of the bytes where that is possible: stacking will copy it anyway."""

    def decode(data: bytes) -> np.ndarray:
        header, shape, dtype, size = npy_layout(data)
        if len(data) == size:
            return np.ndarray(shape, dtype, data, len(header))
        if len(data) < size:
            raise ValueError(f"the array is cut short: {len(data):,} of {size:,} bytes")
        try:
            array: np.ndarray = npy_format.read_array(io.BytesIO(data), allow_pickle=allow_pickle)
        except ValueError as error:
            raise ValueError(NEEDS_PICKLE if "allow_pickle=False" in str(error) else error) from None
        return array.astype(array.dtype.newbyteorder("="), order="C", copy=False)

    return decode


def npy_layout(data: bytes) -> NpyLayout:
    """The size is -1 unless the values can be used as they lie."""
    return _parsed(data[: 10 + int.from_bytes(data[8:10], "little")])


@lru_cache(1024)  # parsing a header takes far longer than reading a small array, and most headers repeat
def _parsed(header: bytes) -> NpyLayout:
    file = io.BytesIO(header)
    if npy_format.read_magic(file) != (1, 0):
        return _UNUSUAL
    shape, fortran_order, dtype = npy_format.read_array_header_1_0(file)
    if fortran_order or dtype.hasobject or not dtype.isnative or min(shape, default=0) < 0:
        return _UNUSUAL
    return header, shape, dtype, len(header) + math.prod(shape) * dtype.itemsize
