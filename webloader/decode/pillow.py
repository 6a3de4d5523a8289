"""Open and convert images with Pillow, under our limits and not the program's."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image, ImageFile, PngImagePlugin, UnidentifiedImageError

from . import jpeg, tiff, webp
from .limits import check_size

# Left to itself, Pillow would also hand PostScript to an outside program.
_FORMATS = ("JPEG", "PNG", "WEBP", "PPM", "BMP", "GIF", "TIFF", "JPEG2000", "AVIF")
_MOST_BANDS = 6  # with more, Pillow also logs an error of its own
# For each of Pillow's modes, what to ask of the strict decoder, and how Pillow unpacks that.
_JPEG_LAYOUTS = {"L": ("GRAY", "L"), "RGB": ("RGB", "RGB"), "CMYK": ("CMYK", "CMYK;I")}


def converted(image: Image.Image, target: str) -> Image.Image:
    """As a viewer shows it: where the target has no alpha, what is transparent lies on white."""
    if is_16_bit(image):  # Pillow would clip it
        image = Image.fromarray((grey_and_alpha(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError('its signed or 32-bit values have no known range. Decode it with decoders={field: "raw"}')
    if target != "RGBA" and image.has_transparency_data:
        layer, image = image.convert("RGBA"), Image.new("RGB", image.size, "white")
        image.paste(layer, mask=layer)
        image.info = {name: value for name, value in layer.info.items() if name != "transparency"}
    return image.convert(target)


def grey_and_alpha(image: Image.Image) -> np.ndarray:
    """Of a 16-bit image, in which one value may stand for transparency."""
    grey = np.asarray(image).astype(np.uint16)
    return np.dstack([grey, (grey != image.info.get("transparency", -1)) * np.uint16(65535)])


def unloaded(data: bytes) -> ImageFile.ImageFile:
    """The image with its header and metadata read, and none of its pixels."""
    if not data:
        raise ValueError("the image is empty")
    if data.startswith(tiff.SIGNATURES) and (page := next(tiff.pages(data))).bands > _MOST_BANDS:
        raise tiff.unsupported(page)
    with _settings():
        try:
            return Image.open(io.BytesIO(data), formats=_FORMATS)
        except (UnidentifiedImageError, KeyError):  # the latter from a Pillow without AVIF
            if data.startswith(tiff.SIGNATURES):
                raise tiff.unsupported(page) from None
            raise ValueError(f"not an image that can be read: it starts with {data[:16]!r}") from None


def loaded(data: bytes, max_pixels: int) -> Image.Image:
    if webp.is_webp(data):  # merely opening one takes the memory for its pixels
        check_size(*webp.shape(data), max_pixels)
    if data.startswith(tiff.SIGNATURES):
        tiff.only_page(data)
    image = unloaded(data)
    check_size(image.height, image.width, max_pixels)
    if data.startswith(jpeg.SIGNATURE) and jpeg.header(data):  # Pillow would fill a missing half with grey
        space, layout = _JPEG_LAYOUTS[image.mode]
        pixels = jpeg.decode(data, space)
        strict = Image.frombytes(image.mode, image.size, pixels.data, "raw", layout)
        strict.info = image.info
        return strict
    with _settings():
        image.load()
    return image


def from_pixels(pixels: np.ndarray, mode: str, like: Image.Image) -> Image.Image:
    """An image of these pixels, with the palette and metadata of another."""
    if mode == "1":  # whose own layout is eight pixels a byte
        image = Image.fromarray(pixels)
    else:
        image = Image.frombytes(mode, pixels.shape[1::-1], np.ascontiguousarray(pixels).data)
    if like.palette is not None and mode in ("P", "PA"):
        image.putpalette(like.getpalette(like.palette.mode) or [], like.palette.mode)
    image.info = like.info.copy()
    return image


def is_16_bit(image: Image.Image) -> bool:
    return image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM"))


@contextmanager
def _settings() -> Iterator[None]:
    """`max_pixels` replaces Pillow's limit, and the program's leniency towards cut files must not apply.

    One chunk of a PNG, such as a printer's colour profile, may be as large as Pillow lets all of them be.
    """
    saved = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES, PngImagePlugin.MAX_TEXT_CHUNK
    Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = None, False
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY
    try:
        yield
    finally:
        Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES, PngImagePlugin.MAX_TEXT_CHUNK = saved
