"""Copy batches to a device, from pinned memory and on a side stream. All CUDA code is here."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import checks
from ..iterators import ahead
from .devices import Device, as_tensor, find_device, is_numeric
from .nested import map_leaves

if TYPE_CHECKING:
    import torch

Pipe = Callable[[Iterable[Any]], Iterator[Any]]


class Arrival(NamedTuple):
    """A batch whose copy may still be running."""

    batch: Any
    copies: list[torch.Tensor]
    done: torch.cuda.Event | None

    def claim(self) -> Any:
        """Order the caller's stream behind the copy. The host does not wait."""
        if self.done is not None and self.copies:
            import torch

            stream = torch.cuda.current_stream(self.copies[0].device)
            stream.wait_event(self.done)
            for tensor in self.copies:
                tensor.record_stream(stream)  # or its memory could go to the next copy while still in use
        return self.batch


class Mover:
    """Starts copies to one device. They may be claimed in another thread."""

    def __init__(self, device: Device) -> None:
        import torch

        self.device = find_device(device)
        self._stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None

    def start(self, batch: Any) -> Arrival:
        copies: list[torch.Tensor] = []
        moved = map_leaves(partial(self._move, copies), batch)
        return Arrival(moved, copies, self._stream.record_event() if self._stream else None)

    def _move(self, copies: list[torch.Tensor], value: Any) -> Any:
        import torch

        if is_numeric(value):
            value = as_tensor(value)
        if not isinstance(value, torch.Tensor):
            return value
        if self._stream is None:
            return value.to(self.device)
        if not value.is_cpu:  # whoever claims it must also wait for the stream that is making it
            copies.append(value.to(self.device))
            self._stream.wait_stream(torch.cuda.current_stream(self.device))
            return copies[-1]
        # Always a buffer of our own, so the source is free at once. torch's allocator keeps a
        # pinned block from being reused until the copy out of it has ended.
        with torch.cuda.stream(self._stream):
            copies.append(pinned(value).to(self.device, non_blocking=True))
        return copies[-1]


def pinned(value: Any) -> Any:
    """A tensor's copy in pinned memory, where there is a GPU. Other values pass."""
    import torch

    wanted = isinstance(value, torch.Tensor) and torch.cuda.is_available()
    return torch.empty_like(value, pin_memory=True).copy_(value) if wanted else value


def wait_for_gpu() -> None:
    """Without starting CUDA, if nobody has."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.synchronize()


def snapshot(tensor: torch.Tensor, device: torch.device, stream: Any = None) -> torch.Tensor:
    """A finished copy, made behind whatever `stream`, or else torch's current one, is doing to the tensor.

    `stream` is a torch or CuPy stream, or the address of one.
    """
    import torch

    if stream is not None and not isinstance(stream, torch.cuda.Stream):
        stream = torch.cuda.ExternalStream(getattr(stream, "ptr", stream), tensor.device if tensor.is_cuda else None)
    if not tensor.is_cuda:
        if stream is not None:  # it may be filling a pinned buffer
            stream.synchronize()
        return tensor.to(device, copy=True)
    if stream is None and (cupy := sys.modules.get("cupy")):  # a DLPack capsule does not say who made it
        cupy.cuda.get_current_stream().synchronize()
    with nullcontext() if stream is None else torch.cuda.stream(stream):
        copy = tensor.to(device, copy=True)
        # The source may change its buffer on any stream as soon as it is called again.
        torch.cuda.current_stream(tensor.device).synchronize()
    if copy.is_cuda:
        copy.record_stream(torch.cuda.current_stream(copy.device))
    return copy


def sync_gpu_transfer(device: Device = None) -> Pipe:
    """A stage that moves every array and tensor to `device` when the batch is asked for."""
    return _Transfer(device, 0)


def async_gpu_transfer(device: Device = None, inflight: int = 2) -> Pipe:
    """The same, with the next `inflight` batches being copied while the consumer works."""
    return _Transfer(device, checks.whole("inflight", inflight))


class _Transfer:
    def __init__(self, device: Device, inflight: int) -> None:
        if device is not None:
            find_device(device)
        self._device, self._inflight = device, inflight
        self._mover: Mover | None = None

    def __call__(self, batches: Iterable[Any]) -> Iterator[Any]:
        # One stream across epochs, since torch caches device memory by stream.
        if self._mover is None or self._mover.device != find_device(self._device):
            self._mover = Mover(self._device)
        for arrival in ahead(map(self._mover.start, batches), self._inflight):
            yield arrival.claim()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Transfer, (self._device, self._inflight)
