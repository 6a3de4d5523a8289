"""A PIL image that notes `crop` and `resize`, so that other libraries' transforms reach the kernels unchanged.

Like the images that `Image.open` gives, it loads when its pixels are needed. It then becomes an ordinary image.
"""

from __future__ import annotations

from operator import index
from typing import Any

from PIL import Image

from .collate import contiguous
from .photo import Photo
from .resize import Box, Span, resize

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
