"""Normalise images on the device where they lie."""

from __future__ import annotations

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
        plain = images.is_cpu and images.dtype in (torch.uint8, torch.float32) and not images.requires_grad
        return (_addcmul_on_cpu if plain else torch.addcmul)(shift, images, scale).to(dtype or torch.float32)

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


def _addcmul_on_cpu(shift: torch.Tensor, images: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """The values of `torch.addcmul`, which on its own spends most of its time on page faults and unvectorised loops."""
    import torch

    result = torch.from_numpy(np.empty_like(images.numpy(), np.float32))  # NumPy asks for huge pages
    row = (len(scale), 1, images.shape[-1]) if scale.ndim == 3 else images.shape[-2:]
    shift, scale = (factor.expand(row).contiguous() for factor in (shift, scale))
    return torch.addcmul(shift, result.copy_(images), scale, out=result)


def _channel_shape(shape: Sequence[int], channels: int) -> tuple[int, ...]:
    if len(shape) >= 3 and shape[-3] == channels:
        return channels, 1, 1
    if channels == 1 or (len(shape) >= 3 and shape[-1] == channels):
        return (channels,)
    raise ValueError(f"normalize has {channels} means, but images of shape {tuple(shape)} have no such axis.")
