"""A JPEG of which no more is decoded than is needed, though all of it is checked."""

from __future__ import annotations

from contextvars import ContextVar

import numpy as np

from .. import kernels
from . import jpeg
from .limits import check_size
from .orientation import Orientation
from .resize import Box

# simplejpeg is told a size and not a factor. With a shorter side than this, it could pick another factor.
_SHORTEST_REDUCED = 16

# Where this holds a list, photos may reach users' functions undecoded. Each is then added, with its field.
undecoded: ContextVar[list[tuple[str, Photo]] | None] = ContextVar("undecoded", default=None)


class Photo:
    """Its size, its pixels and the boxes in it are those of the upright picture."""

    def __init__(self, data: bytes, target: str, height: int, width: int, is_grey: bool) -> None:
        self.orientation, self._stored_shape = Orientation.of(jpeg.exif(data)), (height, width)
        self.height, self.width = self.orientation.shape(height, width)
        self._data, self._target, self._channels = data, target, 1 if is_grey else 3
        self._checked = False
        self._whole: np.ndarray | None = None

    @classmethod
    def open(cls, data: bytes, target: str, max_pixels: int) -> Photo | None:
        """`target` is one of Pillow's modes. None for what Pillow must decode."""
        header = jpeg.header(data) if data.startswith(jpeg.SIGNATURE) else None
        # Pillow's grey is weighted from RGB, and its CMYK is converted differently.
        if header is None or header[2] in ("CMYK", "YCCK") or (target == "L" and header[2] != "Gray"):
            return None
        height, width, space = header
        check_size(height, width, max_pixels)
        return cls(data, target, height, width, space == "Gray")

    @property
    def largest_factor(self) -> int:
        return 8 if min(self.height, self.width) >= _SHORTEST_REDUCED else 1

    def reduced(self, box: Box, factor: int) -> Box:
        """The same box in the shrunk picture, whose last stored row and column may stand for fewer pixels."""
        reverses = self.orientation.shape(*self.orientation[:2])
        rows, columns = (
            span._replace(start=(span.start + is_reversed * (-side % factor)) / factor, length=span.length / factor)
            for span, side, is_reversed in zip(box[:2], (self.height, self.width), reverses, strict=True)
        )
        return box._replace(rows=rows, columns=columns)

    def whole(self) -> np.ndarray:
        if self._whole is None:
            self._whole, self._checked = self._by_library(1), True
        return self._whole

    def pixels_for(self, box: Box, factor: int = 1) -> np.ndarray:
        """The picture, shrunk by `factor`. Only the pixels that `box` needs are sure to be set."""
        # A recipe that comes back for a second crop is likely to take many, and then one whole decode is cheaper.
        if not self._checked:
            rows, columns = box.rows.needed(box.interpolation), box.columns.needed(box.interpolation)
            if (pixels := self._by_kernel(rows, columns, factor)) is not None:
                return pixels
        return self.whole() if factor == 1 else self._by_library(factor)

    def check(self) -> None:
        """Raise if it is damaged."""
        if not self._checked and self._by_kernel(slice(0, 0), slice(0, 0), 1) is None:
            self.whole()

    def _by_kernel(self, rows: slice, columns: slice, factor: int) -> np.ndarray | None:
        if not kernels.instructions or self._target == "RGBA":
            return None
        height, width = (-(-side // factor) for side in self._stored_shape)
        rows, columns = self.orientation.stored(rows, columns, height, width)
        pixels = np.empty((self._channels, height, width), np.uint8).transpose(1, 2, 0)
        if not kernels.native.decode_jpeg(self._data, factor, rows.start, columns.start, pixels[rows, columns]):
            return None
        self._checked = True
        if self._channels == 1:
            pixels = pixels[:, :, 0] if self._target == "L" else np.broadcast_to(pixels, (height, width, 3))
        return self.orientation.upright(pixels)

    def _by_library(self, factor: int) -> np.ndarray:
        least = [-(-side // factor) for side in self._stored_shape] if factor > 1 else []
        pixels = jpeg.decode(self._data, "GRAY" if self._target == "L" else self._target, *least)
        return self.orientation.upright(pixels[:, :, 0] if self._target == "L" else pixels)
