"""Decode arrays, in a byte order and layout that torch accepts."""

from __future__ import annotations

import io
import math
import struct
from collections.abc import Callable, Iterator
from functools import lru_cache

import numpy as np
from numpy.lib import format as npy_format

# Decode `npy` members, in a byte order and layout that torch accepts.

NpyLayout = tuple[bytes, tuple[int, ...], np.dtype, int]  # header, shape, type, and the whole member's size

NEEDS_PICKLE = "loading it would unpickle, which can run code. Pass allow_pickle=True if you trust the shards"

NPY_SIGNATURE = npy_format.MAGIC_PREFIX

_UNUSUAL: NpyLayout = (b"", (), np.dtype(np.uint8), -1)


def array_decoder(allow_pickle: bool) -> Callable[[bytes], np.ndarray]:
    """Gives a read-only view of the bytes where that is possible: stacking will copy it anyway."""

    def decode(data: bytes) -> np.ndarray:
        header, shape, dtype, size = npy_layout(data)
        if len(data) == size:
            return np.ndarray(shape, dtype, data, len(header))
        # NumPy takes the memory before it reads, and a header that lies must not look like a shortage.
        length, shape, _, dtype = _header(data)
        if not dtype.hasobject and len(data) < (size := length + math.prod(shape) * dtype.itemsize):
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


def npy_shape(data: bytes) -> tuple[int, ...]:
    _, shape, _, size = npy_layout(data)
    return shape if size >= 0 else _header(data)[1]


@lru_cache(1 << 15)  # parsing takes far longer than reading a small array, and documents come in so many lengths
def _parsed(header: bytes) -> NpyLayout:
    if npy_format.read_magic(io.BytesIO(header)) != (1, 0):
        return _UNUSUAL
    length, shape, fortran_order, dtype = _header(header)
    if fortran_order or dtype.hasobject or not dtype.isnative or min(shape, default=0) < 0:
        return _UNUSUAL
    return header, shape, dtype, length + math.prod(shape) * dtype.itemsize


def _header(data: bytes) -> tuple[int, tuple[int, ...], bool, np.dtype]:
    """Its length, the shape, whether that is in Fortran's order, and the type."""
    file = io.BytesIO(data)
    # Version 3 differs from 2 only in how it encodes the names of fields.
    read = (
        npy_format.read_array_header_1_0 if npy_format.read_magic(file) == (1, 0) else npy_format.read_array_header_2_0
    )
    shape, fortran_order, dtype = read(file)
    return file.tell(), shape, fortran_order, dtype


# Decode webdataset's `ten` members: arrays, each a chunk that describes it and a chunk of values.

_CHUNK = struct.Struct("<8sQ")
_DESCRIPTION = struct.Struct("<8s8xQ")  # the type, a name, and the number of axes, whose lengths follow
_MAGIC, _ALIGNMENT = b"~TenBin~", 64


def decode_tenbin(data: bytes) -> list[np.ndarray]:
    chunks = list(_chunks(data))
    if len(chunks) % 2:
        raise ValueError("the ten data is cut short")
    return list(map(_array, chunks[::2], chunks[1::2]))


def _chunks(data: bytes) -> Iterator[memoryview]:
    at = 0
    while at < len(data):
        if not data.startswith(_MAGIC, at):
            raise ValueError(f"not ten data: byte {at:,} starts {data[at : at + 16]!r}")
        start = at + _CHUNK.size
        if start > len(data) or start + (size := _CHUNK.unpack_from(data, at)[1]) > len(data):
            raise ValueError("the ten data is cut short")
        yield memoryview(data)[start : start + size]
        at = start + size + -size % _ALIGNMENT


def _array(description: memoryview, values: memoryview) -> np.ndarray:
    dtype, axes = _DESCRIPTION.unpack_from(description)
    shape = struct.unpack_from(f"<{axes}Q", description, _DESCRIPTION.size)
    return np.frombuffer(values, dtype.rstrip(b"\0").decode()).reshape(shape).copy()
