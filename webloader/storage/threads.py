"""Threads that are used again, since starting and ending one can cost more than a request does.

They are daemons, unlike those of `concurrent.futures`, so that a stuck request cannot hold up the program's end.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

from ..errors import Shortage

IDLE_SECONDS = 1.0  # after which a thread ends

Work = Callable[[], None]

_idle: list[SimpleQueue[Work]] = []  # each waiting thread's inbox. Whoever removes one must fill it, or be its thread.
os.register_at_fork(after_in_child=_idle.clear)


def run_in_thread(work: Work) -> None:
    """It begins at once: there is no limit on the threads, and so no queue."""
    try:
        _idle.pop().put(work)
    except IndexError:
        inbox: SimpleQueue[Work] = SimpleQueue()
        inbox.put(work)
        try:
            threading.Thread(target=_serve, args=(inbox,), name="webloader-fetch", daemon=True).start()
        except RuntimeError as error:
            raise Shortage("No thread can be started. Raise the memory limit or `ulimit -u`.") from error


def _serve(inbox: SimpleQueue[Work]) -> None:
    while work := _next_work(inbox):
        work()
        del work  # it may hold much memory
        _idle.append(inbox)


def _next_work(inbox: SimpleQueue[Work]) -> Work | None:
    try:
        return inbox.get(timeout=IDLE_SECONDS)
    except Empty:
        try:
            _idle.remove(inbox)
        except ValueError:  # it was taken just now
            return inbox.get()
        return None
