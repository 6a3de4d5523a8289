"""An image's size from its header alone, and the limit on it."""

from __future__ import annotations

import struct

from . import jpeg, png, tiff


def image_shape(data: bytes) -> tuple[int, int]:
    """Height and width. `data` may be only the start of the file: if that is too little, this raises."""
    try:
        if data.startswith(jpeg.SIGNATURE):
            return jpeg.shape(data)
        if data.startswith(png.SIGNATURE):
            return png.shape(data)
        if data.startswith(tiff.SIGNATURES):
            return tiff.shape(data)
        if is_webp(data):
            return _webp_shape(data)
    except struct.error:
        raise ValueError("the image's header is cut short") from None
    from . import pillow

    image = pillow.unloaded(data)
    if image.format == "PPM" and image.tile[0].offset >= len(data):  # its last number might go on
        raise ValueError("the image's header is cut short")
    return image.height, image.width


def check_size(height: int, width: int, max_pixels: int) -> None:
    if height * width > max_pixels:
        raise ValueError(f"it declares {width}×{height} pixels, over max_pixels={max_pixels:,}. Raise that")


def is_webp(data: bytes) -> bool:
    return data[:4] == b"RIFF" and data[8:15] == b"WEBPVP8"


def _webp_shape(data: bytes) -> tuple[int, int]:
    """Pillow would want the whole file, and make a canvas for it."""
    if data[15:16] == b"X":  # extended
        width, height = (int.from_bytes(side, "little") + 1 for side in struct.unpack_from("3s3s", data, 24))
        return height, width
    if data[15:16] == b"L":  # lossless
        (sides,) = struct.unpack_from("<I", data, 21)
        return (sides >> 14 & 0x3FFF) + 1, (sides & 0x3FFF) + 1
    width, height = struct.unpack_from("<HH", data, 26)
    return height & 0x3FFF, width & 0x3FFF
