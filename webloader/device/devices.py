"""Choose a device, and bring arrays into torch."""

from __future__ import annotations

import copy
import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, MutableMapping
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ..errors import LoaderError

if TYPE_CHECKING:
    import torch


Device: TypeAlias = "torch.device | str | int | None"


def find_device(device: Device) -> torch.device:
    """None is the current accelerator, or else the CPU. A named device must exist."""
    import torch

    found = check_device(device)
    if device is None and found.type == "cpu":
        _warn_once("No GPU was found, so batches stay on the CPU.")
    if found.type in ("cpu", "meta") or found.index is not None:
        return found
    index, local_rank = torch.accelerator.current_device_index(), os.environ.get("LOCAL_RANK", "")
    if index == 0 and local_rank.isdecimal() and int(local_rank) % torch.accelerator.device_count():
        _warn_once(
            f"Local rank {local_rank} sends its batches to {found.type}:0, as rank 0 does. "
            f"Call torch.accelerator.set_device_index({local_rank}) first, or name the device with its index."
        )
    return torch.device(found.type, index)


def check_device(device: Device) -> torch.device:
    """The same, but an absent index stays open, since a trainer may choose this rank's device later."""
    import torch

    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if isinstance(device, int):
        device = f"{accelerator.type if accelerator else 'cuda'}:{device}"
    found = torch.device(device or accelerator or "cpu")
    count = torch.accelerator.device_count() if accelerator and accelerator.type == found.type else 0
    if found.type not in ("cpu", "meta") and (found.index or 0) >= count:
        raise LoaderError(
            f'device={str(found)!r} is not available: torch sees {count} such devices. Name another, such as "cpu".'
        )
    return found


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def thread_initializer(device: torch.device | None = None) -> Callable[[], None]:
    """What a new thread calls first, to work on `device` if that is a GPU, or else on the calling thread's GPU.

    Every thread starts on GPU 0, where its first CUDA call would create a context.
    """
    import torch

    if device is not None and device.type == "cuda":
        index = device.index
    else:
        index = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    # Selecting a GPU creates a context too, so GPU 0 is left unselected.
    return functools.partial(torch.cuda.set_device, index) if index else lambda: None


def supported_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Apple's GPUs have no double precision."""
    import torch

    narrower = {torch.float64: torch.float32, torch.complex128: torch.complex64}
    return narrower.get(dtype, dtype) if device.type == "mps" else dtype


def is_numeric(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biufc"


def as_tensor(array: Any) -> torch.Tensor:
    """A tensor on the array's own memory, unless torch cannot share that."""
    import torch

    if not (array.flags.writeable and array.dtype.isnative and min(array.strides, default=0) >= 0):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array)


# Apply a function to the leaves of a batch.


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Rebuild tuples, lists, mappings and dataclasses with their own types."""
    if isinstance(value, np.ndarray | str | bytes | int):
        return function(value)
    if isinstance(value, tuple | list):
        items = [map_leaves(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, MutableMapping):
        mapping = copy.copy(value)
        mapping.update({name: map_leaves(function, item) for name, item in value.items()})
        return mapping
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        instance = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(instance, field.name, map_leaves(function, getattr(value, field.name)))
        return instance
    return function(value)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, value)
    return found
