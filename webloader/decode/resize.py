"""Antialiased resizing of a part of an image."""

from __future__ import annotations

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

try:
    import cykooz_resizer as simd
except ImportError:  # it has no wheel for Linux on Arm
    simd = None

INTERPOLATIONS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}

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
    rows, top, bottom = _span(box.top, box.height, box.to_height, pixels.shape[0], box.sealed)
    columns, left, right = _span(box.left, box.width, box.to_width, pixels.shape[1], box.sealed)
    pixels, area, size = pixels[rows, columns], (left, top, right, bottom), (box.to_width, box.to_height)
    if (right - left, bottom - top) == size and left % 1 == top % 1 == 0:
        return pixels[int(top) : int(bottom), int(left) : int(right)]
    channels = pixels.shape[2] if pixels.ndim == 3 else 1
    if simd is not None and pixels.dtype == np.uint8 and channels <= 4:
        return _with_simd(pixels, channels, area, size, interpolation)
    return _with_pillow(pixels, area, size, interpolation)


def mirror(pixels: np.ndarray) -> np.ndarray:
    if pixels.ndim == 2:
        return pixels[:, ::-1]
    mirrored = np.empty_like(pixels)
    for channel in range(pixels.shape[2]):  # six times as fast as copying a reversed view whole
        mirrored[:, :, channel] = pixels[:, ::-1, channel]
    return mirrored


def _span(start: float, length: float, to: int, limit: int, sealed: bool) -> tuple[slice, float, float]:
    """The pixels that the filter needs along one axis, and the box's ends within them."""
    reach = 0 if sealed else _FILTER_REACH * max(length / to, 1) + 1
    first, last = max(math.floor(start - reach), 0), min(math.ceil(start + length + reach), limit)
    return slice(first, last), start - first, min(start + length, last) - first


@cache
def _resizer() -> Any:
    return simd.Resizer()  # it keeps its scratch memory between images


def _with_simd(
    pixels: np.ndarray, channels: int, area: tuple[float, ...], size: tuple[int, int], interpolation: str
) -> np.ndarray:
    left, top, right, bottom = area
    kind = simd.PixelType(channels)
    kernel = simd.FilterType.bilinear if interpolation == "bilinear" else simd.FilterType.catmull_rom
    box = simd.CropBox(left, top, right - left, bottom - top)
    options = simd.ResizeOptions(simd.ResizeAlg.convolution(kernel), use_alpha=False, crop_box=box)
    target = simd.ImageData(*size, kind)
    _resizer().resize(simd.ImageData(pixels.shape[1], pixels.shape[0], kind, pixels.tobytes()), target, options)
    return np.frombuffer(target.get_buffer(), np.uint8).reshape(size[::-1] + pixels.shape[2:])


def _with_pillow(pixels: np.ndarray, area: Any, size: tuple[int, int], interpolation: str) -> np.ndarray:
    if pixels.ndim == 3 and (pixels.dtype != np.uint8 or pixels.shape[2] != 3):
        planes = [_with_pillow(pixels[:, :, n], area, size, interpolation) for n in range(pixels.shape[2])]
        return np.stack(planes, axis=2)
    image = Image.fromarray(pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32))
    resized = np.asarray(image.resize(size, INTERPOLATIONS[interpolation], area))
    if pixels.dtype.kind in "iu" and pixels.dtype != np.uint8:
        resized = resized.round().clip(np.iinfo(pixels.dtype).min, np.iinfo(pixels.dtype).max)
    return resized.astype(pixels.dtype, copy=False)
