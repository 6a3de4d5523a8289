"""The pool's interface with no processes: a task runs when its result is asked for."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np


class InlinePool:
    restarts = 0

    def __init__(self) -> None:
        self._job: Any = None
        self._queue: deque[Any] = deque()

    def __len__(self) -> int:
        return len(self._queue)

    def begin(self, job: Any) -> None:
        if hasattr(self._job, "close"):
            self._job.close()
        self._job = job
        self._queue.clear()

    def submit(self, task: Any, *, first: bool = False) -> None:
        self._queue.insert(0 if first else len(self._queue), task)

    def ready(self) -> bool:
        return bool(self._queue)

    def pop(self) -> Any:
        return self._job(self._queue.popleft(), np.empty, lambda mark: None)

    def wait(self, others: Sequence[Any] = (), *, block: bool = True) -> None:
        """There is never anything to wait for."""

    def close(self) -> None:
        self.begin(None)
