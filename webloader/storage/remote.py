"""What HTTP and object stores have in common: a range goes on from the byte where it stopped."""

from __future__ import annotations

import logging
import math
import os
import random
import re
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from email.utils import mktime_tz, parsedate_tz

from ..errors import raise_if_shortage
from .access import DEFAULT_TIMEOUT, TICK, Access, DownloadState, Unreadable, label, scrub
from .places import Changed, Place, Range
from .readahead import Chunks

log = logging.getLogger("webloader")


_FIRST_PAUSE = 0.02
_LONGEST_PAUSE = 10.0
_QUIET_FAILURES = 2  # servers drop idle connections all the time, which is not worth a warning
_TRIES_AT_A_STRANGER = 6  # a server that has never answered is more likely a typo than an outage

_jitter = random.Random()  # the global generator belongs to the user


class Interrupted(Exception):
    """A failure that may pass. `pause` is the wait that the server asked for, if it answered at all."""

    def __init__(self, cause: object, pause: float | None = None) -> None:
        text = f"{type(cause).__name__}: {cause}" if isinstance(cause, BaseException) else str(cause)
        super().__init__(scrub(text))
        self.pause = pause


class RemoteObject(Place):
    """It never gives up on a failure that may pass. Whoever waits for the bytes decides that."""

    def __init__(self, url: str, access: Access) -> None:
        super().__init__(url, access)
        self.server = server_of(url)
        self._marks: dict[str, object] = {}

    def attempt(self, part: Range) -> Chunks:
        """Make one try at `part`, whose offset the caller advances. Raise `Interrupted` or `Unreadable`."""
        raise NotImplementedError

    def read(self, part: Range) -> Chunks:
        while self.missing(part) and not part.transfer.stop.is_set():
            before = part.offset
            try:
                yield from self._read_once(part)
            except Interrupted as failure:
                part.failures += 1
                self.access.meter.add("retries")
                part.transfer.trouble = str(failure)
                pause = self._pause(part, failure)
                if part.offset == before:
                    self.server.refused(pause)
                part.transfer.stop.wait(pause)

    def _read_once(self, part: Range) -> Chunks:
        with self.server.turn(part.transfer), closing(self.attempt(part)) as chunks:
            if part.transfer.stop.is_set():
                return
            for chunk in chunks:
                part.offset += len(chunk)
                self.access.meter.add("fetched", len(chunk))
                part.failures, part.transfer.trouble = 0, ""
                yield chunk
        if self.missing(part):
            raise Interrupted(f"the body ended at byte {part.offset}")

    def _pause(self, part: Range, failure: Interrupted) -> float:
        """How long to wait before the next try, if there is to be one."""
        if failure.pause is not None:
            self.server.answered = True
        if part.failures >= _TRIES_AT_A_STRANGER and not self.server.answered:
            raise Unreadable(f"the server cannot be reached ({failure}). Check the address and the proxy.")
        if part.failures > _QUIET_FAILURES and not part.transfer.stop.is_set():
            log.warning("%s: %s; trying again from byte %d", label(self.url), failure, part.offset)
        backoff = min(_FIRST_PAUSE * 2.0 ** min(part.failures - 1, 16), _LONGEST_PAUSE, self.access.timeout / 10)
        return max(backoff * _jitter.uniform(0.5, 1), min(failure.pause or 0, DEFAULT_TIMEOUT))

    def met(self, size: int | None, **marks: object) -> None:
        """Hold an answer against the earlier ones. Of its marks of version, the first that was seen before decides."""
        self.server.answered = True
        marks = {kind: mark for kind, mark in marks.items() if mark}
        same = next((mark == self._marks[kind] for kind, mark in marks.items() if kind in self._marks), True)
        if not same or (size is not None and self.size not in (None, size)):
            raise Changed()
        self._marks = marks | self._marks
        self.version = str(next(iter(self._marks.values()), ""))
        if size is not None:
            self.size = self.stated_size = size


def retry_after(headers: Mapping[str, str]) -> float:
    """In seconds. A date is measured against the server's own, since the two clocks may differ."""
    value = headers.get("Retry-After", "").strip()
    if value.isdecimal():
        return float(value)
    if used_up := re.search(r"\br=0;\s*t=(\d{1,9})", headers.get("RateLimit", "")):  # as the Hub has it
        return float(used_up[1])
    then, now = _timestamp(value), _timestamp(headers.get("Date", ""))
    return 0.0 if then is None else max(then - (now or time.time()), 0.0)


def _timestamp(date: str) -> float | None:
    try:
        parsed = parsedate_tz(date)
        return None if parsed is None else mktime_tz(parsed)
    except (ValueError, OverflowError):
        return None


def raise_any_shortage(error: BaseException) -> None:
    """Clients wrap the system's errors in their own."""
    for cause in causes(error):
        raise_if_shortage(cause)


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and then each one that led to it."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


# How many requests this process has open to each server.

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
    def turn(self, transfer: DownloadState) -> Iterator[None]:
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
