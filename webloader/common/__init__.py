"""Small tools that know nothing of shards."""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import msgpack

T = TypeVar("T")


# Plain values as bytes. Lists come back as tuples, and any file name survives.


def to_msgpack(value: Any) -> bytes:
    encoded: bytes = msgpack.packb(value, unicode_errors="surrogatepass")
    return encoded


def from_msgpack(encoded: Any) -> Any:
    return msgpack.unpackb(encoded, use_list=False, strict_map_key=False, unicode_errors="surrogatepass")


# A clock for timeouts, which does not count the time that this process was suspended.

_LONGEST_GAP = 1.0  # every wait looks at its clock far more often than this, unless the process is stopped


class Clock:
    """Seconds spent waiting. A gap between two readings counts for at most a second, so read it in a polling loop."""

    def __init__(self) -> None:
        self._read, self._elapsed = time.monotonic(), 0.0

    def now(self) -> float:
        previous, self._read = self._read, time.monotonic()
        self._elapsed += min(self._read - previous, _LONGEST_GAP)
        return self._elapsed


LONG_WAIT = 30.0  # seconds, after which the user is told what is awaited


def log_wait(what: str) -> None:
    logging.getLogger("webloader").warning("The loader has waited %g s for %s. It keeps waiting.", LONG_WAIT, what)


@contextmanager
def waiting_for(what: Callable[[], str]) -> Iterator[None]:
    """For a wait that has no loop in which to look at a clock."""
    timer = threading.Timer(LONG_WAIT, lambda: log_wait(what()))
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


# Looking ahead in an iterator, and ending one from another thread.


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


# Lets what is installed in every program wait until this one has a loader.

_waiting: dict[object, Callable[[], None]] = {}
_used = False


def call_when_used(owner: object, function: Callable[[], None]) -> None:
    if _used:
        function()
    else:
        _waiting[owner] = function


def forget_call(owner: object) -> None:
    _waiting.pop(owner, None)


def announce_first_use() -> None:
    global _used
    _used = True
    while _waiting:
        _waiting.popitem()[1]()
