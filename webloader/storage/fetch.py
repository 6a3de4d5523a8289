"""The stored bytes of a shard, from wherever it lies."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import closing

from .access import CACHE_BLOCK, CHUNK, Access, DownloadState, can_seek, is_web, scheme
from .places import Command, LocalFile, Place, Range, unreadable_file
from .readahead import Chunks, ReadAhead
from .remote import server_of
from .stores import HubObject, store_object
from .web import WebObject


def place_of(url: str, access: Access) -> Place:
    if kind := {"": LocalFile, "pipe": Command, "hf": HubObject}.get(scheme(url)):
        return kind(url, access)
    return WebObject(url, access) if is_web(url) else store_object(url, access)


def fetch(url: str, start: int, access: Access, transfer: DownloadState) -> Chunks:
    return stream(place_of(url, access), start, transfer)


def stream(place: Place, start: int, transfer: DownloadState) -> Chunks:
    """Yield the bytes from `start` on. Of a remote object, several adjacent ranges are on their way at a time."""
    transfer.source = place.url, place.access.meter
    return (
        Download(place, start, transfer).chunks() if can_seek(place.url) else fetch_range(place, start, None, transfer)
    )


def fetch_ahead(url: str, ahead: int, access: Access, progress: Callable[[], None]) -> Chunks:
    """Yield all the bytes, which a thread fetches up to so far `ahead`. Unlike `fetch`, it keeps to the timeout."""
    transfer = DownloadState()
    with closing(ReadAhead(fetch(url, 0, access, transfer), ahead, transfer, access.timeout)) as thread:
        yield from thread.chunks(progress)


def fetch_range(place: Place, start: int, end: int | None, transfer: DownloadState) -> Chunks:
    """Yield the bytes from `start` to `end`, with one request if nothing fails."""
    transfer.source = place.url, place.access.meter
    with closing(place.read(Range(start, end, transfer))) as chunks:
        for chunk in filter(None, chunks):
            transfer.size = place.stated_size
            transfer.alive()
            yield chunk if end is None else chunk[: end - start]
            start += len(chunk)
            if end is not None and start >= end:  # a server that ignores ranges would go on
                return


def read_range(place: Place, start: int, end: int, waiting: Callable[[], None]) -> bytes:
    """It keeps to the timeout, and calls `waiting` again and again meanwhile."""
    transfer = DownloadState()
    with closing(ReadAhead(fetch_range(place, start, end, transfer), CHUNK, transfer, place.access.timeout)) as ahead:
        return b"".join(ahead.chunks(waiting))


def identify(url: str, access: Access, waiting: Callable[[], None]) -> tuple[int | None, str]:
    """A shard's size, and its time or ETag. That is empty if the server gives neither."""
    if scheme(url):
        read_range(place := place_of(url, access), 0, 1, waiting)
        return place.stated_size, place.version
    try:
        status = os.stat(os.path.join(access.folder, url))
    except OSError as error:
        raise unreadable_file(error) from None
    return status.st_size, str(status.st_mtime_ns)


# Download an object as a series of ranges.
#
# A range is requested only when there is room for all of it, so no connection waits for the reader, and each can serve
# another shard afterwards. Once the reader has had to wait, ranges become shorter and more come at once.

MOST_REQUESTED = 64 * CHUNK
_AT_ONCE_AHEAD = 2  # so that the wait for one answer overlaps the body of another
_AT_ONCE_BEHIND = 8
_LONGEST_RANGE = 16 * CHUNK
_FIRST_RANGE = 2 * CHUNK  # short, since nothing else can be requested before its answer has told the size


class Download:
    def __init__(self, remote: Place, start: int, transfer: DownloadState) -> None:
        self._remote, self._transfer = remote, transfer
        self._start = self._offset = start
        self._room = max(transfer.room, CHUNK)
        self._requested: deque[tuple[Range, ReadAhead]] = deque()
        self._behind = False

    def chunks(self) -> Chunks:
        try:
            while not self._transfer.stop.is_set() and self._has(self._offset):
                self._request()
                part, ahead = self._requested[0]
                part.transfer.awaited = self._transfer.awaited
                chunk = ahead.take(self._waiting)
                self._transfer.size = self._remote.stated_size
                self._behind |= self._transfer.awaited.is_set()
                self._offset += len(chunk)
                if chunk:
                    yield chunk
                else:
                    self._requested.popleft()
        finally:
            for _, ahead in self._requested:
                ahead.close()

    def _has(self, offset: int) -> bool:
        return self._remote.size is None or offset < self._remote.size

    def _request(self) -> None:
        if not self._requested:
            self._begin(self._offset)
        if self._remote.serves_ranges and self._remote.size is not None:
            while (start := self._requested[-1][0].end) is not None and self._fits(start):
                self._begin(start)

    def _fits(self, start: int) -> bool:
        held = start + self._length(start) - self._offset
        at_once = _AT_ONCE_BEHIND if self._behind else _AT_ONCE_AHEAD
        return len(self._requested) < at_once and self._has(start) and held <= self._room

    def _length(self, start: int) -> int:
        """Short ranges bring the next bytes sooner, and long ones cost fewer requests."""
        if start > self._start and not self._behind:
            return min(_LONGEST_RANGE, self._room)
        growing = min((start - self._start) // 4, self._room // _AT_ONCE_BEHIND)
        return min(max(growing, _FIRST_RANGE), self._room)

    def _begin(self, start: int) -> None:
        remote, transfer = self._remote, DownloadState(awaited=threading.Event())
        part = Range(start, (start + self._length(start)) // CACHE_BLOCK * CACHE_BLOCK, transfer)
        ahead = ReadAhead(remote.read(part), self._room + 1, transfer, remote.access.timeout, self._gives_up)
        self._requested.append((part, ahead))

    def _gives_up(self) -> bool:
        """Whether to drop a connection that sends more than was asked for, now that the room is used up."""
        remote, server = self._remote, server_of(self._remote.url)
        can_resume = remote.serves_ranges or (remote.size is not None and not server.ignores_ranges)
        return can_resume or server.crowded

    def _waiting(self) -> None:
        """The first range speaks for the object: progress in a later one is no help to the reader."""
        part, ahead = self._requested[0]
        self._transfer.heard, self._transfer.trouble = part.transfer.heard, part.transfer.trouble
        if self._transfer.stop.is_set():
            ahead.close()
