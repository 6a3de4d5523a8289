"""Produce chunks in a thread, a bounded number of bytes ahead of whoever takes them."""

from __future__ import annotations

import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial
from queue import Empty, SimpleQueue

from ..common import Clock
from ..errors import Shortage, raise_if_shortage
from .access import TICK, DownloadState, Unreadable, label

log = logging.getLogger("webloader")


OUTAGE = 30.0  # seconds with no data, after which the user is told
Chunks = Generator[bytes, None, None]


class Silent(Unreadable):
    """Nothing came within the timeout."""


class ReadAhead:
    """With `limit` bytes buffered the thread waits for room, or ends early if `gives_up()` says so."""

    def __init__(
        self,
        source: Chunks,
        limit: int,
        transfer: DownloadState,
        timeout: float,
        gives_up: Callable[[], bool] | None = None,
    ) -> None:
        self._limit, self._transfer, self._timeout, self._gives_up = max(limit, 1), transfer, timeout, gives_up
        self._chunks: deque[bytes | Exception] = deque()  # b"" or an exception comes last
        self._buffered = 0
        self._changed = threading.Condition()
        run_in_thread(partial(self._fill, source))

    def _fill(self, source: Chunks) -> None:
        last: bytes | Exception = b""
        try:
            with closing(source):
                for chunk in source:
                    if not self._put(chunk):
                        break
        except Exception as error:
            last = error
        with self._changed:
            self._chunks.append(last)
            self._changed.notify()

    def _put(self, chunk: bytes) -> bool:
        """Return whether to go on. An empty chunk is only a sign of life."""
        self._transfer.alive()
        with self._changed:
            if chunk:
                self._chunks.append(chunk)
                self._buffered += len(chunk)
                self._changed.notify()
            while self._buffered >= self._limit and not self._transfer.stop.is_set():
                if self._gives_up and self._gives_up():
                    return False
                self._changed.wait(TICK if self._gives_up else None)
        return not self._transfer.stop.is_set()

    def take(self, waiting: Callable[[], None]) -> bytes:
        """The next chunk, or b"" at the end. `waiting` is called again and again while there is none."""
        with self._changed:
            if not self._chunks:
                self._wait(waiting)
            chunk = self._chunks[0]
            if isinstance(chunk, Exception):
                raise_if_shortage(chunk)
                raise chunk
            if chunk:
                self._chunks.popleft()
                self._buffered -= len(chunk)
                self._changed.notify()
            return chunk

    def chunks(self, progress: Callable[[], None]) -> Chunks:
        """All that remain. `progress` is called for each, and while there is none."""
        while chunk := self.take(progress):
            progress()
            yield chunk

    def _wait(self, waiting: Callable[[], None]) -> None:
        transfer = self._transfer
        clock, heard, outage = Clock(), transfer.heard, _Outage(transfer)
        waiting()
        with closing(outage):
            while not self._changed.wait_for(lambda: self._chunks, min(TICK, self._timeout / 4)):
                waiting()
                cause = f" ({transfer.trouble})" if transfer.trouble else ""
                if transfer.heard != heard:
                    clock, heard = Clock(), transfer.heard
                    outage.close()
                elif clock.now() > self._timeout:
                    raise Silent(f"no data for {self._timeout:g} s{cause}. Raise timeout to wait longer.")
                elif clock.now() > OUTAGE:
                    outage.show(f"no data for {clock.now():.0f} s{cause}")

    def close(self) -> None:
        self._transfer.stop.set()
        with self._changed:
            self._chunks = deque([b""])
            self._changed.notify_all()


class _Outage:
    """It is logged once, and stands in the meter while it lasts."""

    def __init__(self, transfer: DownloadState) -> None:
        self._transfer, self._shown = transfer, False

    def show(self, problem: str) -> None:
        if self._transfer.source:
            url, meter = self._transfer.source
            meter.set_outage(text := f"{label(url)[-250:]}: {problem}")
            if not self._shown:
                log.warning("%s. The loader keeps waiting.", text)
            self._shown = True

    def close(self) -> None:
        if self._shown and self._transfer.source:
            self._transfer.source[1].set_outage("")
        self._shown = False


# Threads that are used again, since starting and ending one can cost more than a request does.
#
# They are daemons, unlike those of `concurrent.futures`, so that a stuck request cannot hold up the program's end.

IDLE_SECONDS = 1.0  # after which a thread ends

ThreadJob = Callable[[], None]

_idle: list[
    SimpleQueue[ThreadJob]
] = []  # each waiting thread's inbox. Whoever removes one must fill it, or be its thread.
os.register_at_fork(after_in_child=_idle.clear)


def run_in_thread(work: ThreadJob) -> None:
    """It begins at once: there is no limit on the threads, and so no queue."""
    try:
        _idle.pop().put(work)
    except IndexError:
        inbox: SimpleQueue[ThreadJob] = SimpleQueue()
        inbox.put(work)
        try:
            threading.Thread(target=_serve, args=(inbox,), name="webloader-fetch", daemon=True).start()
        except RuntimeError as error:
            raise Shortage("No thread can be started. Raise the memory limit or `ulimit -u`.") from error


def _serve(inbox: SimpleQueue[ThreadJob]) -> None:
    while work := _next_work(inbox):
        work()
        del work  # it may hold much memory
        _idle.append(inbox)


def _next_work(inbox: SimpleQueue[ThreadJob]) -> ThreadJob | None:
    try:
        return inbox.get(timeout=IDLE_SECONDS)
    except Empty:
        try:
            _idle.remove(inbox)
        except ValueError:  # it was taken just now
            return inbox.get()
        return None
