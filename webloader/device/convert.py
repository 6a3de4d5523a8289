"""Converters between NumPy and torch."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ..batching.fit import BOUNDARIES
from ..common import checks
from ..decode.collate import is_tensor
from ..decode.recipe import PerField
from ..samples.fields import LEFT_AS_BYTES, Field, extension, is_image
from .devices import Device, as_tensor, find_device, is_numeric, map_leaves, supported_dtype

if TYPE_CHECKING:
    import torch


Converter = Callable[[Any], Any]


def totorch(dtype: torch.dtype | None = None, device: Device = "cpu", transpose: bool = True) -> Converter:
    """Arrays become tensors: floats `float32`, integers wider than 8 bits `int64`, unless `dtype` is given.

    With `transpose`, a 3-D or 4-D array whose last axis is 3 or 4 goes channels first, unless it is a loader's batch
    with three axes. Other values pass.
    """
    return partial(_to_torch, dtype, device, checks.flag("transpose", transpose))


def tonumpy(transpose: bool = True) -> Converter:
    """Tensors become arrays. With `transpose`, 3-D and 4-D ones with 3 or 4 channels go channels last."""
    return partial(_to_numpy, checks.flag("transpose", transpose))


def for_batches(function: Any) -> Any:
    """If it is `totorch()` or `tonumpy()`, the same for batches, whose first axis is never one of an image."""
    if not isinstance(function, partial) or function.func not in (_to_torch, _to_numpy):
        return function
    return partial(_to_batch, function.func, *function.args)


def _to_batch(convert: Callable[..., Any], *arguments: Any) -> Any:
    *options, transpose, value = arguments
    return convert(*options, transpose and getattr(value, "ndim", 0) != 3, value)


def _for_torch(transpose: bool, value: Any, *, keep_dtype: bool = False) -> Any:
    if not is_numeric(value):
        return value
    array: np.ndarray = value
    kind = array.dtype.kind
    dtype = np.float32 if kind == "f" else np.int64 if kind in "iu" and array.itemsize > 1 else array.dtype
    if transpose and array.ndim in (3, 4) and array.shape[-1] in (3, 4):
        array = array.transpose((2, 0, 1) if array.ndim == 3 else (0, 3, 1, 2))
    return array.astype(array.dtype if keep_dtype else dtype, order="C", copy=False)


def _to_torch(dtype: torch.dtype | None, device: Device, transpose: bool, value: Any) -> Any:
    if is_numeric(value):
        value = as_tensor(_for_torch(transpose, value, keep_dtype=dtype is not None))
    if not is_tensor(value) or (dtype is None and device == "cpu"):
        return value
    found = find_device(device)
    return value.to(found, dtype or supported_dtype(value.dtype, found))


def _to_numpy(transpose: bool, value: Any) -> Any:
    if not is_tensor(value):
        return value
    if transpose and value.ndim in (3, 4) and value.shape[-3] in (3, 4):
        value = value.movedim(-3, -1)
    return (value.float() if str(value.dtype) == "torch.bfloat16" else value).numpy(force=True)


# Each takes whether channels may move, then the value.
NAMED: dict[str, Callable[[bool, Any], Any]] = {
    "torch": partial(_to_torch, None, "cpu"),
    "torch_np": _for_torch,
    "torch_numpy": _for_torch,
    "torch_cuda": partial(_to_torch, None, None),
    "numpy": _to_numpy,
}


# The `converters` argument: which converter meets which field, and where channels may move.


@dataclass(frozen=True)
class Converters:
    choices: PerField
    fields: tuple[Field, ...] | None
    names: tuple[str, ...] | None  # of the fields, if items are dicts
    batched: bool
    clips: frozenset[str] = frozenset()  # the fields and extensions that `Video` decodes
    pictures: frozenset[str] = frozenset()  # the fields that hold images, though their names do not say so

    def __call__(self, item: Any) -> Any:
        if not self.choices:
            return item
        if self.fields is not None and type(item) in (tuple, list) and len(item) == len(self.fields):
            return type(item)(self._convert(n, value) for n, value in enumerate(item))
        return (
            self.choices.map(self._convert, item)
            if type(item) is dict or self.choices.chains
            else self._convert("", item)
        )

    def channels_first(self) -> frozenset[int] | bool:
        """The fields whose images will go channels first; True for all of a dict's."""
        if self.fields is None:
            return self._moves_channels("image")
        return frozenset(filter(self._moves_channels, range(len(self.fields))))

    def _moves_channels(self, field: int | str) -> bool:
        first = next(iter(self.choices[field]), None)
        return isinstance(first, str) and first != "numpy" and self._has_images(field)

    def _has_images(self, field: int | str) -> bool:
        return any(is_image(name) or name in self.pictures for name in self._members(field))

    def _members(self, field: int | str) -> tuple[str, ...]:
        place = self.names.index(field) if self.names and field in self.names else field
        return self.fields[place].names if self.fields and isinstance(place, int) else (str(field),)

    def _convert(self, field: int | str, value: Any) -> Any:
        for choice in self.choices.chains.get(field, self.choices.lone):
            if isinstance(choice, str):
                members = self._members(field)
                _warn_of_bytes(members[0], value)
                if choice != "numpy" and not self.clips.isdisjoint([*members, *map(extension, members)]):
                    value = map_leaves(_frames_channels_first, value)
                stacked = self.batched and not _is_list_of_rows(value)
                value = map_leaves(partial(_by_name, choice, self._has_images(field), stacked), value)
            else:
                value = map_leaves(choice, value) if self.choices.lone else choice(value)
        if field in BOUNDARIES and hasattr(value, "dtype"):
            return value.int() if is_tensor(value) else value.astype(np.int32)
        return value


def _by_name(choice: str, is_image: bool, stacked: bool, value: Any) -> Any:
    """A batch of grey images that happen to be three pixels wide has no channels to move, nor has one of boxes."""
    return NAMED[choice](is_image and not (stacked and getattr(value, "ndim", None) == 3), value)


def _is_list_of_rows(value: Any) -> bool:
    """And not of the parts of a tuple, among which one at least is a batch of pictures."""
    return isinstance(value, list) and not any(getattr(part, "ndim", 0) == 4 for part in value)


def _frames_channels_first(value: Any) -> Any:
    is_clip = isinstance(value, np.ndarray) and value.ndim >= 4 and value.shape[-1] == 3
    return np.moveaxis(value, -1, -3) if is_clip else value


def _warn_of_bytes(field: str, value: Any) -> None:
    first = value[0] if isinstance(value, list) and value else value
    if isinstance(first, bytes) and (decoder := LEFT_AS_BYTES.get(extension(field))):
        remedy = f"decoders={{{extension(field)!r}: {decoder!r}}}"
        warnings.warn(f"Field {field!r} is still bytes, so it is not converted. Pass {remedy}.", RuntimeWarning, 2)
