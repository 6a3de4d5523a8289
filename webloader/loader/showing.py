"""`loader.show()`: find the pictures in a batch, whatever its form, and undo what was done to their values."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from itertools import islice
from typing import Any

import numpy as np
from PIL import Image

from ..batching.records import origins
from ..decode.collate import is_record, is_tensor
from ..device.normalize import is_normalize
from ..engine.options import Options
from ..errors import LoaderError
from .run import Run
from .sheet import Tile, contact_sheet, curve_tile, text_tile, thumbnail

_MOST_ROWS, _UNBATCHED_ROWS, _FRAMES = 64, 16, 4
_LEAST_SIDE = 8  # of a grey picture; a smaller matrix is more likely to be boxes
_LEAST_SOUND = 1000  # samples
_MOST_CLASSES = 64
_PALETTE = (np.arange(256)[:, None] * [97, 167, 227] % 256).astype(np.uint8)  # neighbouring classes differ much

Moments = tuple[np.ndarray, np.ndarray]  # a mean and a deviation for each channel


def sheet_of(run: Run) -> Image.Image:
    options, tiles = run.options, []
    normalized, moments = _normalization(options)
    with closing(twin := run.alone()):
        for batch in islice(twin.iteration(lambda **_: None), 1 if options.mode.batched else _UNBATCHED_ROWS):
            step = twin.loop_position.step
            count = step.size if step else 0
            keys = [key or "" for _, key in origins(step.outputs.names)] if step else []
            columns = list(_columns(batch, count if options.mode.batched else None))
            for row in range(min(count, _MOST_ROWS)):
                values = [(name, _plain(column[row])) for name, column in columns if len(column) == count]
                key = keys[row] if len(keys) == count else f"row {row}"
                tiles += _tiles(key, values, normalized, moments)
    if not tiles:
        raise LoaderError("The loader gives nothing to show.")
    return contact_sheet(tiles)


def _normalization(options: Options) -> tuple[Any, Moments | None]:
    """The field that `normalize` acts on, and its moments or those of a transform such as torchvision's."""
    for stage in filter(is_normalize, options.stages):
        moments, _, field = stage.args  # type: ignore[attr-defined]
        return field, tuple(moments)
    found = [
        own for own in _within(f for _, f in options.recipe.functions()) if hasattr(own, "mean") and hasattr(own, "std")
    ]
    return None, (np.ravel(found[0].mean), np.ravel(found[0].std)) if found else None


def _within(functions: Iterable[Any]) -> Iterator[Any]:
    for function in functions:
        yield function
        yield from _within(getattr(function, "transforms", ()))


def _columns(value: Any, rows: int | None, name: Any = None) -> Iterator[tuple[Any, Any]]:
    """Each with the name or place of its field. `rows` is None for a lone sample, which becomes columns of one."""
    holds_columns = isinstance(value, list) and (name is None or len(value) != rows) and rows is not None
    if is_record(value) or holds_columns:
        parts = vars(value) if dataclasses.is_dataclass(value) else value
        for own, part in parts.items() if isinstance(parts, Mapping) else enumerate(parts):
            if not str(own).startswith("__"):
                yield from _columns(part, rows, own if name is None else name)
    elif rows is None:
        yield name, [value]
    elif isinstance(value, list) or getattr(value, "ndim", 0) > 0:
        yield name, value


def _plain(value: Any) -> Any:
    if is_tensor(value):
        return (value.float() if value.is_floating_point() else value).numpy(force=True)
    return np.asarray(value.convert("RGB")) if isinstance(value, Image.Image) else value


def _tiles(key: str, values: list[tuple[Any, Any]], normalized: Any, moments: Moments | None) -> list[Tile]:
    """A sample's pictures, or else its sound or its text. Its numbers and short texts are the label."""
    drawn: list[Image.Image] = []
    words = []
    for name, value in values:
        if frames := _frames(value):
            is_mask = bool(drawn) and value.ndim == 2
            drawn += [thumbnail(_picture(own, moments, name == normalized, may_be_mask=is_mask)) for own in frames]
        elif (
            isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.size >= _LEAST_SOUND and value.ndim == 1
        ):
            drawn.append(curve_tile(np.nan_to_num(value)))
        elif value is not None and not isinstance(value, bytes):
            words.append(" ".join(map(_word, np.ravel(value)[:80])) if hasattr(value, "dtype") else str(value))
    if not drawn and words:
        drawn.append(text_tile(words.pop(words.index(max(words, key=len)))))
    return [(key, tile, ", ".join(words)) for tile in drawn]


def _word(number: Any) -> str:
    return f"{number:.3g}" if isinstance(number, np.floating) else str(number)


def _frames(value: Any) -> list[np.ndarray]:
    """The H×W or H×W×C pictures that a value is, or a few of a clip's."""
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf":
        return []
    if value.ndim == 4:
        chosen = np.unique(np.linspace(0, len(value) - 1, _FRAMES).round().astype(int))
        return [frame for number in chosen for frame in _frames(value[number])]
    if value.ndim == 3 and value.shape[0] in (1, 3, 4) and value.shape[2] not in (1, 3, 4):
        value = value.transpose(1, 2, 0)
    if value.ndim == 3 and value.shape[2] in (1, 3, 4):
        return [value]
    return [value] if value.ndim == 2 and min(value.shape) >= _LEAST_SIDE else []


def _picture(pixels: np.ndarray, moments: Moments | None, is_normalized: bool, *, may_be_mask: bool) -> Image.Image:
    if may_be_mask and pixels.dtype.kind != "f" and len(np.unique(pixels)) <= _MOST_CLASSES:
        return Image.fromarray(_PALETTE[pixels.astype(np.int64) % len(_PALETTE)])
    pixels = pixels.reshape(*pixels.shape[:2], -1)
    if pixels.dtype != np.uint8:
        pixels = np.nan_to_num(pixels.astype(np.float32), posinf=0, neginf=0)
        is_scaled = 0 <= pixels.min() <= pixels.max() <= 1
        if moments and len(moments[0]) in (1, pixels.shape[2]) and (is_normalized or not is_scaled):
            pixels = pixels * moments[1] + moments[0]
        elif not is_scaled:  # by something unknown, so its range is all that tells
            pixels = (pixels - pixels.min()) / (np.ptp(pixels) or 1)
        pixels = (pixels.clip(0, 1) * 255).round().astype(np.uint8)
    return Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels).convert("RGB")
