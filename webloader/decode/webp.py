"""What the header of a WebP file says."""

from __future__ import annotations

import struct

_HAS_EXIF = 8  # among an extended file's flags


def is_webp(data: bytes) -> bool:
    return data[:4] == b"RIFF" and data[8:15] == b"WEBPVP8"


def shape(data: bytes) -> tuple[int, int]:
    """Height and width. Pillow would want the whole file, and make a canvas for it."""
    try:
        return _shape(data)
    except struct.error:
        raise ValueError("the image's header is cut short") from None


def exif(data: bytes) -> bytes | None:
    """It comes after the pixels."""
    if data[15:16] != b"X" or not data[20] & _HAS_EXIF:
        return None
    at = 12
    while at + 8 <= len(data):
        kind, length = struct.unpack_from("<4sI", data, at)
        if kind == b"EXIF" and at + 8 + length <= len(data):
            return data[at + 8 : at + 8 + length]
        at += 8 + length + length % 2
    if len(data) < 8 + int.from_bytes(data[4:8], "little"):
        raise ValueError("the image is cut short")
    return None


def _shape(data: bytes) -> tuple[int, int]:
    if data[15:16] == b"X":  # extended
        width, height = (int.from_bytes(side, "little") + 1 for side in struct.unpack_from("3s3s", data, 24))
        return height, width
    if data[15:16] == b"L":  # lossless
        (sides,) = struct.unpack_from("<I", data, 21)
        return (sides >> 14 & 0x3FFF) + 1, (sides & 0x3FFF) + 1
    width, height = struct.unpack_from("<HH", data, 26)
    return height & 0x3FFF, width & 0x3FFF
