"""Open and convert images with Pillow, under our limits and not the program's."""

from __future__ import annotations

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from operator import index
from typing import Any

import numpy as np
from PIL import Image, ImageFile, PngImagePlugin, TiffImagePlugin, UnidentifiedImageError

from . import jpeg
from .collate import contiguous
from .headers import (
    TIFF_SIGNATURES,
    TiffPage,
    check_size,
    is_webp,
    netpbm_highest,
    only_page,
    tiff_pages,
    unsupported_tiff,
    webp_shape,
)
from .jpeg import Photo
from .resize import Box, Span, resize

# Left to itself, Pillow would also hand PostScript to an outside program.
_FORMATS = ("JPEG", "PNG", "WEBP", "PPM", "BMP", "GIF", "TIFF", "JPEG2000", "AVIF")
_MOST_BANDS = 6  # with more, Pillow also logs an error of its own
_PHOTOMETRIC = TiffImagePlugin.PHOTOMETRIC_INTERPRETATION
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
    if isinstance(image, TiffImagePlugin.TiffImageFile) and image.tag_v2.get(_PHOTOMETRIC) == 0:
        grey = ~grey  # zero is white, which Pillow heeds only up to 8 bits
    return np.dstack([grey, (grey != image.info.get("transparency", -1)) * np.uint16(65535)])


def colours_16_bit(data: bytes, max_pixels: int) -> np.ndarray | None:
    """Of a colour TIFF or PPM with more than the 8 bits that Pillow keeps."""
    if data.startswith(TIFF_SIGNATURES) and (page := only_page(data)).bands > 1 and page.bits == 16:
        return _tiff_16_bit(data, page, max_pixels)
    if data.startswith((b"P3", b"P6")) and (highest := netpbm_highest(data) or 0) > 255:
        image = unloaded(data)
        check_size(image.height, image.width, max_pixels)
        header = b"P%c %d %d %d\n" % (data[1] - 1, 3 * image.width, image.height, highest)  # of a grey one, P2 or P5
        grey = loaded(header + data[image.tile[0].offset :], 3 * max_pixels)
        return np.asarray(grey).reshape(image.height, image.width, 3)
    return None


def _tiff_16_bit(data: bytes, page: TiffPage, max_pixels: int) -> np.ndarray:
    """Pillow takes each value's high byte. Told the other byte order, it takes the low one."""
    high, low = loaded(data, max_pixels), unloaded(data)
    if page.planar == 2 or page.is_premultiplied or high.mode not in ("RGB", "RGBA"):
        raise ValueError(
            "its 16-bit colours are CMYK, premultiplied or in separate planes, of which Pillow keeps 8 bits. "
            'Decode it as "rgb8", or pass decoders={field: lambda data: tifffile.imread(io.BytesIO(data))}'
        )
    tiles: list[Any] = low.tile
    layout = tiles[0].args[0]  # such as "RGB;16L"
    other_order = {"L": "B", "B": "L", "N": "B" if sys.byteorder == "little" else "L"}[layout[-1]]
    low.tile = [tile._replace(args=(layout[:-1] + other_order, *tile.args[1:])) for tile in tiles]
    with _settings():
        values: np.ndarray = np.asarray(high, np.uint16) << 8 | np.asarray(low)
    return values


def unloaded(data: bytes) -> ImageFile.ImageFile:
    """The image with its header and metadata read, and none of its pixels."""
    if not data:
        raise ValueError("the image is empty")
    page = next(tiff_pages(data)) if data.startswith(TIFF_SIGNATURES) else None
    if page and page.bands > _MOST_BANDS:
        raise unsupported_tiff(page)
    with _settings(libtiff=bool(page and page.needs_libtiff)):
        try:
            return Image.open(io.BytesIO(data), formats=_FORMATS)
        except (UnidentifiedImageError, KeyError):  # the latter from a Pillow without AVIF
            if page:
                raise unsupported_tiff(page) from None
            raise ValueError(f"not an image that can be read: it starts with {data[:16]!r}") from None


