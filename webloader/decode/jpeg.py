"""Decode JPEG strictly, so that damage is an error and harmless quirks are not.

libjpeg reports only its first complaint, so a harmless one could hide a missing half. A file that draws one has
the harmless causes removed, and must then pass as any other does.
"""

from __future__ import annotations

import re
import struct
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from contextvars import ContextVar

import numpy as np

from .. import kernels
from .headers import Orientation, check_size
from .resize import Box

SIGNATURE = b"\xff\xd8\xff"

_MARKER = re.compile(rb"\xff[^\x00\xff]")
_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_RESTARTS = range(0xD0, 0xD8)
_SEQUENTIAL, _END, _SCAN, _METADATA, _EXIF, _ADOBE = (0xC0, 0xC1), 0xD9, 0xDA, 0xE0, 0xE1, 0xEE
_LEFT_OVER = "extraneous bytes before marker"
_LEFT_AT_END = re.compile(rf"(\d+) {_LEFT_OVER} {_END:#x}")

# Coded data can end in a few bytes that look like padding. If it needs more of them, its end was overwritten.
_MOST_SPARED = 2
# Each correction takes about ten decodes, and a damaged file should be refused soon.
_MOST_CORRECTIONS = 16


def shape(data: bytes) -> tuple[int, int]:
    for kind, segment, _ in _segments(data):
        if kind in _FRAMES:
            return struct.unpack_from(">HH", segment, 5)
    raise ValueError("the JPEG has no frame header")


def exif(data: bytes) -> bytes | None:
    for kind, segment, _ in _segments(data):
        if kind == _EXIF and segment.startswith(b"Exif\0\0", 4):
            return segment[4:]
        if kind in _FRAMES:
            break
    return None


def header(data: bytes) -> tuple[int, int, str] | None:
    """Height, width and colour space, or None for a kind that only Pillow may know."""
    import simplejpeg

    try:
        height, width, space, _ = simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):
        try:
            height, width, space, _ = simplejpeg.decode_jpeg_header(b"".join(_tidy(data)))
        except (ValueError, KeyError):
            return None
    return height, width, space


def decode(data: bytes, space: str, height: int = 0, width: int = 0) -> np.ndarray:
    """Decode at full size, or at the smallest scale that gives at least `height` by `width`."""
    try:
        return _decode(data, space, height, width)
    except ValueError:
        data = _without_padding(_tidy(data), space)
    try:
        return _decode(data, space, height, width)
    except ValueError as error:
        # Any bytes may pad the end, unless the decoder passed over them in search of a restart marker.
        padding = _LEFT_AT_END.search(str(error))
        if not padding or "instead of RST" in _complaint(data[: -2 - int(padding[1])] + data[-2:], space):
            raise
    return _decode(data, space, height, width, strict=False)


def _decode(data: bytes, space: str, height: int, width: int, strict: bool = True) -> np.ndarray:
    import simplejpeg

    try:
        pixels: np.ndarray = simplejpeg.decode_jpeg(data, space, min_height=height, min_width=width, strict=strict)
    except ValueError as error:
        if "Insufficient memory" in str(error):
            raise MemoryError(str(error)) from None
        raise
    return pixels


def _complaint(data: bytes, space: str) -> str:
    try:
        _decode(data, space, 1, 1)
    except ValueError as error:
        return str(error)
    return ""


def _segments(data: bytes) -> Iterator[tuple[int, bytes, bytes]]:
    """Each marker's kind, its segment, and the bytes from there to the next marker."""
    marker = _MARKER.search(data, 2)
    while marker:
        start, kind = marker.start(), marker[0][1]
        bare = kind in _RESTARTS or kind == _END
        end = start + 2 + (0 if bare else int.from_bytes(data[start + 2 : start + 4]))
        marker = None if kind == _END else _MARKER.search(data, end)
        yield kind, data[start:end], data[end : marker.start() if marker else None]


def _tidy(data: bytes) -> list[bytes]:
    """Drop metadata and stray bytes, and mend a sequential file's scan parameters and end.

    The file comes in pieces, of which all but the last end with coded data.
    """
    pieces, pending, sequential, kind = [], [data[:2]], False, 0
    for kind, segment, following in _segments(data):
        sequential |= kind in _SEQUENTIAL
        if kind < _METADATA or kind == _ADOBE:
            pending.append(segment[:-3] + b"\x00\x3f\x00" if kind == _SCAN and sequential else segment)
        if kind == _SCAN or kind in _RESTARTS:
            pieces.append(b"".join([*pending, following.rstrip(b"\xff")]))
            pending.clear()
        elif pieces and kind != _END and len(set(following.rstrip(b"\xff"))) > 1:  # a scan that lost its marker
            pending.append(following)
    if sequential and kind != _END:
        pending.append(bytes([0xFF, _END]))
    return [*pieces, b"".join(pending)]


