"""Looking ahead in an iterator, without letting an error overtake the items before it."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def ahead(items: Iterable[T], count: int) -> Iterator[T]:
    """Yield each item once `count` more have been taken."""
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
