"""Normalise images on the device where they lie."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from .devices import as_tensor, is_numeric
from .transfer import Pipe

if TYPE_CHECKING:
    import torch


def normalize(
    mean: float | Sequence[float],
    std: float | Sequence[float],
    dtype: torch.dtype | None = None,
    field: int | str = 0,
) -> Pipe:
    """A stage that makes `(image - mean) / std` of one field. `uint8` is scaled to [0, 1] first."""
    try:
        moments = np.array(np.broadcast_arrays(np.ravel(mean), np.ravel(std)), np.float64)
    except ValueError:
        raise ValueError(f"mean={mean!r} and std={std!r} must have one number for each channel.") from None
    if not moments[1].all():
        raise ValueError(f"std={std!r} must not hold a zero.")
    return partial(_stage, moments, dtype, field)


def is_normalize(function: object) -> bool:
    return isinstance(function, partial) and function.func is _stage


def _stage(moments: Any, dtype: torch.dtype | None, field: int | str, batches: Iterable[Any]) -> Iterator[Any]:
    import torch

    factors: dict[Any, torch.Tensor] = {}  # kept on each device, since copying them would block the host
    spare: deque[np.ndarray] = deque(maxlen=1)

    def apply(images: Any) -> Any:
        if isinstance(images, list):
            return [apply(image) for image in images]
        images = as_tensor(images) if is_numeric(images) else images
        if not isinstance(images, torch.Tensor) or not (images.dtype == torch.uint8 or images.is_floating_point()):
            found = getattr(images, "dtype", type(images).__name__)
            raise TypeError(f"normalize needs uint8 or float images in field {field!r}, not {found}.")
        kind = images.device, images.dtype
        if kind not in factors:
            mean, std = moments
            both = np.array([1 / std / (255 if images.dtype == torch.uint8 else 1), -mean / std])
            factors[kind] = torch.tensor(both, dtype=torch.float32, device=images.device)
        scale, shift = factors[kind].reshape(2, *_channel_shape(images.shape, moments.shape[1]))
        if _fits_numpy(images):
            result = torch.from_numpy(_with_numpy(images.numpy(), scale.numpy(), shift.numpy(), spare))
        else:
            result = torch.addcmul(shift, images, scale)
        return result.to(dtype or torch.float32)

    for batch in batches:
        if isinstance(batch, tuple | list):
            fields = list(batch)
            fields[int(field)] = apply(fields[int(field)])
            yield type(batch)(*fields) if hasattr(batch, "_fields") else type(batch)(fields)
        elif isinstance(batch, dict):
            if field not in batch:
                raise KeyError(f"normalize has field={field!r}, but the batch has {list(batch)}.")
            yield {**batch, field: apply(batch[field])}
        else:
            yield apply(batch)


def _fits_numpy(images: torch.Tensor) -> bool:
    import torch

    plain = images.is_cpu and images.is_contiguous() and not images.requires_grad
    return plain and images.dtype in (torch.uint8, torch.float32) and images.numel() > 0


def _with_numpy(images: np.ndarray, scale: np.ndarray, shift: np.ndarray, spare: deque[np.ndarray]) -> np.ndarray:
    """Image by image, so that each stays in the cache. torch's threads would spin on the cores that workers need."""
    if not spare or (memory := spare.pop()).shape != images.shape:
        memory = np.empty(images.shape, np.float32)
    if scale.ndim == 1:  # a loop over three channels is not vectorised, but one over whole rows is
        scale, shift = (np.broadcast_to(factor, images.shape[-2:]).copy() for factor in (scale, shift))
    each = -1, *images.shape[-3:]
    for image, result in zip(images.reshape(each), memory.reshape(each), strict=True):
        result[...] = image
        result *= scale
        result += shift
    # Fresh pages cost as much as the arithmetic, so the memory comes back when the last tensor on it is gone.
    lent = memory.view()
    weakref.finalize(lent, spare.append, memory)
    return lent


def _channel_shape(shape: Sequence[int], channels: int) -> tuple[int, ...]:
    if len(shape) >= 3 and shape[-3] == channels:
        return channels, 1, 1
    if channels == 1 or (len(shape) >= 3 and shape[-1] == channels):
        return (channels,)
    raise ValueError(f"normalize has {channels} means, but images of shape {tuple(shape)} have no such axis.")
