"""Carry on a download from the byte where it stopped."""

from __future__ import annotations

import logging
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from .access import Access, Transfer, Unreadable
from .urls import label, scrub

log = logging.getLogger("webloader")

_FIRST_SILENCE = 20.0  # after this, a new connection is a better bet than more waiting
_FIRST_PAUSE = 0.02
_LONGEST_PAUSE = 10.0
_QUIET_FAILURES = 2  # servers drop idle connections all the time, which is not worth a warning
_TRIES_AT_A_STRANGER = 6  # a server that has never answered is more likely a typo than an outage

_answered: set[str] = set()
_jitter = random.Random()  # the global generator belongs to the user


class Interrupted(Exception):
    """A failure that may pass. `pause` is the wait that the server asked for, if it answered at all."""

    def __init__(self, cause: object, pause: float | None = None) -> None:
        text = f"{type(cause).__name__}: {cause}" if isinstance(cause, Exception) else str(cause)
        super().__init__(scrub(text))
        self.pause = pause


@dataclass
class Download:
    """One object being read, over as many connections as it takes."""

    url: str
    offset: int
    access: Access
    transfer: Transfer
    silence: float  # how long to wait on one connection
    version: object = None
    block: int = 1 << 20  # for stores that are read in ranges

    def met(self, size: int | None, version: object) -> None:
        """Record what the server says of the object, which must be what it said before."""
        known = self.transfer.size
        if self.version not in (None, version) or (None not in (known, size) and known != size):
            raise changed()
        self.version = version
        self.transfer.size = known if size is None else size
        _answered.add(self.server)

    @property
    def server(self) -> str:
        return "/".join(label(self.url).split("/")[:3])


def changed() -> Unreadable:
    return Unreadable("the object changed while it was being read. Start again once it is stable.")


def download(
    read: Callable[[Download], Iterator[bytes]], url: str, start: int, access: Access, transfer: Transfer
) -> Iterator[bytes]:
    job = Download(url, start, access, transfer, min(_FIRST_SILENCE, access.timeout / 5))
    failures, advanced = 0, time.monotonic()
    while not transfer.stop.is_set():
        try:
            for chunk in read(job):
                job.offset += len(chunk)
                transfer.alive()
                yield chunk
                failures, advanced, transfer.trouble = 0, time.monotonic(), ""
            if transfer.size is None or job.offset >= transfer.size:
                return
            raise Interrupted(f"the body ended at byte {job.offset} of {transfer.size}")
        except Interrupted as failure:
            failures += 1
            transfer.trouble = str(failure)
            transfer.stop.wait(_pause(job, failure, failures, time.monotonic() - advanced))


def _pause(job: Download, failure: Interrupted, failures: int, stuck: float) -> float:
    """How long to wait before the next try, unless it is time to give up."""
    if failure.pause is not None:
        _answered.add(job.server)
    if failures >= _TRIES_AT_A_STRANGER and job.server not in _answered:
        raise Unreadable(f"the server cannot be reached ({failure}). Check the address and the proxy.")
    left = job.access.timeout - stuck
    if left <= 0:
        raise Unreadable(f"no progress in {stuck:.0f} s ({failure}). Raise timeout to keep trying longer.")
    if failures > _QUIET_FAILURES:
        log.warning("%s: %s; trying again from byte %d", label(job.url), failure, job.offset)
    backoff = min(_FIRST_PAUSE * 2.0 ** min(failures - 1, 16), _LONGEST_PAUSE) * _jitter.uniform(0.5, 1)
    return min(max(backoff, failure.pause or 0), left)
