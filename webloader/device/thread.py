"""A thread that works on one device."""

from __future__ import annotations

import ctypes
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, TypeVar

from .devices import thread_initializer

if TYPE_CHECKING:
    import torch

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED

T = TypeVar("T")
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
