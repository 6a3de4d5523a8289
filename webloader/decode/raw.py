"""The values that an image stores, where Pillow would give what it looks like."""

from __future__ import annotations

import numpy as np
from PIL import Image

from . import crops, pillow, png
from .collate import contiguous
from .headers import TIFF_SIGNATURES, check_size, netpbm_highest, only_page, unsupported_tiff
from .images import orientation

_CODESTREAM = b"\xff\x4f\xff\x51"
_AV1_HIGH_DEPTH = 0x40


def decode_raw(max_pixels: int, crop: crops.Crop | None, data: bytes) -> np.ndarray:
    """A crop blends no values that stand for classes: palette indices, bits, or one band beside another picture."""
    stored = _stored_values(max_pixels, data)
    pixels = orientation(data).upright(stored)
    if crop is None:
        return contiguous(pixels)
    box = crops.plan(crop, *pixels.shape[:2])
    is_mask = pixels.ndim == 2 and pixels.dtype.kind != "f" and crops.shared_boxes.get() is not None
    if is_mask or pillow.unloaded(data).mode in ("1", "P", "PA"):
        box = box._replace(interpolation="nearest")
    return crops.cut(crop, pixels, box)


def _stored_values(max_pixels: int, data: bytes) -> np.ndarray:
    if data.startswith(TIFF_SIGNATURES):
        return _from_tiff(data, max_pixels)
    if data.startswith(png.SIGNATURE) and png.is_16_bit_colour(data):
        check_size(*png.shape(data), max_pixels)
        return png.decode_16_bit_colour(data)
    image = pillow.loaded(data, max_pixels)
    pixels = _array(image)
    if image.format != "MPO" and getattr(image, "is_animated", False):  # an MPO's other frames are previews
        raise _refusal("several frames")
    if image.format == "PNG" and image.mode == "L":
        return _unstretched(pixels, (1 << png.depth(data)) - 1)
    if image.format == "PPM" and (highest := netpbm_highest(data)):
        return _unstretched(pixels, highest)
    if image.format == "JPEG2000" and not _fills_its_type(pixels, data):
        raise _refusal("values that are signed, or of a depth that Pillow lacks")
    if image.format == "AVIF" and data[data.index(b"av1C") + 6] & _AV1_HIGH_DEPTH:
        raise _refusal("more than 8 bits a value")
    return pixels


def _array(image: Image.Image) -> np.ndarray:
    pixels = np.asarray(image)
    if image.mode == "1":  # Pillow's True is the byte 255, where torch expects 1
        return pixels.view(np.uint8) > 0
    return pixels.astype(np.uint16 if pillow.is_16_bit(image) else pixels.dtype.newbyteorder("="))


def _refusal(what: str) -> ValueError:
    return ValueError(f'"raw" would lose values, since it has {what}. Pass a function that reads it in decoders')


def _unstretched(pixels: np.ndarray, highest: int) -> np.ndarray:
    """Pillow stretches values from 0 to `highest` over the range of their type."""
    full = np.iinfo(pixels.dtype).max
    if highest > full:
        raise _refusal("more than 8 bits a colour")
    return pixels if highest == full else (pixels * (highest / full)).round().astype(pixels.dtype)


def _fills_its_type(pixels: np.ndarray, jpeg_2000: bytes) -> bool:
    """After the number of bands, every third byte of the header is a band's sign bit and its depth less one."""
    at = jpeg_2000.index(_CODESTREAM) + 42
    bands = int.from_bytes(jpeg_2000[at - 2 : at])
    return list(jpeg_2000[at : at + 3 * bands : 3]) == [8 * pixels.itemsize - 1] * np.size(pixels[0, 0])


def _from_tiff(data: bytes, max_pixels: int) -> np.ndarray:
    page = only_page(data)
    bands = len(pillow.unloaded(data).getbands())
    if page.bands != bands or (bands > 1 and page.bits > 8) or page.is_premultiplied:
        raise unsupported_tiff(page)
    if page.is_converted:
        raise unsupported_tiff("YCbCr or planar CIELAB colours")
    if data.startswith(b"MM") and page.needs_libtiff and page.bits > 8 and page.kind != "u":
        raise unsupported_tiff(f"{page}, big-endian and compressed or planar")  # Pillow swaps their bytes twice
    image = pillow.loaded(data, max_pixels)
    pixels = _array(image)
    if page.white_is_zero and image.mode in ("1", "L"):  # Pillow inverts no others
        pixels = ~pixels
    if image.mode == "L":
        pixels = _unstretched(pixels, (1 << page.bits) - 1)
    # Pillow has no signed bytes and no unsigned 32-bit values, but keeps their bits.
    return pixels.view(f"{page.kind}{pixels.itemsize}") if page.bits in (8, 32) else pixels
