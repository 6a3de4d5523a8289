"""Converters between NumPy and torch."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ..common import checks
from ..decode.collate import is_tensor
from .devices import Device, as_tensor, find_device, is_numeric, supported_dtype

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
