"""Time a block of code."""

from __future__ import annotations

import time
from typing import Self

from ..device.transfer import wait_for_gpu


class EasyTimer:
    """A reusable context manager. `value` is the last block's seconds, its work on the GPU included."""

    def __init__(self, cuda: bool = True) -> None:
        self._cuda, self._started = cuda, 0.0
        self.value = 0.0

    def __enter__(self) -> Self:
        self._started = self._now()
        return self

    def __exit__(self, *exception: object) -> None:
        self.value = self._now() - self._started

    def _now(self) -> float:
        if self._cuda:
            wait_for_gpu()
        return time.perf_counter()
