"""Decode images: JPEG and PNG with fast codecs, and whatever those cannot do with Pillow.

Each codec's library is imported where it is first needed, so that a worker without images never loads it.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from . import jpeg, png
from .collate import Unscaled
from .crops import Crop, cut, plan, reduction
from .limits import check_size

ARRAY_MODES = {"rgb": "RGB", "gray": "L", "rgba": "RGBA", "rgb8": "RGB", "gray8": "L", "rgba8": "RGBA"}
MODES = (*ARRAY_MODES, "PIL")


def decode_image(mode: str, max_pixels: int, crop: Crop | None, data: bytes) -> Any:
    """`crop` is applied while the pixels are bytes, and may shrink a JPEG as it is decoded."""
    if mode == "PIL":
        return _pil_image(data, max_pixels, crop)
    target = ARRAY_MODES[mode]
    pixels = _fast_jpeg(data, target, max_pixels, crop) if data.startswith(jpeg.SIGNATURE) else None
    if pixels is None:
        pixels = _fast_png(data, target, max_pixels) if data.startswith(png.SIGNATURE) else None
        if pixels is None:
            from . import pillow

            pixels = np.array(pillow.decode(data, target, max_pixels))
        if crop is not None:
            pixels = cut(crop, pixels, plan(crop, *pixels.shape[:2]))
    return pixels if mode[-1] == "8" else pixels.view(Unscaled)


def _pil_image(data: bytes, max_pixels: int, crop: Crop | None) -> Any:
    from . import pillow

    pixels = _fast_jpeg(data, "RGB", max_pixels, crop) if data.startswith(jpeg.SIGNATURE) else None
    if pixels is not None:
        return pillow.from_pixels(pixels, "RGB", like=pillow.unloaded(data))
    image = pillow.decode(data, "RGB", max_pixels)
    return crop(image) if crop else image


def _fast_jpeg(data: bytes, target: str, max_pixels: int, crop: Crop | None) -> np.ndarray | None:
    header = jpeg.header(data)
    # Pillow's grey is weighted from RGB, and its CMYK is converted differently.
    if header is None or header[2] in ("CMYK", "YCCK") or (target == "L" and header[2] != "Gray"):
        return None
    height, width, _ = header
    check_size(height, width, max_pixels)
    box = plan(crop, height, width) if crop else None
    factor = reduction(crop, box) if crop and box else 1
    pixels = jpeg.decode(data, "GRAY" if target == "L" else target, -(-height // factor), -(-width // factor))
    if target == "L":
        pixels = pixels[:, :, 0]
    return cut(crop, pixels, box if factor == 1 else box.reduced(factor)) if crop and box else pixels


def _fast_png(data: bytes, target: str, max_pixels: int) -> np.ndarray | None:
    height, width = png.shape(data)
    check_size(height, width, max_pixels)
    return png.decode(data, target)
