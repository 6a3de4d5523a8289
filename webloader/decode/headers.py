"""An image's size and orientation from its header alone."""

from __future__ import annotations

import struct

from . import jpeg, png, tiff, webp
from .orientation import Orientation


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
    if webp.is_webp(data):
        return Orientation.of(webp.exif(data))
    if data[4:8] != b"ftyp":
        return Orientation()
    from . import pillow

    return Orientation.of(pillow.unloaded(data).info.get("exif"))  # where Pillow puts an AVIF's rotation


def _stored_shape(data: bytes) -> tuple[int, int]:
    if data.startswith(jpeg.SIGNATURE):
        return jpeg.shape(data)
    if data.startswith(png.SIGNATURE):
        return png.shape(data)
    if data.startswith(tiff.SIGNATURES):
        return tiff.shape(data)
    if webp.is_webp(data):
        return webp.shape(data)
    from . import pillow

    image = pillow.unloaded(data)
    if image.format == "PPM" and image.tile[0].offset >= len(data):  # its last number might go on
        raise ValueError("the image's header is cut short")
    return image.height, image.width
