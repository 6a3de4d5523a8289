"""Copy batches to a device, from pinned memory and on a side stream."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from ..common import ahead, checks
from ..errors import forked
from .devices import (
    Device,
    as_tensor,
    check_device,
    find_device,
    is_numeric,
    map_leaves,
    supported_dtype,
    thread_initializer,
)

if TYPE_CHECKING:
    import torch

T = TypeVar("T")

_BYTES_A_THREAD, _MOST_THREADS = 1 << 24, 4  # for the copy into pinned memory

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

    def current_stream(self) -> torch.cuda.Stream | None:
        import torch

        return torch.cuda.current_stream(self.device) if self._stream else None

    def start(self, batch: Any, made_on: torch.cuda.Stream | None = None) -> Arrival:
        """`made_on` is the stream that fills the batch's GPU tensors, if that is not this thread's current one."""
        import torch

        copies: list[torch.Tensor] = []
        if self._stream is None:
            return Arrival(map_leaves(partial(self._move, copies), batch), copies, None)
        # Leaving a stream selects the device that was current before, and creates a context there.
        with torch.cuda.device(self.device), torch.cuda.stream(made_on):
            return Arrival(map_leaves(partial(self._move, copies), batch), copies, self._stream.record_event())

    def _move(self, copies: list[torch.Tensor], value: Any) -> Any:
        import torch

        if is_numeric(value):
            value = as_tensor(value)
        if not isinstance(value, torch.Tensor):
            return value
        if self._stream is None:
            return value.to(self.device, supported_dtype(value.dtype, self.device))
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
    return copy_without_spinning(torch.empty_like(value, pin_memory=True), value) if wanted else value


def copy_without_spinning(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """torch's `copy_` wakes threads that then spin on the workers' cores. Ours serve large tensors only, and end."""
    import torch

    same_size = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}.get(source.element_size())
    plain = source.is_cpu and source.layout == torch.strided and not (source.requires_grad or source.is_quantized)
    if same_size is None or not plain or source.is_conj() or source.is_neg():
        return target.copy_(source)
    arrays = [tensor.view(same_size).numpy() for tensor in (target, source)]  # NumPy lacks types such as bfloat16
    threads = min(source.nbytes // _BYTES_A_THREAD, _MOST_THREADS)
    first, *others = zip(*(np.array_split(a, threads) for a in arrays), strict=True) if threads > 1 else [arrays]
    helpers = [threading.Thread(target=np.copyto, args=pair) for pair in others]
    for helper in helpers:
        helper.start()
    np.copyto(*first)
    for helper in helpers:
        helper.join()
    return target


def wait_for_gpu() -> None:
    """Without starting CUDA, if nobody has."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.synchronize()


def sync_gpu_transfer(device: Device = None) -> Pipe:
    """A stage that moves every array and tensor to `device` when the batch is asked for."""
    return _Transfer(device, 0)


def async_gpu_transfer(device: Device = None, inflight: int = 2) -> Pipe:
    """The same, with the next `inflight` batches being copied by a thread while the consumer works."""
    return _Transfer(device, checks.whole("inflight", inflight))


class _Transfer:
    def __init__(self, device: Device, inflight: int) -> None:
        if device is not None:
            check_device(device)
        self._device, self._inflight = device, inflight
        self._mover: Mover | None = None

    def __call__(self, batches: Iterable[Any]) -> Iterator[Any]:
        # One stream across epochs, since torch caches device memory by stream.
        if self._mover is None or self._mover.device != find_device(self._device):
            self._mover = Mover(self._device)
        if self._inflight and self._mover.device.type != "mps":  # torch's MPS backend is not thread-safe
            yield from _moved_by_thread(self._mover, batches, self._inflight)
        else:
            yield from map(Arrival.claim, ahead(map(self._mover.start, batches), self._inflight))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Transfer, (self._device, self._inflight)


def _moved_by_thread(mover: Mover, batches: Iterable[Any], inflight: int) -> Iterator[Any]:
    """Only the copies leave the consumer's thread.

    It still takes the batches, so the look-ahead is the same on every rank, and no function of the user's draws
    from the global generators behind its back.
    """

    def started() -> Iterator[Future[Arrival]]:
        for batch in batches:
            copy = thread.submit(partial(mover.start, batch, mover.current_stream()))
            yield copy
            copy.exception()  # waits, since the source may overwrite the batch when it is asked for the next

    pid = os.getpid()
    with closing(DeviceThread(mover.device)) as thread:
        for copy in ahead(started(), inflight):
            yield copy.result().claim()
            if os.getpid() != pid:
                raise forked()


# A thread that works on one device.

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED

Jobs = SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]


class DeviceThread:
    """Runs jobs in order. ThreadPoolExecutor would refuse them once the main thread has ended."""

    def __init__(self, device: torch.device) -> None:
        self._jobs: Jobs = SimpleQueue()
        arguments = thread_initializer(device), self._jobs
        thread = threading.Thread(target=_serve, args=arguments, name="webloader-transfer", daemon=True)
        # This also runs at exit, where a thread that is still inside torch would abort the process.
        self._stop = weakref.finalize(self, _stop, thread, self._jobs)
        thread.start()

    def submit(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._jobs.put((job, future))
        return future

    def close(self) -> None:
        self._stop()


def _serve(initialize: Callable[[], None], jobs: Jobs) -> None:
    for number, (job, future) in enumerate(iter(jobs.get, None)):
        try:
            if number == 0:  # here, so that a failure reaches the consumer
                initialize()
                _allow_calls_during_capture()
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)


def _stop(thread: threading.Thread, jobs: Jobs) -> None:
    jobs.put(None)
    if thread.is_alive() and thread is not threading.current_thread():  # the garbage collector runs in any thread
        thread.join()


def _allow_calls_during_capture() -> None:
    """By default, pinning memory in any thread ruins a CUDA graph that the loop is capturing."""
    with suppress(OSError):  # there is no NVIDIA driver
        ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_RELAXED)))


# Copy tensors before their source overwrites them.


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
