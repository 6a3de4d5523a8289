"""Decode webdataset's `ten` members: arrays, each a chunk that describes it and a chunk of values."""

from __future__ import annotations

import struct
from collections.abc import Iterator

import numpy as np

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
