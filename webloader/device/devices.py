"""Choose a device, and bring arrays into torch."""

from __future__ import annotations

import functools
import warnings
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ..errors import LoaderError

if TYPE_CHECKING:
    import torch

Device: TypeAlias = "torch.device | str | int | None"


def find_device(device: Device) -> torch.device:
    """None is the current accelerator, or else the CPU. A named device must exist."""
    import torch

    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if device is None and accelerator is None:
        _warn_once()
        return torch.device("cpu")
    if isinstance(device, int):
        device = f"{accelerator.type if accelerator else 'cuda'}:{device}"
    found = torch.device(device or accelerator or "cpu")
    if found.type in ("cpu", "meta"):
        return found
    count = torch.accelerator.device_count() if accelerator and accelerator.type == found.type else 0
    if (found.index or 0) >= count:
        raise LoaderError(
            f'device={str(found)!r} is not available: torch sees {count} such devices. Name another, such as "cpu".'
        )
    return torch.device(found.type, torch.accelerator.current_device_index() if found.index is None else found.index)


@functools.cache
def _warn_once() -> None:
    warnings.warn("No GPU was found, so batches stay on the CPU.", RuntimeWarning, stacklevel=2)


def is_numeric(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biufc"


def as_tensor(array: Any) -> torch.Tensor:
    """A tensor on the array's own memory, unless torch cannot share that."""
    import torch

    if not (array.flags.writeable and array.dtype.isnative and min(array.strides, default=0) >= 0):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array)
