"""Crops with torchvision's geometry, which a decoder can plan from an image's header alone."""

from __future__ import annotations

import math
import random
import sys
from contextvars import ContextVar
from typing import Any

import numpy as np

from ..common import checks
from .collate import store
from .resize import INTERPOLATIONS, Box, Span, resize

Size = int | tuple[int, int]

# The decoder's own reduction is a cruder filter than ours, so leave ours at least this factor to do.
_REDUCING_GAP = 2

# Where crops are a task's only functions they draw from a generator of their own, and leave the program's alone.
generator: ContextVar[Any] = ContextVar("generator", default=random)
# Where a sample's pictures must line up, the first box that was drawn for each kind of crop, and its picture's size.
shared_boxes: ContextVar[dict[Any, tuple[Box, int, int]] | None] = ContextVar("shared_boxes", default=None)


class Crop:
    def __init__(self, size: Size, interpolation: str) -> None:
        sides = checks.as_list(size)
        if len(sides) not in (1, 2):
            raise ValueError(f"size={size!r} must be a number or (height, width).")
        self._height, self._width = checks.whole("size", sides[0]), checks.whole("size", sides[-1])
        self._interpolation: str = checks.one_of("interpolation", interpolation, INTERPOLATIONS)

    def _plan(self, height: int, width: int) -> Box:
        raise NotImplementedError

    def __call__(self, image: Any) -> Any:
        """Crop a PIL image, an H×W or H×W×C array of any depth, or a T×H×W×C clip, whose frames share one box."""
        if _is_pil(image):
            from .pillow import from_pixels

            if self._interpolation != "nearest" and image.mode not in ("L", "RGB", "RGBA", "F"):
                image = image.convert("RGB")
            return from_pixels(self(np.asarray(image)), image.mode, like=image)
        if isinstance(image, np.ndarray) and image.ndim == 4 and len(image) and not _lacks_channels(*image.shape[1:]):
            box = plan(self, *image.shape[1:3])
            return np.stack([cut(self, frame, box) for frame in image])
        if not isinstance(image, np.ndarray) or image.ndim not in (2, 3):
            remedy = ' Name the decoder for its extension, as in decoders={"avif": "rgb8"}.' * isinstance(image, bytes)
            found = f"an array of shape {image.shape}" if isinstance(image, np.ndarray) else type(image).__name__
            raise TypeError(f"{type(self).__name__} needs a decoded image, not {found}.{remedy}")
        if image.ndim == 3 and _lacks_channels(*image.shape):
            raise ValueError(
                f"{type(self).__name__} takes H×W×C, but {image.shape} looks like T×H×W or C×H×W. "
                "Give a grey clip a last axis of 1, or move the channels last."
            )
        return cut(self, image, plan(self, *image.shape[:2]))


def _lacks_channels(first: int, second: int, last: int) -> bool:
    """Whether the last two axes look more like a picture's sides than the first two do."""
    return last >= 16 and first * second > 0 and abs(math.log(last / second)) < abs(math.log(first / second))


def _is_pil(value: object) -> bool:
    module = sys.modules.get("PIL.Image")
    return module is not None and isinstance(value, module.Image)


def fusable(transform: object) -> Crop | None:
    """The transform, if it is a crop whose call a subclass has not changed."""
    return transform if isinstance(transform, Crop) and type(transform).__call__ is Crop.__call__ else None


def plan(crop: Crop, height: int, width: int) -> Box:
    boxes = shared_boxes.get()
    if boxes is None or not isinstance(crop, RandomResizedCrop):
        return crop._plan(height, width)
    kind = type(crop), tuple(crop._scale), tuple(crop._ratio), crop._flip, crop._height / crop._width
    if kind not in boxes:
        boxes[kind] = crop._plan(height, width), height, width
    box, first_height, first_width = boxes[kind]
    rows = _in_proportion(box.rows, first_height, height, crop._height)
    columns = _in_proportion(box.columns, first_width, width, crop._width)
    return Box(rows, columns, crop._interpolation, box.flip)


