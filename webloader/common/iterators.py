"""Looking ahead in an iterator, and ending one from another thread."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")


def ahead(items: Iterable[T], count: int) -> Iterator[T]:
    """Yield each item once `count` more have been taken. An error never overtakes the items before it."""
    for item, _ in with_last(items, count):
        yield item


def with_last(items: Iterable[T], count: int = 1) -> Iterator[tuple[T, bool]]:
    """The same, and say whether the item is known to be the last."""
    waiting: deque[T] = deque()
    try:
        for item in items:
            waiting.append(item)
            if len(waiting) > count:
                yield waiting.popleft(), False
    except Exception:
        while waiting:
            yield waiting.popleft(), False
        raise
    while waiting:
        yield waiting.popleft(), not waiting


class Guarded(Iterator[T]):
    """A generator that one thread may try to end while another advances it."""

    def __init__(self, generator: Generator[T, None, None]) -> None:
        self._generator: Any = generator
        self._lock = threading.RLock()

    def __next__(self) -> T:
        with self._lock:
            item: T = next(self._generator)
            return item

    def close(self, error: Exception | None = None, *, wait: bool = False) -> bool:
        """Let the generator see `error`, if there is one. False if it is running."""
        if not self._lock.acquire(blocking=wait):
            return False
        try:
            if self._generator.gi_running:
                return False
            if error is not None:
                with suppress(type(error)):
                    self._generator.throw(error)
            self._generator.close()
            return True
        finally:
            self._lock.release()
