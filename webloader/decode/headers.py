"""What the headers of pictures say, also where Pillow cannot open them."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

# The limit on a picture's size.


def check_size(height: int, width: int, max_pixels: int) -> None:
    if height * width > max_pixels:
        raise ValueError(f"it declares {width}×{height} pixels, over max_pixels={max_pixels:,}. Raise that")


# Turn a picture upright, as its EXIF orientation says.

_TAG = 0x0112
_IN_XMP = rb'tiff:Orientation="\d"|<tiff:Orientation>\d</tiff:Orientation>'


class Orientation(NamedTuple):
    """What to do to the stored pixels: first the reversals, then the transposing."""

    reverses_rows: bool = False
    reverses_columns: bool = False
    transposes: bool = False

    @classmethod
    def of(cls, exif: bytes | None) -> Orientation:
        """EXIF has the form of a TIFF. Viewers pass over one that is damaged."""
        number = 1
        if (exif := (exif or b"").removeprefix(b"Exif\0\0")).startswith(TIFF_SIGNATURES):
            with suppress(ValueError):
                number = next(tiff_pages(exif)).orientation
        return cls(number in (3, 4, 6, 7), number in (2, 3, 7, 8), number in (5, 6, 7, 8))

    def shape(self, height: int, width: int) -> tuple[int, int]:
        """From the stored one to the upright one, or back."""
        return (width, height) if self.transposes else (height, width)

    def upright(self, pixels: np.ndarray) -> np.ndarray:
        """A view."""
        pixels = pixels[:: -1 if self.reverses_rows else 1, :: -1 if self.reverses_columns else 1]
        return pixels.swapaxes(0, 1) if self.transposes else pixels

    def stored(self, rows: slice, columns: slice, height: int, width: int) -> tuple[slice, slice]:
        """Where a part of the upright picture lies in the stored one, which has this size."""
        rows, columns = (columns, rows) if self.transposes else (rows, columns)
        return (
            slice(height - rows.stop, height - rows.start) if self.reverses_rows else rows,
            slice(width - columns.stop, width - columns.start) if self.reverses_columns else columns,
        )

    def upright_image(self, image: Any) -> Any:
        """The same for a PIL image. It loses its tag, so that nobody turns it again."""
        from PIL.Image import Transpose

        steps = Transpose.FLIP_TOP_BOTTOM, Transpose.FLIP_LEFT_RIGHT, Transpose.TRANSPOSE
        for step in (step for step, wanted in zip(steps, self, strict=True) if wanted):
            image = image.transpose(step)
        image.info = self.without_tag(image.info)
        return image

    def without_tag(self, info: dict[Any, Any]) -> dict[Any, Any]:
        """A PIL image's metadata, once the image is upright."""
        if not any(self):
            return info
        from PIL.Image import Exif

        rest = {name: value for name, value in info.items() if name not in ("exif", "XML:com.adobe.xmp")}
        if isinstance(rest.get("xmp"), bytes):
            rest["xmp"] = re.sub(_IN_XMP, b"", rest["xmp"])
        with suppress(Exception):  # the other tags go too if Pillow cannot write them again
            (exif := Exif()).load(info["exif"])
            del exif[_TAG]
            rest["exif"] = exif.tobytes()
        return rest


# Read what a TIFF says of its pages, also where Pillow cannot open it.

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

_INTEGERS = {1: "B", 3: "H", 4: "I", 16: "Q"}
_MOST_PREVIEWS = 64  # each is half the size of the one before


class TiffPage(NamedTuple):
    width: int = 0
    height: int = 0
    slices: int = 1
    bands: int = 1
    bits: int = 1
    sample_format: int = 1
    photometric: int = 0
    extra_sample: int = 0
    orientation: int = 1
    subfile_type: int = 0
    compression: int = 1
    planar: int = 1

    @property
    def kind(self) -> str:
        """As NumPy's `dtype.kind`."""
        return {2: "i", 3: "f", 5: "c", 6: "c"}.get(self.sample_format, "u")

    @property
    def white_is_zero(self) -> bool:
        return self.photometric == 0

    @property
    def is_premultiplied(self) -> bool:
        return self.extra_sample == 1

    @property
    def needs_libtiff(self) -> bool:
        """Pillow's own reader knows no compression, and takes separate planes to hold plain bytes."""
        return self.compression != 1 or (self.planar == 2 and (self.bits != 8 or self.bands == 1))

    @property
    def is_converted(self) -> bool:
        """Whether Pillow changes its colours: YCbCr outside a JPEG, and CIELAB in separate planes."""
        return (self.photometric == 6 and self.compression not in (6, 7)) or (self.photometric, self.planar) == (8, 2)

    @property
    def is_preview(self) -> bool:
        return bool(self.subfile_type & 1)

    def __str__(self) -> str:
        kind = {"u": "unsigned", "i": "signed", "f": "floating-point", "c": "complex"}[self.kind]
        bands = f"{self.bands} band{'s' * (self.bands > 1)} of {self.bits}-bit {kind} values"
        return bands + " with premultiplied alpha" * self.is_premultiplied


