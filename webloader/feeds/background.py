"""Prepare batches and copy them to a device in a thread, while the consumer works."""

from __future__ import annotations

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Any

from ..device.transfer import Arrival, Mover

Producer = Callable[[threading.Event], Generator[Any, None, None]]  # ends soon after the event is set

_JOIN_WAIT = 1.0  # a user's function cannot be interrupted, and closing must not hang on it


class Background(Iterator[Any]):
    """The thread holds only the channel, so dropping this object stops it."""

    def __init__(self, produce: Producer, mover: Mover, depth: int) -> None:
        self._channel = channel = _Channel(depth)
        thread = threading.Thread(target=channel.fill, args=(produce, mover), name="webloader-feed", daemon=True)
        self._stop = weakref.finalize(self, _stop, channel, thread, os.getpid())
        thread.start()

    def __next__(self) -> Any:
        return self._channel.take().claim()

    def close(self) -> None:
        self._stop()


class _Channel:
    def __init__(self, depth: int) -> None:
        self._depth = depth
        self._items: deque[Arrival | BaseException] = deque()
        self._changed = threading.Condition()
        self._ended = False
        self._stopped = threading.Event()

    def fill(self, produce: Producer, mover: Mover) -> None:
        try:
            with closing(produce(self._stopped)) as batches:
                for batch in batches:
                    self._put(mover.start(batch))
                    if self._stopped.is_set():
                        break
        except BaseException as error:
            self._items.append(error)
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    def _put(self, arrival: Arrival) -> None:
        with self._changed:
            self._items.append(arrival)
            self._changed.notify_all()
            self._changed.wait_for(lambda: len(self._items) < self._depth or self._stopped.is_set())

    def take(self) -> Arrival:
        with self._changed:
            self._changed.wait_for(lambda: self._items or self._ended or self._stopped.is_set())
            if self._stopped.is_set() or not self._items:
                raise StopIteration
            item = self._items.popleft()
            self._changed.notify_all()
        if isinstance(item, BaseException):
            raise item
        return item

    def stop(self) -> None:
        with self._changed:
            self._stopped.set()
            self._items.clear()
            self._changed.notify_all()


def _stop(channel: _Channel, thread: threading.Thread, pid: int) -> None:
    if os.getpid() == pid:
        channel.stop()
        if thread is not threading.current_thread():
            thread.join(_JOIN_WAIT)
