"""How much work is in flight: enough to keep every worker busy, and within an eighth of `max_memory`."""

from __future__ import annotations

# A message costs the parent the same whatever it holds, so small tasks come from the reader in bundles.
_BUNDLE = 16
_BUNDLE_BYTES = 1 << 22
# For the same reason, tasks that take under so many seconds go to the workers in pairs, and under half that in fours.
_QUICK = 0.01
_MOST_TOGETHER = 4


def depth(workers: int, queue_size: int | None) -> int:
    """How many messages may be at the workers."""
    return queue_size or 2 * workers + 2


class FlowLimits:
    """The limits start at one, and grow once the sizes of a task and of its outputs are known."""

    def __init__(self, workers: int, queue_size: int | None, max_memory: int, output_copies: int) -> None:
        self.workers = workers
        self.messages = 1  # at the workers
        self.tasks = 1  # between the reader and the loop
        self.bundle = 1  # tasks in a message from the reader
        self.together = 1  # tasks in a message to a worker
        self._depth, self._budget, self._output_copies = depth(workers, queue_size), max_memory // 8, output_copies
        self._may_pair, self._most_together = workers > 0 and queue_size is None, 1
        self._task_bytes = self._output_bytes = 0  # the largest so far
        self._seconds = 4 * _QUICK  # a running mean of a task's time

    def saw_task(self, size: int) -> None:
        if size > self._task_bytes:
            self._task_bytes = size
            self._update()

    def saw_outputs(self, size: int, seconds: float) -> None:
        if size >= self._output_bytes:
            self._output_bytes = size + 1
            self._update()
        if self._may_pair:
            self._seconds += (seconds - self._seconds) / 4
            wanted = 1 if self._seconds >= _QUICK else 2 if self._seconds >= _QUICK / 2 else _MOST_TOGETHER
            self.together = min(wanted, self._most_together)

    def _update(self) -> None:
        if not self.workers:
            return
        task_bytes = max(self._task_bytes, 1)
        message_bytes = self._task_bytes + self._output_bytes * self._output_copies
        fitting = self._budget // message_bytes if self._output_bytes else 0
        self.messages = min(self._depth, max(self.workers, fitting))
        self._most_together = max(self._budget // (self._depth * max(message_bytes, 1)), 1)
        self.tasks = self._budget // task_bytes
        self.bundle = max(min(2 * self._depth, _BUNDLE, min(_BUNDLE_BYTES, self._budget // 8) // task_bytes), 1)