_TAGS = dict(zip((256, 257, 32997, 277, 258, 339, 262, 338, 274, 254, 259, 284), TiffPage._fields, strict=True))


def unsupported_tiff(content: TiffPage | str) -> ValueError:
    return ValueError(
        f"it is a TIFF with {content}, which Pillow cannot give as they are stored. "
        "Pass decoders={field: lambda data: tifffile.imread(io.BytesIO(data))}"
    )


def tiff_shape(data: bytes) -> tuple[int, int]:
    page = next(tiff_pages(data))
    # In this format alone, Pillow applies the orientation.
    return (page.width, page.height) if 5 <= page.orientation <= 8 else (page.height, page.width)


def only_page(data: bytes) -> TiffPage:
    """Refuses a file with other pages than its previews, of which Pillow would give the first alone."""
    page, *others = islice(tiff_pages(data), _MOST_PREVIEWS)
    if page.slices > 1 or not all(other.is_preview for other in others):
        raise unsupported_tiff("several pages")
    return page


def tiff_pages(data: bytes) -> Iterator[TiffPage]:
    """Where a tag has a value for each band, the first stands for all."""
    order, big = "<" if data[:2] == b"II" else ">", b"+" in data[2:4]
    offset, count = ("Q", "Q") if big else ("I", "H")
    word = struct.calcsize(offset)

    def read(form: str, at: int) -> tuple[int, ...]:
        if at + struct.calcsize(order + form) > len(data):
            raise ValueError("the TIFF is cut short")
        return struct.unpack_from(order + form, data, at)

    (start,), seen = read(offset, word), set()
    while start not in seen:
        seen |= {0, start}
        first, step, found = start + struct.calcsize(count), 4 + 2 * word, {}
        end = first + read(count, start)[0] * step
        for entry in range(first, end, step):
            tag, kind, values, place = read(f"HH2{offset}", entry)
            if tag in _TAGS and values and (form := _INTEGERS.get(kind)):
                inline = values * struct.calcsize(form) <= word
                (found[_TAGS[tag]],) = read(form, entry + 4 + word if inline else place)
        yield TiffPage(**found)
        (start,) = read(offset, end)


# What the header of a WebP file says.

_HAS_EXIF = 8  # among an extended file's flags


def is_webp(data: bytes) -> bool:
    return data[:4] == b"RIFF" and data[8:15] == b"WEBPVP8"


def webp_shape(data: bytes) -> tuple[int, int]:
    """Height and width. Pillow would want the whole file, and make a canvas for it."""
    try:
        return _webp_canvas(data)
    except struct.error:
        raise ValueError("the image's header is cut short") from None


def webp_exif(data: bytes) -> bytes | None:
    """It comes after the pixels."""
    if data[15:16] != b"X" or not data[20] & _HAS_EXIF:
        return None
    at = 12
    while at + 8 <= len(data):
        kind, length = struct.unpack_from("<4sI", data, at)
        if kind == b"EXIF" and at + 8 + length <= len(data):
            return data[at + 8 : at + 8 + length]
        at += 8 + length + length % 2
    if len(data) < 8 + int.from_bytes(data[4:8], "little"):
        raise ValueError("the image is cut short")
    return None


def _webp_canvas(data: bytes) -> tuple[int, int]:
    if data[15:16] == b"X":  # extended
        width, height = (int.from_bytes(side, "little") + 1 for side in struct.unpack_from("3s3s", data, 24))
        return height, width
    if data[15:16] == b"L":  # lossless
        (sides,) = struct.unpack_from("<I", data, 21)
        return (sides >> 14 & 0x3FFF) + 1, (sides & 0x3FFF) + 1
    width, height = struct.unpack_from("<HH", data, 26)
    return height & 0x3FFF, width & 0x3FFF


# The highest value that a PGM or PPM may hold.

_NETPBM = re.compile(rb"P[2356](?:(?:\s|#[^\r\n]*+)++(\d+)){3}")


def netpbm_highest(data: bytes) -> int | None:
    return int(header[1]) if (header := _NETPBM.match(data)) else None
