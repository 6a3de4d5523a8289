"""Stack rows into a batch, and take one apart again."""

from __future__ import annotations

import copy
import dataclasses
import sys
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

Allocate = Callable[[tuple[int, ...], DTypeLike], np.ndarray]

_SHAPE, _DTYPE = attrgetter("shape"), attrgetter("dtype")
_WHITE = np.float32(255)


class Unscaled(np.ndarray):
    """Bytes that stand for floats from 0 to 1. Scaling a whole batch is cheaper than scaling each image."""


class Unlike(ValueError):
    """Samples differ in form, so that they make no batch."""


class UnequalShapes(Unlike):
    def __init__(self, row: int, first: tuple[int, ...], other: tuple[int, ...]) -> None:
        super().__init__(f"sample {row} of a batch has shape {other}, but sample 0 has {first}. Resize or pad them.")
        self.row, self.first, self.other = row, first, other


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def stack(values: Sequence[Any], allocate: Allocate = np.empty, *, planar: bool = False) -> Any:
    """Arrays, tensors and numbers become one array or tensor, and anything else a list.

    `planar` lays images out channels first in memory, which makes moving the axis free later.
    """
    kinds = set(map(type, values))
    if kinds == {Unscaled}:
        pixels = _stack_arrays(values, np.empty, planar)
        return np.divide(pixels, _WHITE, empty_batch(len(values), values[0].shape, np.float32, allocate, planar))
    if Unscaled in kinds:
        return stack(as_list(values), allocate, planar=planar)
    if all(issubclass(kind, np.ndarray) for kind in kinds):
        return _stack_arrays(values, allocate, planar)
    if all(issubclass(kind, int | float | np.number | np.bool_) for kind in kinds):
        try:
            return np.array(values, np.int64 if kinds == {int} else None)
        except OverflowError:
            return list(values)
    if all(map(is_tensor, values)):
        _check_shapes(values)
        return sys.modules["torch"].stack(list(values))
    return as_list(values)


def is_record(value: object) -> bool:
    return isinstance(value, Mapping | tuple) or (dataclasses.is_dataclass(value) and not isinstance(value, type))


def stack_nested(samples: Sequence[Any], allocate: Allocate = np.empty) -> Any:
    """As torch's `default_collate`: dicts by key, dataclasses by field, and tuples and lists by position."""
    first = samples[0]
    if not (is_record(first) or isinstance(first, list)) or any(sample is None for sample in samples):
        return stack(samples, allocate)
    if isinstance(first, list | tuple):
        if len(lengths := set(map(len, samples))) > 1:
            raise Unlike(f"The samples of a batch have {sorted(lengths)} parts. Pass a function that pads them.")
        parts = [stack_nested(column, allocate) for column in zip(*samples, strict=True)]
        return type(first)(*parts) if hasattr(first, "_fields") else parts
    if not isinstance(first, Mapping):
        batch = copy.copy(first)
        for field in dataclasses.fields(first):
            object.__setattr__(batch, field.name, stack_nested([getattr(s, field.name) for s in samples], allocate))
        return batch
    if others := [sample for sample in samples if sample.keys() != first.keys()]:
        raise Unlike(f"One sample of a batch has the keys {list(first)}, and another {list(others[0])}.")
    batch = copy.copy(first) if isinstance(first, MutableMapping) else {}
    batch.update({name: stack_nested([sample[name] for sample in samples], allocate) for name in first})
    return batch


def as_list(values: Sequence[Any]) -> list[Any]:
    return [for_user(value) for value in values]


def for_user(value: Any) -> Any:
    """Decoders return read-only views and unscaled pixels to save a copy. Users must never meet those."""
    if type(value) is Unscaled:
        return np.asarray(value) / _WHITE
    return value.copy() if type(value) is np.ndarray and not value.flags.writeable else value


def contiguous(pixels: np.ndarray) -> np.ndarray:
    """A turned view is copied channel by channel, which is six times as fast as copying it whole."""
    if pixels.ndim == 2 or pixels.flags.c_contiguous:
        return np.ascontiguousarray(pixels)
    copy = np.empty(pixels.shape, pixels.dtype)
    for channel in range(pixels.shape[2]):
        copy[:, :, channel] = pixels[:, :, channel]
    return copy


def store(pixels: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Put bytes into a batch's row, scaled if that holds floats."""
    out[...] = pixels if out.dtype == pixels.dtype else pixels / _WHITE
    return out


def size_for_user(value: Any) -> int:
    """About how many bytes `for_user(value)` takes, without making it."""
    if type(value) is Unscaled:
        return value.size * _WHITE.itemsize
    if is_tensor(value):
        return int(value.numel() * value.element_size())  # a sparse one has no `nbytes`
    size = len(value) if isinstance(value, bytes | str) else getattr(value, "nbytes", 0)
    return size if isinstance(size, int) else 0


def _check_shapes(values: Sequence[Any]) -> None:
    shapes = list(map(_SHAPE, values))
    if shapes.count(shapes[0]) < len(shapes):
        row = next(row for row, shape in enumerate(shapes) if shape != shapes[0])
        raise UnequalShapes(row, tuple(shapes[0]), tuple(shapes[row]))


def empty_batch(count: int, shape: tuple[int, ...], dtype: DTypeLike, allocate: Allocate, planar: bool) -> np.ndarray:
    if planar and len(shape) == 3 and shape[2] in (3, 4):
        return allocate((count, shape[2], *shape[:2]), dtype).transpose(0, 2, 3, 1)
    return allocate((count, *shape), dtype)


def _stack_arrays(values: Sequence[np.ndarray], allocate: Allocate, planar: bool) -> np.ndarray:
    _check_shapes(values)
    shape, dtype = values[0].shape, np.result_type(*set(map(_DTYPE, values)))
    batch = empty_batch(len(values), shape, dtype, allocate, planar)
    if shape and batch.flags.c_contiguous:  # one call, where a loop would cost more than the copying of small rows
        np.concatenate(values, out=batch.reshape(len(values) * shape[0], *shape[1:]))
        return batch
    for row, value in enumerate(values):
        batch[row] = value if shape else value[()]
    return batch
