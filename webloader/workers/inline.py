"""The pool's interface with no processes."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from .pool import Ticket


class InlinePool:
    """A task that is submitted runs when its result is asked for, and one that is started runs at once."""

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

    def start(self, task: Any, *, huge: bool = False) -> Ticket:
        return Ticket(0, None, [], None, done=True, result=self._job(task, np.empty, lambda mark: None))

    def submit(self, task: Any) -> None:
        self._queue.append(task)

    def ready(self) -> bool:
        return bool(self._queue)

    def pop(self) -> Any:
        return self.start(self._queue.popleft()).get()

    def wait(self, others: Sequence[Any] = (), *, block: bool = True) -> None:
        """There is never anything to wait for."""

    def close(self) -> None:
        self.begin(None)
