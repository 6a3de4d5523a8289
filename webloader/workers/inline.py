"""The pool's interface with no processes."""

from __future__ import annotations

from typing import Any

import numpy as np

from .pool import Pool, Ticket


class InlinePool(Pool):
    """A task that is submitted runs when its result is asked for, and one that is started runs at once."""

    _job: Any = None

    def begin(self, job: Any) -> None:
        if hasattr(self._job, "close"):
            self._job.close()
        self._job = job
        self._queue.clear()

    def start(self, task: Any, *, huge: bool = False, urgent: bool = False) -> Ticket:
        return Ticket(0, None, [], None, done=True, result=self._job(task, np.empty, lambda mark: None))

    def submit(self, task: Any) -> None:
        self._queue.append(task)

    def ready(self) -> bool:
        return bool(self._queue)

    def pop(self) -> Any:
        return self.start(self._queue.popleft()).get()

    def close(self) -> None:
        self.begin(None)
