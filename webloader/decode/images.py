"""Decode images: JPEG and PNG with fast codecs, and whatever those cannot do with Pillow.

Each codec's library is imported where it is first needed, so that a worker without images never loads it.
"""

from __future__ import annotations

import struct
from typing import Any

import numpy as np

from . import jpeg, png
from .collate import Unscaled, contiguous
from .crops import Crop, cut, plan, reduction
from .headers import TIFF_SIGNATURES, Orientation, check_size, is_webp, tiff_shape, webp_exif, webp_shape
from .jpeg import Photo, undecoded

# For each mode of arrays, Pillow's name for it.
ARRAY_MODES = {"rgb": "RGB", "gray": "L", "rgba": "RGBA", "rgb8": "RGB", "gray8": "L", "rgba8": "RGBA"}
MODES = (*ARRAY_MODES, "PIL")

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def array_type(mode: str, height: int, width: int) -> tuple[tuple[int, ...], type]:
    """The shape and type of an image in a batch."""
    channels = len(ARRAY_MODES[mode])
    return (height, width, channels)[: 2 if channels == 1 else 3], np.uint8 if mode[-1] == "8" else np.float32


def decode_array(
    mode: str, max_pixels: int, crop: Crop | None, data: bytes, out: np.ndarray | None = None
) -> np.ndarray:
    """`crop` is applied while the pixels are bytes. Its result goes into `out`, if that is given."""
    target, as_bytes = ARRAY_MODES[mode], mode[-1] == "8"
    if photo := Photo.open(data, target, max_pixels):
        pixels = _cut_photo(photo, crop, out) if crop else contiguous(photo.whole())
    else:
        pixels = _other_format(data, target, max_pixels, keeps_16_bits=not as_bytes)
        pixels = cut(crop, pixels, plan(crop, *pixels.shape[:2]), out) if crop else contiguous(pixels)
        if pixels.dtype != np.uint8:
            return pixels.clip(0, 1, out=pixels)  # bicubic overshoots
    return pixels if as_bytes or pixels is out else pixels.view(Unscaled)


def decode_pil(field: str, max_pixels: int, crop: Crop | None, data: bytes) -> Any:
    from . import pillow
    from .pillow import LazyImage

    photo = Photo.open(data, "RGB", max_pixels)
    if photo is None:
        image = pillow.converted(pillow.loaded(data, max_pixels), "RGB")
        image = orientation(data).upright_image(image)
        return crop(image) if crop else image
    header = pillow.unloaded(data)
    header.info = photo.orientation.without_tag(header.info)
    if not crop and (to_check := undecoded.get()) is not None:
        to_check.append((field, photo))
        return LazyImage.of(photo, header.info)
    return pillow.from_pixels(_cut_photo(photo, crop) if crop else contiguous(photo.whole()), "RGB", like=header)


def _cut_photo(photo: Photo, crop: Crop, out: np.ndarray | None = None) -> np.ndarray:
    box = plan(crop, photo.height, photo.width)
    if (factor := min(reduction(box), photo.largest_factor)) > 1:
        box = photo.reduced(box, factor)
    return cut(crop, photo.pixels_for(box, factor), box, out)


def _other_format(data: bytes, target: str, max_pixels: int, *, keeps_16_bits: bool) -> np.ndarray:
    """Upright bytes, or floats from 0 to 1."""
    stored, pixels = data, None
    if data.startswith(png.SIGNATURE):
        check_size(*png.shape(data), max_pixels)
        if (pixels := png.decode(data, len(target))) is not None:  # which gives up on any EXIF
            return pixels
        data = png.without_metadata(data)
        if keeps_16_bits and png.is_16_bit_colour(data):
            pixels = _as_floats(png.decode_16_bit_colour(data), target)
        elif len(data) < len(stored):
            pixels = png.decode(data, len(target))
    if pixels is None:
        from . import pillow

        if keeps_16_bits and (colours := pillow.colours_16_bit(data, max_pixels)) is not None:
            return _as_floats(colours, target)
        image = pillow.loaded(data, max_pixels)
        if keeps_16_bits and pillow.is_16_bit(image):
            pixels = _as_floats(pillow.grey_and_alpha(image), target)
        else:
            pixels = np.array(pillow.converted(image, target))
    return orientation(stored).upright(pixels)


def _as_floats(values: np.ndarray, target: str) -> np.ndarray:
    """From 16-bit grey or RGB, each with or without alpha, as `pillow.converted` does it for bytes."""
    floats = values.astype(np.float32) / 65535
    has_alpha = floats.shape[2] % 2 == 0
    colours, alpha = (floats[:, :, :-1], floats[:, :, -1:]) if has_alpha else (floats, np.ones_like(floats[:, :, :1]))
    if target == "RGBA":
        return np.concatenate([np.broadcast_to(colours, (*floats.shape[:2], 3)), alpha], 2)
    colours = colours * alpha + (1 - alpha)
    if target == "L":
        return np.asarray(colours[:, :, 0] if colours.shape[2] == 1 else colours @ _LUMA)
    return np.asarray(colours.repeat(3 // colours.shape[2], 2))


# An image's size and orientation from its header alone.


def image_shape(data: bytes) -> tuple[int, int]:
    """Height and width, once it is upright. `data` may be only the start of the file: if too little, this raises."""
    try:
        shape = _stored_shape(data)
    except struct.error:
        raise ValueError("the image's header is cut short") from None
    return orientation(data).shape(*shape)


def orientation(data: bytes) -> Orientation:
    """What is left for us to apply. Pillow turns a TIFF itself."""
    if data.startswith(jpeg.SIGNATURE):
        return Orientation.of(jpeg.exif(data))
    if data.startswith(png.SIGNATURE):
        return Orientation.of(png.exif(data))
    if is_webp(data):
        return Orientation.of(webp_exif(data))
    if data[4:8] != b"ftyp":
        return Orientation()
    from . import pillow

    return Orientation.of(pillow.unloaded(data).info.get("exif"))  # where Pillow puts an AVIF's rotation


def _stored_shape(data: bytes) -> tuple[int, int]:
    if data.startswith(jpeg.SIGNATURE):
        return jpeg.shape(data)
    if data.startswith(png.SIGNATURE):
        return png.shape(data)
    if data.startswith(TIFF_SIGNATURES):
        return tiff_shape(data)
    if is_webp(data):
        return webp_shape(data)
    from . import pillow

    image = pillow.unloaded(data)
    if image.format == "PPM" and image.tile[0].offset >= len(data):  # its last number might go on
        raise ValueError("the image's header is cut short")
    return image.height, image.width