def _in_proportion(span: Span, side: int, other_side: int, resized: int) -> Span:
    """The same part of a picture of another size, such as a mask at half the resolution."""
    start, stop = (round(edge * other_side / side) for edge in (span.start, span.start + span.length))
    start = min(start, other_side - 1)
    return Span.whole(start, max(stop - start, 1), resized)


def is_for_masks(crop: Crop) -> bool:
    return crop._interpolation == "nearest"


def size_of(crop: Crop) -> tuple[int, int]:
    return crop._height, crop._width


def reduction(box: Box) -> int:
    """The factor by which a JPEG may be shrunk while it is decoded."""
    if box.interpolation == "nearest":  # shrinking would blend pixels
        return 1
    room = min(box.rows.length / box.rows.resized, box.columns.length / box.columns.resized) / _REDUCING_GAP
    return 8 if room >= 8 else 4 if room >= 4 else 2 if room >= 2 else 1


def cut(crop: Crop, pixels: np.ndarray, box: Box, out: np.ndarray | None = None) -> np.ndarray:
    """Into `out`, or else into an array of its own."""
    rows, columns = crop._height - box.rows.count, crop._width - box.columns.count
    if not rows and not columns:
        return resize(pixels, box, out)
    margins = [(rows // 2, (rows + 1) // 2), (columns // 2, (columns + 1) // 2), (0, 0)]
    padded = np.pad(resize(pixels, box), margins[: pixels.ndim])
    return padded if out is None else store(padded, out)


class RandomResizedCrop(Crop):
    """A part of random area and shape, resized to `size` and mirrored with probability `flip`."""

    def __init__(
        self,
        size: Size,
        scale: tuple[float, float] = (0.08, 1),
        ratio: tuple[float, float] = (3 / 4, 4 / 3),
        flip: float = 0,
        *,
        interpolation: str = "bilinear",
    ) -> None:
        super().__init__(size, interpolation)
        for name, bounds in ("scale", scale), ("ratio", ratio):
            if len(checks.as_list(bounds)) != 2 or not 0 < bounds[0] <= bounds[1]:
                raise ValueError(f"{name}={bounds!r} must be (low, high), both above zero.")
        if not 0 <= flip <= 1:
            raise ValueError(f"flip={flip!r} must be a probability.")
        self._scale, self._ratio, self._flip = scale, ratio, flip

    def _plan(self, height: int, width: int) -> Box:
        low, high = self._ratio
        random = generator.get()
        for _ in range(10):
            area = height * width * random.uniform(*self._scale)
            ratio = low * (high / low) ** random.random()
            h, w = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < h <= height and 0 < w <= width:
                top, left = int(random.random() * (height - h + 1)), int(random.random() * (width - w + 1))
                break
        else:
            h, w = min(height, max(round(width / low), 1)), min(width, max(round(height * high), 1))
            top, left = (height - h) // 2, (width - w) // 2
        rows, columns = Span.whole(top, h, self._height), Span.whole(left, w, self._width)
        return Box(rows, columns, self._interpolation, random.random() < self._flip)


class CenterCrop(Crop):
    """The middle `size` pixels, after the shorter side is brought to `resize`. Small images get black margins."""

    def __init__(self, size: Size, resize: int | None = None, *, interpolation: str = "bilinear") -> None:
        super().__init__(size, interpolation)
        self._resize = checks.whole_or_none("resize", resize)

    def _plan(self, height: int, width: int) -> Box:
        shorter = min(height, width)

        def middle(side: int, wanted: int) -> Span:
            resized = side * (self._resize or shorter) // shorter
            count = min(wanted, resized)
            return Span(0, side, resized, round((resized - count) / 2), count)

        return Box(middle(height, self._height), middle(width, self._width), self._interpolation)
