"""Work ahead in a thread, while the consumer does something else."""

from __future__ import annotations

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Any

from ..device.devices import thread_initializer
from ..device.transfer import Mover
from ..errors import forked

if TYPE_CHECKING:
    import torch

Producer = Callable[[threading.Event], Generator[Any, None, None]]  # ends soon after the event is set

_JOIN_WAIT = 1.0  # a user's function cannot be interrupted, and closing must not hang on it


class Channel(Iterator[Any]):
    """A producer's items, made up to `depth` ahead. Its exception is raised in its turn."""

    def __init__(self, produce: Producer, depth: int, device: torch.device | None = None) -> None:
        self._depth, self._pid = depth, os.getpid()
        self._items: deque[Any] = deque()
        self._end: BaseException | None = None
        self._changed = threading.Condition()
        self._stopped = threading.Event()
        arguments = thread_initializer(device), produce
        self._thread = threading.Thread(target=self._fill, args=arguments, name="webloader-feed", daemon=True)
        self._thread.start()

    def ready(self, timeout: float | None) -> bool:
        """Wait until `next()` would not."""
        if os.getpid() != self._pid:
            raise forked()
        with self._changed:
            return self._changed.wait_for(lambda: bool(self._items or self._end) or self._stopped.is_set(), timeout)

    def __next__(self) -> Any:
        self.ready(None)
        with self._changed:
            if self._items:
                self._changed.notify_all()
                return self._items.popleft()
            end, self._end = self._end, StopIteration()
        raise StopIteration if end is None or self._stopped.is_set() else end

    def close(self) -> None:
        if os.getpid() == self._pid:
            with self._changed:
                self._stopped.set()
                self._items.clear()
                self._changed.notify_all()
            if self._thread is not threading.current_thread():
                self._thread.join(_JOIN_WAIT)

    def _fill(self, initialize: Callable[[], None], produce: Producer) -> None:
        end: BaseException = StopIteration()
        try:
            initialize()
            with closing(produce(self._stopped)) as items:
                for item in items:
                    if not self._put(item):
                        break
        except BaseException as error:
            end = error
        with self._changed:
            self._end = end
            self._changed.notify_all()

    def _put(self, item: Any) -> bool:
        with self._changed:
            if not self._stopped.is_set():
                self._items.append(item)
                self._changed.notify_all()
                self._changed.wait_for(lambda: len(self._items) < self._depth)
            return not self._stopped.is_set()


class Background(Iterator[Any]):
    """Batches that are on the device before they are asked for.

    The thread holds only the channel, so dropping this object stops it.
    """

    def __init__(self, produce: Producer, mover: Mover, depth: int) -> None:
        def arrivals(stop: threading.Event) -> Generator[Any, None, None]:
            with closing(produce(stop)) as batches:
                yield from map(mover.start, batches)

        self._channel = Channel(arrivals, depth, mover.device)
        self._stop = weakref.finalize(self, self._channel.close)

    def __next__(self) -> Any:
        return next(self._channel).claim()

    def close(self) -> None:
        self._stop()
