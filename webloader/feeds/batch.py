"""What a pipeline gives for each of its outputs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..decode.collate import stack
from ..device.devices import as_tensor, is_numeric

if TYPE_CHECKING:
    import torch


class Batch:
    """Samples of one dtype on one device, whose shapes may differ."""

    def __init__(self, samples: Sequence[torch.Tensor]) -> None:
        dtypes = sorted({str(sample.dtype).removeprefix("torch.") for sample in samples})
        if len(dtypes) > 1:
            raise TypeError(f"A batch mixes the dtypes {dtypes}. Cast them, or pass num_outputs if they are fields.")
        self._samples = samples

    def __len__(self) -> int:
        return len(self._samples)

    def __iter__(self) -> Iterator[Any]:
        return map(exposed, self._samples)

    def at(self, index: int) -> Any:
        """A NumPy array on the CPU, and a tensor on the GPU."""
        return exposed(self._samples[index])

    __getitem__ = at

    def as_tensor(self) -> torch.Tensor:
        stacked: torch.Tensor = stack(self._samples)
        return stacked

    def as_array(self) -> np.ndarray:
        return self.as_tensor().numpy(force=True)

    def as_cpu(self) -> Batch:
        return Batch([sample.cpu() for sample in self._samples])


def exposed(sample: torch.Tensor) -> Any:
    return sample.numpy() if sample.is_cpu and str(sample.dtype) != "torch.bfloat16" else sample


def viewed(value: Any) -> torch.Tensor:
    """A tensor on the memory of an array from any library, or of a DLPack capsule."""
    import torch

    if isinstance(value, torch.Tensor):
        return value.detach()
    if not isinstance(value, np.ndarray) and (hasattr(value, "__dlpack__") or type(value).__name__ == "PyCapsule"):
        return torch.from_dlpack(value)  # type: ignore[attr-defined]
    if not is_numeric(array := np.asarray(value)):
        raise TypeError(f"A sample must be an array of numbers or a DLPack capsule, not {type(value).__name__}.")
    return as_tensor(array)