def _without_padding(pieces: list[bytes], space: str) -> bytes:
    """Join the pieces, less the runs of one byte with which some encoders pad them.

    Other left-over bytes stay, since they are how a flipped bit shows. Only the decoder knows where coded data ends,
    so every run is cut off, and bytes are given back where it then finds too few.
    """
    runs = [(n, start) for n, piece in enumerate(pieces[:-2]) if (start := _padding_start(piece)) < len(piece)]
    spared: Counter[bytes] = Counter()  # by the bytes before the run: in a flat area many pieces end alike

    def ending(n: int, start: int) -> bytes:
        return pieces[n][start - 2 : start]

    def trimmed(count: int) -> bytes:
        kept = pieces.copy()
        for n, start in runs[:count]:
            if (more := spared[ending(n, start)]) <= _MOST_SPARED:
                kept[n] = pieces[n][: start + more]
        return b"".join(kept)

    def is_short(count: int) -> bool:
        complaint = _complaint(trimmed(count), space)
        return bool(complaint) and _LEFT_OVER not in complaint

    if not runs or is_short(0):
        return trimmed(0)
    for _ in range(_MOST_CORRECTIONS):
        if not is_short(len(runs)):
            break
        spared[ending(*runs[bisect_left(range(1, len(runs)), True, key=is_short)])] += 1
    return trimmed(len(runs))


def _padding_start(piece: bytes) -> int:
    start = len(piece.rstrip(piece[-1:]))
    if piece[-1] == 0:
        return start + (piece[start - 1] == 0xFF)  # a zero after 0xFF belongs to it
    return start if len(piece) - start > 2 else len(piece)


# A JPEG of which no more is decoded than is needed, though all of it is checked.

# simplejpeg is told a size and not a factor. With a shorter side than this, it could pick another factor.
_SHORTEST_REDUCED = 16

# Where this holds a list, photos may reach users' functions undecoded. Each is then added, with its field.
undecoded: ContextVar[list[tuple[str, Photo]] | None] = ContextVar("undecoded", default=None)


class Photo:
    """Its size, its pixels and the boxes in it are those of the upright picture."""

    def __init__(self, data: bytes, target: str, height: int, width: int, is_grey: bool) -> None:
        self.orientation, self._stored_shape = Orientation.of(exif(data)), (height, width)
        self.height, self.width = self.orientation.shape(height, width)
        self._data, self._target, self._channels = data, target, 1 if is_grey else 3
        self._checked = False
        self._whole: np.ndarray | None = None

    @classmethod
    def open(cls, data: bytes, target: str, max_pixels: int) -> Photo | None:
        """`target` is one of Pillow's modes. None for what Pillow must decode."""
        frame = header(data) if data.startswith(SIGNATURE) else None
        # Pillow's grey is weighted from RGB, and its CMYK is converted differently.
        if frame is None or frame[2] in ("CMYK", "YCCK") or (target == "L" and frame[2] != "Gray"):
            return None
        height, width, space = frame
        check_size(height, width, max_pixels)
        return cls(data, target, height, width, space == "Gray")

    @property
    def largest_factor(self) -> int:
        return 8 if min(self.height, self.width) >= _SHORTEST_REDUCED else 1

    def reduced(self, box: Box, factor: int) -> Box:
        """The same box in the shrunk picture, whose last stored row and column may stand for fewer pixels."""
        reverses = self.orientation.shape(*self.orientation[:2])
        rows, columns = (
            span._replace(start=(span.start + is_reversed * (-side % factor)) / factor, length=span.length / factor)
            for span, side, is_reversed in zip(box[:2], (self.height, self.width), reverses, strict=True)
        )
        return box._replace(rows=rows, columns=columns)

    def whole(self) -> np.ndarray:
        if self._whole is None:
            self._whole, self._checked = self._by_library(1), True
        return self._whole

    def pixels_for(self, box: Box, factor: int = 1) -> np.ndarray:
        """The picture, shrunk by `factor`. Only the pixels that `box` needs are sure to be set."""
        # A recipe that comes back for a second crop is likely to take many, and then one whole decode is cheaper.
        if not self._checked:
            rows, columns = box.rows.needed(box.interpolation), box.columns.needed(box.interpolation)
            if (pixels := self._by_kernel(rows, columns, factor)) is not None:
                return pixels
        return self.whole() if factor == 1 else self._by_library(factor)

    def check(self) -> None:
        """Raise if it is damaged."""
        if not self._checked and self._by_kernel(slice(0, 0), slice(0, 0), 1) is None:
            self.whole()

    def _by_kernel(self, rows: slice, columns: slice, factor: int) -> np.ndarray | None:
        if not kernels.instructions or self._target == "RGBA":
            return None
        height, width = (-(-side // factor) for side in self._stored_shape)
        rows, columns = self.orientation.stored(rows, columns, height, width)
        pixels = np.empty((self._channels, height, width), np.uint8).transpose(1, 2, 0)
        if not kernels.native.decode_jpeg(self._data, factor, rows.start, columns.start, pixels[rows, columns]):
            return None
        self._checked = True
        if self._channels == 1:
            pixels = pixels[:, :, 0] if self._target == "L" else np.broadcast_to(pixels, (height, width, 3))
        return self.orientation.upright(pixels)

    def _by_library(self, factor: int) -> np.ndarray:
        least = [-(-side // factor) for side in self._stored_shape] if factor > 1 else []
        pixels = decode(self._data, "GRAY" if self._target == "L" else self._target, *least)
        return self.orientation.upright(pixels[:, :, 0] if self._target == "L" else pixels)
