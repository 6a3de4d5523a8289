"""Batches from arrays in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ..common import checks
from ..decode.collate import is_tensor, stack
from ..device.devices import Device, as_tensor, is_numeric
from ..device.transfer import Mover
from .background import Background

if TYPE_CHECKING:
    import torch


def batched_recycle(data: Iterable[Any], batch_size: int = 32, seed: int | None = None) -> Iterator[Any]:
    """Endless, full, shuffled batches. Every element comes once a lap, and never twice in a batch."""
    batch_size = checks.whole("batch_size", batch_size)
    is_array = isinstance(data, np.ndarray) or is_tensor(data)
    elements: Any = data if is_array else list(data)
    if batch_size > len(elements):
        raise ValueError(f"batch_size={batch_size} is more than the {len(elements)} elements. Lower it.")
    batches = _recycled(len(elements), batch_size, np.random.default_rng(seed))
    return (elements[indices] if is_array else [elements[n] for n in indices.tolist()] for indices in batches)


def _recycled(count: int, size: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    rest = np.empty(0, np.int64)
    while True:
        lap = rng.permutation(count)
        # The batch that straddles two laps is filled with elements that it does not hold yet.
        fresh = np.flatnonzero(~np.isin(lap[:size], rest))[: size - len(rest)]
        order = np.concatenate([rest, lap[fresh], np.delete(lap, fresh)])
        whole = len(order) - len(order) % size
        yield from order[:whole].reshape(-1, size)
        rest = order[whole:]


def inner_map(function: Callable[[Any], Any], batches: Iterable[Iterable[Any]]) -> Iterator[list[Any]]:
    """For each batch, lazily, the list of the function's results on its elements."""
    return ([function(element) for element in batch] for batch in batches)


def to_tensor_generator(
    batches: Iterable[Any], device: Device = "cpu", dtype: torch.dtype | None = None, preload_next: bool = True
) -> Iterator[torch.Tensor]:
    """One tensor for each batch. `float64` becomes `float32` unless `dtype` is given, and no axis moves."""
    mover, convert = Mover(device), partial(_to_tensor, dtype)
    if preload_next:
        return Background(lambda stop: (convert(batch) for batch in batches), mover, 1)
    return (mover.start(convert(batch)).claim() for batch in batches)


def _to_tensor(dtype: torch.dtype | None, batch: Any) -> torch.Tensor:
    import torch

    borrowed = isinstance(batch, np.ndarray | torch.Tensor)  # its source may overwrite it
    values = batch if borrowed else stack([np.asarray(row) if isinstance(row, list | tuple) else row for row in batch])
    tensor = as_tensor(values) if is_numeric(values) else values
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"A batch of {type(values[0]).__name__} cannot become a tensor. Use inner_map to make arrays.")
    return tensor.to(dtype or (torch.float32 if tensor.dtype == torch.float64 else tensor.dtype), copy=borrowed)
