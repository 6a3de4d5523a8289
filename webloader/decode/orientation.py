"""Turn a picture upright, as its EXIF orientation says."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from . import tiff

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
        if (exif := (exif or b"").removeprefix(b"Exif\0\0")).startswith(tiff.SIGNATURES):
            with suppress(ValueError):
                number = next(tiff.pages(exif)).orientation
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
