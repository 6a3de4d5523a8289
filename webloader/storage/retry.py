"""Carry on with a range from the byte where it stopped. Whoever waits for the bytes decides when to give up."""

from __future__ import annotations

import logging
import random
import re
import time
from collections.abc import Mapping
from contextlib import closing
from email.utils import mktime_tz, parsedate_tz

from .access import DEFAULT_TIMEOUT, Unreadable
from .readahead import Chunks
from .remote import Interrupted, Range, RemoteObject
from .urls import label

log = logging.getLogger("webloader")

_FIRST_PAUSE = 0.02
_LONGEST_PAUSE = 10.0
_QUIET_FAILURES = 2  # servers drop idle connections all the time, which is not worth a warning
_TRIES_AT_A_STRANGER = 6  # a server that has never answered is more likely a typo than an outage

_jitter = random.Random()  # the global generator belongs to the user


def read_range(remote: RemoteObject, part: Range) -> Chunks:
    while remote.missing(part) and not part.transfer.stop.is_set():
        before = part.offset
        try:
            yield from _try_once(remote, part)
        except Interrupted as failure:
            part.failures += 1
            remote.access.meter.add("retries")
            part.transfer.trouble = str(failure)
            pause = _pause(remote, part, failure)
            if part.offset == before:
                remote.server.refused(pause)
            part.transfer.stop.wait(pause)


def _try_once(remote: RemoteObject, part: Range) -> Chunks:
    with remote.server.turn(part.transfer), closing(remote.read(part)) as chunks:
        if part.transfer.stop.is_set():
            return
        for chunk in chunks:
            part.offset += len(chunk)
            remote.access.meter.add("fetched", len(chunk))
            part.failures, part.transfer.trouble = 0, ""
            yield chunk
    if remote.missing(part):
        raise Interrupted(f"the body ended at byte {part.offset}")


def _pause(remote: RemoteObject, part: Range, failure: Interrupted) -> float:
    """How long to wait before the next try, if there is to be one."""
    if failure.pause is not None:
        remote.server.answered = True
    if part.failures >= _TRIES_AT_A_STRANGER and not remote.server.answered:
        raise Unreadable(f"the server cannot be reached ({failure}). Check the address and the proxy.")
    if part.failures > _QUIET_FAILURES and not part.transfer.stop.is_set():
        log.warning("%s: %s; trying again from byte %d", label(remote.url), failure, part.offset)
    backoff = min(_FIRST_PAUSE * 2.0 ** min(part.failures - 1, 16), _LONGEST_PAUSE, remote.access.timeout / 10)
    return max(backoff * _jitter.uniform(0.5, 1), min(failure.pause or 0, DEFAULT_TIMEOUT))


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
