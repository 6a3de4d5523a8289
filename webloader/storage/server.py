"""How many requests this process has open to each server."""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from .access import TICK, Transfer
from .urls import label

MOST_REQUESTS = 64  # one for each shard that a shuffle reads from
_REGAINED_A_SECOND = 4  # so a passing fault is forgotten in 16 s, and a real limit is met a few times a second


class Server:
    """After a refusal, reading ahead keeps to the number of requests that the server did accept.

    A request that a reader is waiting for is never held back, so the limit cannot stall a loader.
    """

    def __init__(self) -> None:
        self.answered = False
        self.ignores_ranges = False
        self._open = 0
        self._accepted, self._closed_until = 0, -math.inf
        self._lock = threading.Lock()

    @property
    def crowded(self) -> bool:
        return self._limit() < MOST_REQUESTS

    def _limit(self) -> float:
        elapsed = time.monotonic() - self._closed_until
        return 0 if elapsed < 0 else min(self._accepted + elapsed * _REGAINED_A_SECOND, MOST_REQUESTS)

    def refused(self, pause: float) -> None:
        """Reading ahead also sits out the refused request's pause, or it would take each place that comes free."""
        with self._lock:
            self._accepted = self._open
            self._closed_until = max(self._closed_until, time.monotonic() + pause)

    @contextmanager
    def turn(self, transfer: Transfer) -> Iterator[None]:
        while not self._enter(regardless=transfer.awaited.is_set() or transfer.stop.is_set()):
            transfer.alive()  # a wait of our own making does not count against the timeout
            transfer.awaited.wait(TICK)
        try:
            yield
        finally:
            with self._lock:
                self._open -= 1

    def _enter(self, *, regardless: bool) -> bool:
        with self._lock:
            admitted = regardless or self._open + 1 <= self._limit()
            self._open += admitted
            return admitted


_servers: dict[str, Server] = {}
os.register_at_fork(after_in_child=_servers.clear)


def server_of(url: str) -> Server:
    return _servers.setdefault("/".join(label(url).split("/")[:3]), Server())
