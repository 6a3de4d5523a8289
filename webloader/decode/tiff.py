"""Read what a TIFF says of its pages, also where Pillow cannot open it."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

_INTEGERS = {1: "B", 3: "H", 4: "I", 16: "Q"}
_MOST_PREVIEWS = 64  # each is half the size of the one before


class Page(NamedTuple):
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
    def is_compressed(self) -> bool:
        return self.compression != 1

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


_TAGS = dict(zip((256, 257, 32997, 277, 258, 339, 262, 338, 274, 254, 259, 284), Page._fields, strict=True))


def unsupported(content: Page | str) -> ValueError:
    return ValueError(
        f"it is a TIFF with {content}, which Pillow cannot give as they are stored. "
        "Pass decoders={field: lambda data: tifffile.imread(io.BytesIO(data))}"
    )


def shape(data: bytes) -> tuple[int, int]:
    page = next(pages(data))
    # In this format alone, Pillow applies the orientation.
    return (page.width, page.height) if 5 <= page.orientation <= 8 else (page.height, page.width)


def only_page(data: bytes) -> Page:
    """Refuses a file with other pages than its previews, of which Pillow would give the first alone."""
    page, *others = islice(pages(data), _MOST_PREVIEWS)
    if page.slices > 1 or not all(other.is_preview for other in others):
        raise unsupported("several pages")
    return page


def pages(data: bytes) -> Iterator[Page]:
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
        yield Page(**found)
        (start,) = read(offset, end)