def loaded(data: bytes, max_pixels: int) -> Image.Image:
    if is_webp(data):  # merely opening one takes the memory for its pixels
        check_size(*webp_shape(data), max_pixels)
    if data.startswith(TIFF_SIGNATURES) and (page := only_page(data)).bands == page.planar == 2:
        raise unsupported_tiff("grey and alpha in separate planes")  # Pillow would make all of it transparent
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
def _settings(*, libtiff: bool = False) -> Iterator[None]:
    """`max_pixels` replaces Pillow's limit, and the program's leniency towards cut files must not apply.

    One chunk of a PNG, such as a printer's colour profile, may be as large as Pillow lets all of them be.
    """
    saved = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES, PngImagePlugin.MAX_TEXT_CHUNK
    Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = None, False
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY
    saved_libtiff, TiffImagePlugin.READ_LIBTIFF = TiffImagePlugin.READ_LIBTIFF, libtiff
    try:
        yield
    finally:
        Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES, PngImagePlugin.MAX_TEXT_CHUNK = saved
        TiffImagePlugin.READ_LIBTIFF = saved_libtiff


# A PIL image that notes `crop` and `resize`, so that other libraries' transforms reach the kernels unchanged.
#
# Like the images that `Image.open` gives, it loads when its pixels are needed. It then becomes an ordinary image.

_FILTERS = {Image.Resampling.BILINEAR: "bilinear", Image.Resampling.BICUBIC: "bicubic", None: "bicubic"}


class LazyImage(Image.Image):
    def __init__(self, photo: Photo, box: Box, info: dict[Any, Any]) -> None:
        super().__init__()
        self._photo, self._box = photo, box
        self._mode, self._size, self.info = "RGB", (box.columns.count, box.rows.count), info.copy()

    @classmethod
    def of(cls, photo: Photo, info: dict[Any, Any]) -> LazyImage:
        return cls(photo, _unchanged(photo), info)

    def crop(self, box: Any = None) -> Image.Image:
        left, top, right, bottom = (0, 0, *self.size) if box is None else (int(round(edge)) for edge in box)  # noqa: RUF046
        if not (0 <= left < right <= self.width and 0 <= top < bottom <= self.height):
            return super().crop(box)
        rows, columns, interpolation, _ = self._box
        rows = rows._replace(first=rows.first + top, count=bottom - top)
        columns = columns._replace(first=columns.first + left, count=right - left)
        return LazyImage(self._photo, Box(rows, columns, interpolation), self.info)

    def resize(self, size: Any, resample: Any = None, box: Any = None, reducing_gap: Any = None) -> Image.Image:
        width, height = map(index, size)
        spans = rows, columns = self._box[:2]
        is_resized = any(span.length != span.resized for span in spans)
        if is_resized or resample not in _FILTERS or (box, reducing_gap) != (None, None) or min(width, height) < 1:
            return super().resize(size, resample, box, reducing_gap)
        rows = Span.whole(int(rows.start) + rows.first, rows.count, height)
        columns = Span.whole(int(columns.start) + columns.first, columns.count, width)
        return LazyImage(self._photo, Box(rows, columns, _FILTERS[resample]), self.info)

    def copy(self) -> Image.Image:
        return LazyImage(self._photo, self._box, self.info)

    def convert(self, mode: str | None = None, *more: Any, **options: Any) -> Image.Image:
        return self.copy() if mode == "RGB" and not more and not options else super().convert(mode, *more, **options)

    def load(self) -> Any:
        photo, box = self._photo, self._box
        pixels = contiguous(photo.whole()) if box == _unchanged(photo) else resize(photo.pixels_for(box), box)
        self.im = Image.fromarray(pixels).im
        return self.load()

    @property
    def im(self) -> Any:
        self.load()
        return self.im

    @im.setter
    def im(self, core: Any) -> None:
        del self._photo, self._box
        self.__class__ = Image.Image  # type: ignore[assignment]
        self.im = core

    def __eq__(self, other: object) -> bool:  # Pillow's compares the classes too
        self.load()
        return self == other

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.load()
        return self.__reduce_ex__(protocol)


def _unchanged(photo: Photo) -> Box:
    return Box(Span.whole(0, photo.height, photo.height), Span.whole(0, photo.width, photo.width), "bilinear")
