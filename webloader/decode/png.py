"""Decode PNG: libdeflate inflates it, and the kernel does the rest."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import kernels

SIGNATURE = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
HEADER_SIZE = 29

_SIZE = struct.Struct(">16xII")
_DEPTH, _COLOUR = 24, 25  # their places in the file
_GREY, _RGB = 0, 2
_CHUNK = struct.Struct(">I4s")  # its length and type, which its body and four bytes of CRC follow
_NO_PLACE = bytes(24)


def shape(data: bytes) -> tuple[int, int]:
    width, height = _SIZE.unpack_from(data)
    return height, width


def depth(data: bytes) -> int:
    return data[_DEPTH]


def decode(data: bytes, channels: int) -> np.ndarray | None:
    """None where Pillow must decode or refuse it.

    libdeflate takes a few malformed streams that zlib refuses, but only if their checksums hold.
    """
    if not kernels.instructions:
        return None
    batch = np.empty((1, *shape(data), channels)[: 3 if channels == 1 else 4], np.uint8)
    return batch[0] if decode_batch([data], _NO_PLACE, 0, batch) else None


def decode_batch(cells: list[Any], places: Any, row: int, batch: np.ndarray) -> int:
    """Fill the batch from this row on. Return the first row that the kernel gives up on, or the number of rows."""
    from deflate import zlib_decompress

    return kernels.native.decode_pngs(
        cells, places, row, zlib_decompress, batch if batch.ndim == 4 else batch[..., None]
    )


def chunks(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Each chunk's type, and the whole of it."""
    at = 8
    while at + _CHUNK.size <= len(data):
        length, kind = _CHUNK.unpack_from(data, at)
        yield kind, data[at : (at := at + _CHUNK.size + length + 4)]


def exif(data: bytes) -> bytes | None:
    """As in a browser, it counts only before the pixels."""
    for kind, chunk in chunks(data):
        if kind == b"IDAT":
            return None
        if kind == b"eXIf" and len(chunk) == _CHUNK.unpack_from(chunk)[0] + _CHUNK.size + 4:
            return chunk[_CHUNK.size : -4]
    raise ValueError("the PNG is cut short before its pixels")


def without_metadata(data: bytes) -> bytes:
    """Pillow refuses a file for a flaw in a chunk that has no bearing on the pixels."""
    return data[:8] + b"".join(chunk for kind, chunk in chunks(data) if not kind[:1].islower() or kind == b"tRNS")


def is_16_bit_colour(data: bytes) -> bool:
    """Grey with alpha counts too. Pillow keeps only the high bytes of all these."""
    return data[_DEPTH] == 16 and data[_COLOUR] != _GREY


def decode_16_bit_colour(data: bytes) -> np.ndarray:
    import pyspng

    pixels: np.ndarray = pyspng.load(data)
    return pixels[:, :, :3].copy() if data[_COLOUR] == _RGB else pixels  # libspng adds an alpha band
