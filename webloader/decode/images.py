"""Decode images: JPEG and PNG with fast codecs, and whatever those cannot do with Pillow."""

from __future__ import annotations

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyspng
from PIL import Image, ImageFile, UnidentifiedImageError

from .collate import Unscaled
from .crops import Crop, cut, plan, reduction
from .jpeg import decode_jpeg, jpeg_header

ARRAY_MODES = {"rgb": "RGB", "gray": "L", "rgba": "RGBA", "rgb8": "RGB", "gray8": "L", "rgba8": "RGBA"}
MODES = (*ARRAY_MODES, "PIL")

_JPEG, _PNG = b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_PNG_HEADER = struct.Struct(">16xIIBB")
# Left to itself, Pillow would also hand PostScript to an outside program.
_FORMATS = ("JPEG", "PNG", "WEBP", "PPM", "BMP", "GIF", "TIFF", "AVIF")


def decode_image(mode: str, max_pixels: int, crop: Crop | None, data: bytes) -> Any:
    """`crop` is applied while the pixels are bytes, and may shrink a JPEG as it is decoded."""
    if mode == "PIL":
        return _converted(_load(data, max_pixels), "RGB")
    if mode == "raw":
        return _stored(_load(data, max_pixels))
    target = ARRAY_MODES[mode]
    pixels = _fast_jpeg(data, target, max_pixels, crop) if data[:3] == _JPEG else None
    if pixels is None:
        pixels = _fast_png(data, target, max_pixels) if data[:16] == _PNG else None
        if pixels is None:
            pixels = np.array(_converted(_load(data, max_pixels), target))
        if crop is not None:
            pixels = cut(crop, pixels, plan(crop, *pixels.shape[:2]))
    return pixels if mode[-1] == "8" else pixels.view(Unscaled)


def _check_size(height: int, width: int, max_pixels: int) -> None:
    if height * width > max_pixels:
        raise ValueError(f"it declares {width}×{height} pixels, over max_pixels={max_pixels:,}. Raise that")


def _fast_jpeg(data: bytes, target: str, max_pixels: int, crop: Crop | None) -> np.ndarray | None:
    header = jpeg_header(data)
    # Pillow's grey is weighted from RGB, and its CMYK is converted differently.
    if header is None or header[2] in ("CMYK", "YCCK") or (target == "L" and header[2] != "Gray"):
        return None
    height, width, _ = header
    _check_size(height, width, max_pixels)
    box = plan(crop, height, width) if crop else None
    factor = reduction(box) if box else 1
    pixels = decode_jpeg(data, "GRAY" if target == "L" else target, -(-height // factor), -(-width // factor))
    if target == "L":
        pixels = pixels[:, :, 0]
    return cut(crop, pixels, box if factor == 1 else box.reduced(factor)) if crop and box else pixels


def _fast_png(data: bytes, target: str, max_pixels: int) -> np.ndarray | None:
    width, height, depth, colour = _PNG_HEADER.unpack_from(data)
    _check_size(height, width, max_pixels)
    # In other formats than these, pyspng and Pillow disagree on transparency or on scaling.
    if depth <= 8 and (target == "RGB" or (target, colour, depth) in (("L", 0, 8), ("RGBA", 6, 8))):
        try:
            pixels: np.ndarray = pyspng.load(data, target)
        except RuntimeError:  # Pillow has the last word, and the better message
            return None
        return pixels
    return None


def _load(data: bytes, max_pixels: int) -> Image.Image:
    if not data:
        raise ValueError("the image is empty")
    with _pillow_settings():
        try:
            image = Image.open(io.BytesIO(data), formats=_FORMATS)
        except (UnidentifiedImageError, KeyError):  # the latter from a Pillow without AVIF
            raise ValueError(f"not an image that can be read: it starts with {data[:16]!r}") from None
        _check_size(image.height, image.width, max_pixels)
        if data[:3] == _JPEG and (header := jpeg_header(data)):
            # Pillow fills a missing half with grey, so let the strict decoder look first.
            decode_jpeg(data, "CMYK" if header[2] in ("CMYK", "YCCK") else "GRAY", 1, 1)
        image.load()
    return image


@contextmanager
def _pillow_settings() -> Iterator[None]:
    """`max_pixels` replaces Pillow's limit, and the program's leniency towards cut files must not apply."""
    saved = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES
    Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = None, False
    try:
        yield
    finally:
        Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = saved


def _is_16_bit(image: Image.Image) -> bool:
    return image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM"))


def _converted(image: Image.Image, target: str) -> Image.Image:
    if _is_16_bit(image):  # Pillow would clip it
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError('its 32-bit values have no known range. Decode it with decoders={field: "raw"}')
    elif image.mode == "P" and "transparency" in image.info:  # going straight to RGB makes Pillow warn
        image = image.convert("RGBA")
    return image.convert(target)


def _stored(image: Image.Image) -> np.ndarray:
    pixels = np.asarray(image)
    return pixels.astype(np.uint16 if _is_16_bit(image) else pixels.dtype.newbyteorder("="))
