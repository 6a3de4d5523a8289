"""Decode PNG with libspng, which takes about half of Pillow's time."""

from __future__ import annotations

import struct
from collections.abc import Callable
from functools import partial

import numpy as np

SIGNATURE = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
HEADER_SIZE = 29

_SIZE = struct.Struct(">16xII")
_DEPTH, _COLOUR = 24, 25  # their places in the file
_GREY, _RGB, _RGBA = 0, 2, 6


def shape(data: bytes) -> tuple[int, int]:
    width, height = _SIZE.unpack_from(data)
    return height, width


def depth(data: bytes) -> int:
    return data[_DEPTH]


def decoder(header: bytes, target: str) -> Callable[[bytes], np.ndarray] | None:
    """None where Pillow must decode, since it differs on transparency and scaling."""
    import pyspng

    bits = header[_DEPTH]
    if bits <= 8 and (target == "RGB" or (target, header[_COLOUR], bits) in (("L", _GREY, 8), ("RGBA", _RGBA, 8))):
        return partial(pyspng.load, format=target)
    return None


def decode(data: bytes, target: str) -> np.ndarray | None:
    """None also for a damaged file, on which Pillow has the last word."""
    try:
        return load(data) if (load := decoder(data, target)) else None
    except RuntimeError:
        return None


def is_16_bit_colour(data: bytes) -> bool:
    """Grey with alpha counts too. Pillow keeps only the high bytes of all these."""
    return data[_DEPTH] == 16 and data[_COLOUR] != _GREY


def decode_16_bit_colour(data: bytes) -> np.ndarray:
    import pyspng

    pixels: np.ndarray = pyspng.load(data)
    return pixels[:, :, :3].copy() if data[_COLOUR] == _RGB else pixels  # libspng adds an alpha band
