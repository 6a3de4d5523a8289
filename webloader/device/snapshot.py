"""Copy tensors before their source overwrites them."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from .transfer import pinned

if TYPE_CHECKING:
    import torch


def snapshots(tensors: Sequence[torch.Tensor], device: torch.device, stream: Any = None) -> list[torch.Tensor]:
    """Copies that the source can no longer change, made behind the work on `stream` or else on the current one.

    `stream` is a torch or CuPy stream, or the address of one. The host waits once for all tensors on a GPU.
    """
    import torch

    gpus = {tensor.device for tensor in tensors if tensor.is_cuda}
    if stream is not None and not isinstance(stream, torch.cuda.Stream):
        # ExternalStream would take the address 0, which is the default stream's, as a request for a new stream.
        stream = torch.cuda.get_stream_from_external(getattr(stream, "ptr", stream), next(iter(gpus), None))
    if stream is not None and not all(tensor.is_cuda for tensor in tensors):  # it may be filling a pinned buffer
        stream.synchronize()
    if not gpus:
        return [_queued_copy(tensor, device) for tensor in tensors]
    if stream is None and (cupy := sys.modules.get("cupy")):  # a DLPack capsule does not say who made it
        cupy.cuda.get_current_stream().synchronize()
    with on_stream(stream):
        copies = [_queued_copy(tensor, device) for tensor in tensors]
        for gpu in gpus:  # the source may change its buffer on any stream as soon as it is called again
            torch.cuda.current_stream(gpu).synchronize()
    for copy in copies:
        if copy.is_cuda:
            copy.record_stream(torch.cuda.current_stream(copy.device))
    return copies


def on_stream(stream: torch.cuda.Stream | None) -> AbstractContextManager[Any]:
    """torch's own context starts CUDA even for None."""
    import torch

    return nullcontext() if stream is None else torch.cuda.stream(stream)


def _queued_copy(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A blocking copy to or from a GPU would wait for all the work that is queued there."""
    if device.type == "cuda" and tensor.is_cpu:
        staged: torch.Tensor = pinned(tensor)
        return staged.to(device, non_blocking=True)
    return tensor.to(device, copy=True, non_blocking=tensor.is_cuda)
