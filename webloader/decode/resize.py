"""Resize a part of an image: with antialiasing, or by picking the nearest pixels."""

from __future__ import annotations

import math
import threading
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

INTERPOLATIONS = ("bilinear", "bicubic", "nearest")

Area = tuple[float, float, float, float]  # left, top, right, bottom

_FILTER_REACH = 2  # in output pixels


class Box(NamedTuple):
    top: float
    left: float
    height: float
    width: float
    to_height: int
    to_width: int
    sealed: bool  # the filter sees nothing outside, as when cropping comes before resizing
    flip: bool

    def reduced(self, factor: int) -> Box:
        return Box(self.top / factor, self.left / factor, self.height / factor, self.width / factor, *self[4:])


def resize(pixels: np.ndarray, box: Box, interpolation: str) -> np.ndarray:
    top, left, height, width, to_height, to_width, sealed, _ = box
    size = to_width, to_height
    if interpolation == "nearest":
        pixels = pixels.take(_nearest(top, height, to_height, pixels.shape[0], sealed), axis=0)
        return pixels.take(_nearest(left, width, to_width, pixels.shape[1], sealed), axis=1)
    if sealed and isinstance(top, int):  # whole pixels, as a random crop has unless the image was reduced
        part: Any = slice(top, top + height), slice(left, left + width)
        return _resampled(pixels[part], None, size, interpolation)
    rows, top, bottom = _span(top, height, to_height, pixels.shape[0], sealed)
    columns, left, right = _span(left, width, to_width, pixels.shape[1], sealed)
    pixels = pixels[rows, columns]
    if (right - left, bottom - top) == size and left % 1 == top % 1 == 0:
        return pixels[int(top) : int(bottom), int(left) : int(right)]
    return _resampled(pixels, (left, top, right, bottom), size, interpolation)


def mirror(pixels: np.ndarray) -> np.ndarray:
    if pixels.ndim == 2:
        return pixels[:, ::-1]
    mirrored = np.empty_like(pixels)
    for channel in range(pixels.shape[2]):  # six times as fast as copying a reversed view whole
        mirrored[:, :, channel] = pixels[:, ::-1, channel]
    return mirrored


def _nearest(start: float, length: float, to: int, limit: int, sealed: bool) -> np.ndarray:
    """The pixel under the middle of each new one, along one axis.

    A middle can fall on a border. Adding the steps up from the edge of what is resized settles that as Pillow does.
    """
    edge, extent = (int(start), length) if sealed else (0, limit)
    step = extent / round(extent * to / length)
    steps = np.full(round((start - edge) / step) + to, step)
    steps[0] /= 2
    return edge + steps.cumsum()[-to:].astype(np.intp)


def _span(start: float, length: float, to: int, limit: int, sealed: bool) -> tuple[slice, float, float]:
    """The pixels that the filter needs along one axis, and the box's ends within them."""
    reach = 0 if sealed else _FILTER_REACH * max(length / to, 1) + 1
    first, last = max(math.floor(start - reach), 0), min(math.ceil(start + length + reach), limit)
    return slice(first, last), start - first, min(start + length, last) - first


def _resampled(pixels: np.ndarray, area: Area | None, size: tuple[int, int], interpolation: str) -> np.ndarray:
    height, width, *rest = pixels.shape
    channels = rest[0] if rest else 1
    if pixels.dtype != np.uint8 or channels > 4 or (simd := _simd()) is None:
        return _with_pillow(pixels, area, size, interpolation)
    resizer, kind, options, target = _tools(threading.get_ident(), channels, size, interpolation)
    if area is not None:
        options = options.copy()
        options.crop_box = simd.CropBox(area[0], area[1], area[2] - area[0], area[3] - area[1])
    resizer.resize(simd.ImageData(width, height, kind, pixels.tobytes()), target, options)
    return np.ndarray((size[1], size[0], *rest), np.uint8, target.get_buffer())


@cache
def _simd() -> Any:
    try:
        import cykooz_resizer
    except ModuleNotFoundError:  # it has no wheel for Linux on Arm
        return None
    return cykooz_resizer


@lru_cache(16)
def _tools(thread: int, channels: int, size: tuple[int, int], interpolation: str) -> tuple[Any, ...]:
    """Making these anew costs a sixth as much as the resizing. They hold scratch memory, so threads cannot share."""
    simd = _simd()
    kind = simd.PixelType(channels)
    kernel = simd.FilterType.bilinear if interpolation == "bilinear" else simd.FilterType.catmull_rom
    options = simd.ResizeOptions(simd.ResizeAlg.convolution(kernel), use_alpha=False)
    return simd.Resizer(), kind, options, simd.ImageData(*size, kind)


def _with_pillow(pixels: np.ndarray, area: Area | None, size: tuple[int, int], interpolation: str) -> np.ndarray:
    from PIL import Image

    if pixels.ndim == 3 and (pixels.dtype != np.uint8 or pixels.shape[2] != 3):
        planes = [_with_pillow(pixels[:, :, n], area, size, interpolation) for n in range(pixels.shape[2])]
        return np.stack(planes, axis=2)
    image = Image.fromarray(pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32))
    resized = np.asarray(image.resize(size, Image.Resampling[interpolation.upper()], area))
    if pixels.dtype.kind in "iu" and pixels.dtype != np.uint8:
        resized = resized.round().clip(np.iinfo(pixels.dtype).min, np.iinfo(pixels.dtype).max)
    return resized.astype(pixels.dtype, copy=False)
