"""Decode JPEG strictly, so that damage is an error and harmless quirks are not."""

from __future__ import annotations

import re

import numpy as np
import simplejpeg

_MARKER = re.compile(rb"\xff[^\x00\xff]")
_SEQUENTIAL, _SCAN, _ADOBE = (0xC0, 0xC1), 0xDA, 0xEE
_END = b"\xff\xd9"
_PADDED_END = "extraneous bytes before marker 0xd9"


def jpeg_header(data: bytes) -> tuple[int, int, str] | None:
    """Height, width and colour space, or None for a kind that only Pillow may know."""
    try:
        height, width, space, _ = simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):
        try:
            height, width, space, _ = simplejpeg.decode_jpeg_header(_tidy(data))
        except (ValueError, KeyError):
            return None
    return height, width, space


def decode_jpeg(data: bytes, space: str, height: int, width: int) -> np.ndarray:
    """Decode at the smallest scale that gives at least `height` by `width`."""
    pixels: np.ndarray
    try:
        pixels = simplejpeg.decode_jpeg(data, space, min_height=height, min_width=width)
    except ValueError:
        # libjpeg reports its first complaint only, so a harmless one could hide a missing half.
        # Remove the harmless causes and ask again.
        data = _tidy(data)
        try:
            pixels = simplejpeg.decode_jpeg(data, space, min_height=height, min_width=width)
        except ValueError as error:
            if _PADDED_END not in str(error):  # which comes last, so hides nothing
                raise
            pixels = simplejpeg.decode_jpeg(data, space, min_height=height, min_width=width, strict=False)
    return pixels


def _tidy(data: bytes) -> bytes:
    """Drop metadata and stray bytes from the header, and mend a sequential scan's parameters and end."""
    kept, at, sequential = [data[:2]], 2, False
    while marker := _MARKER.search(data, at):
        start, kind = marker.start(), marker[0][1]
        at = start + 2 + int.from_bytes(data[start + 2 : start + 4])
        if kind == _SCAN and sequential:
            return b"".join([*kept, data[start : at - 3], b"\x00\x3f\x00", data[at:], _END])
        if kind == _SCAN:
            return b"".join([*kept, data[start:]])
        sequential |= kind in _SEQUENTIAL
        if kind < 0xE0 or kind == _ADOBE:
            kept.append(data[start:at])
    return data
