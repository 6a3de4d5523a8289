"""Crop, resize and crop again, with the bits that Pillow gives for those three steps."""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from .. import kernels
from .collate import store

INTERPOLATIONS = ("bilinear", "bicubic", "nearest")

_REACH = {"nearest": 1, "bilinear": 1, "bicubic": 2}  # of each filter, in new pixels


class Span(NamedTuple):
    """Along one axis: `length` pixels from `start` on become `resized` pixels. Of those, `count` are kept."""

    start: float  # whole numbers, unless the picture was reduced
    length: float
    resized: int
    first: int
    count: int  # type: ignore[assignment]

    @classmethod
    def whole(cls, start: int, length: int, resized: int) -> Span:
        return cls(start, length, resized, 0, resized)

    @property
    def cropped(self) -> slice:
        """The filter sees nothing outside of it."""
        return slice(math.floor(self.start), math.ceil(self.start + self.length))

    @property
    def kept(self) -> slice:
        return slice(self.first, self.first + self.count)

    @property
    def ends(self) -> tuple[float, float]:
        """Within what is cropped."""
        return self.start % 1, self.start % 1 + self.length

    def needed(self, interpolation: str) -> slice:
        """The pixels that have a say in those that are kept."""
        scale, cropped = self.length / self.resized, self.cropped
        reach = _REACH[interpolation] * max(scale, 1) + 1
        low, high = self.start + self.first * scale - reach, self.start + (self.first + self.count) * scale + reach
        return slice(max(math.floor(low), cropped.start), min(math.ceil(high), cropped.stop))


class Box(NamedTuple):
    rows: Span
    columns: Span
    interpolation: str
    flip: bool = False


def resize(pixels: np.ndarray, box: Box, out: np.ndarray | None = None) -> np.ndarray:
    """H×W or H×W×C. It fills `out` if that is given, and otherwise returns an array of its own."""
    rows, columns, interpolation, flip = box
    pixels = pixels[rows.cropped, columns.cropped]
    if interpolation == "nearest":
        resized = pixels[_nearest(rows)].take(_nearest(columns), axis=1)
    elif (by_kernel := _by_kernel(pixels, box, out)) is not None:
        return by_kernel
    else:
        resized = _by_pillow(pixels, box)
    resized = resized[:, ::-1] if flip else resized
    return resized.copy() if out is None else store(resized, out)


def _nearest(span: Span) -> np.ndarray:
    """The pixel under the middle of each new one.

    A middle can fall on a border. Adding the steps up from the edge settles that as Pillow does.
    """
    steps = np.full(span.first + span.count, span.length / span.resized)
    steps[0] /= 2
    return steps.cumsum()[span.kept].astype(np.intp)


@cache
def _pillow_version() -> tuple[int, ...]:
    import PIL

    return tuple(map(int, PIL.__version__.split(".")[:2]))


def _goes_down_first(pixels: np.ndarray, box: Box) -> bool:
    """Which pass the installed Pillow makes first. Each rounds to bytes, so the order shows in the result."""
    height, width = map(int, pixels.shape[:2])
    fewer_rows, fewer_columns = height - box.rows.resized, width - box.columns.resized
    if _pillow_version() >= (13, 0):
        return fewer_rows > max(2 * fewer_columns, 0)
    return _pillow_version() >= (12, 2) and fewer_rows > 0 and height > 100 * width


def _by_kernel(pixels: np.ndarray, box: Box, out: np.ndarray | None) -> np.ndarray | None:
    if not kernels.instructions or pixels.dtype != np.uint8:
        return None
    rows, columns, interpolation, flip = box
    if out is None:
        out = np.empty((rows.count, columns.count, *pixels.shape[2:]), np.uint8)
    source, target = (pixels, out) if pixels.ndim == 3 else (pixels[:, :, None], out[:, :, None])
    down, across = (*rows.ends, rows.resized, rows.first), (*columns.ends, columns.resized, columns.first)
    bicubic, down_first = interpolation == "bicubic", _goes_down_first(pixels, box)
    return out if kernels.native.resize(source, down, across, bicubic, down_first, flip, target) else None


def _by_pillow(pixels: np.ndarray, box: Box) -> np.ndarray:
    from PIL import Image

    rows, columns, interpolation, _ = box
    (top, bottom), (left, right) = rows.ends, columns.ends
    if (top, bottom, left, right) == (0, rows.resized, 0, columns.resized):
        return pixels[rows.kept, columns.kept]
    if pixels.ndim == 3 and (pixels.dtype != np.uint8 or pixels.shape[2] != 3):
        return np.stack([_by_pillow(pixels[:, :, channel], box) for channel in range(pixels.shape[2])], axis=2)
    image = Image.fromarray(pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32))
    image = image.resize(
        (columns.resized, rows.resized), Image.Resampling[interpolation.upper()], (left, top, right, bottom)
    )
    resized = np.asarray(image)[rows.kept, columns.kept]
    if pixels.dtype.kind in "iu" and pixels.dtype != np.uint8:
        resized = resized.round().clip(np.iinfo(pixels.dtype).min, np.iinfo(pixels.dtype).max)
    return resized.astype(pixels.dtype, copy=False)
