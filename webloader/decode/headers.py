"""An image's size from its header alone."""

from __future__ import annotations

import struct

from . import jpeg, png, tiff, webp


def image_shape(data: bytes) -> tuple[int, int]:
    """Height and width. `data` may be only the start of the file: if that is too little, this raises."""
    try:
        if data.startswith(jpeg.SIGNATURE):
            return jpeg.shape(data)
        if data.startswith(png.SIGNATURE):
            return png.shape(data)
        if data.startswith(tiff.SIGNATURES):
            return tiff.shape(data)
        if webp.is_webp(data):
            return webp.shape(data)
    except struct.error:
        raise ValueError("the image's header is cut short") from None
    from . import pillow

    image = pillow.unloaded(data)
    if image.format == "PPM" and image.tile[0].offset >= len(data):  # its last number might go on
        raise ValueError("the image's header is cut short")
    return image.height, image.width
