"""Decode images: JPEG and PNG with fast codecs, and whatever those cannot do with Pillow.

Each codec's library is imported where it is first needed, so that a worker without images never loads it.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from . import png
from .collate import Unscaled
from .crops import Crop, cut, plan, reduction
from .limits import check_size
from .photo import Photo, undecoded

# For each mode of arrays, Pillow's name for it.
ARRAY_MODES = {"rgb": "RGB", "gray": "L", "rgba": "RGBA", "rgb8": "RGB", "gray8": "L", "rgba8": "RGBA"}
MODES = (*ARRAY_MODES, "PIL")


def array_type(mode: str, height: int, width: int) -> tuple[tuple[int, ...], type]:
    """The shape and type of an image in a batch."""
    channels = len(ARRAY_MODES[mode])
    return (height, width, channels)[: 2 if channels == 1 else 3], np.uint8 if mode[-1] == "8" else np.float32


def decode_array(
    mode: str, max_pixels: int, crop: Crop | None, data: bytes, out: np.ndarray | None = None
) -> np.ndarray:
    """`crop` is applied while the pixels are bytes. Its result goes into `out`, if that is given."""
    target = ARRAY_MODES[mode]
    if photo := Photo.open(data, target, max_pixels):
        pixels = _cut_photo(photo, crop, out) if crop else photo.whole()
    else:
        pixels = _other_format(data, target, max_pixels)
        if crop:
            pixels = cut(crop, pixels, plan(crop, *pixels.shape[:2]), out)
    return pixels if mode[-1] == "8" or pixels is out else pixels.view(Unscaled)


def decode_pil(field: str, max_pixels: int, crop: Crop | None, data: bytes) -> Any:
    from . import pillow
    from .lazy import LazyImage

    photo = Photo.open(data, "RGB", max_pixels)
    if photo is None:
        image = pillow.decode(data, "RGB", max_pixels)
        return crop(image) if crop else image
    header = pillow.unloaded(data)
    if not crop and (to_check := undecoded.get()) is not None:
        to_check.append((field, photo))
        return LazyImage.of(photo, header.info)
    return pillow.from_pixels(_cut_photo(photo, crop) if crop else photo.whole(), "RGB", like=header)


def _cut_photo(photo: Photo, crop: Crop, out: np.ndarray | None = None) -> np.ndarray:
    box = plan(crop, photo.height, photo.width)
    if (factor := min(reduction(box), photo.largest_factor)) > 1:
        box = box.reduced(factor)
    return cut(crop, photo.pixels_for(box, factor), box, out)


def _other_format(data: bytes, target: str, max_pixels: int) -> np.ndarray:
    if data.startswith(png.SIGNATURE):
        check_size(*png.shape(data), max_pixels)
        if (pixels := png.decode(data, len(target))) is not None:
            return pixels
        data = png.without_metadata(data)
    from . import pillow

    return np.array(pillow.decode(data, target, max_pixels))
