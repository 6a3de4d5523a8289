"""Download an object as a series of ranges.

A range is requested only when there is room for all of it, so no connection waits for the reader, and each can serve
another shard afterwards. Once the reader has had to wait, ranges become shorter and more come at once.
"""

from __future__ import annotations

import threading
from collections import deque

from .access import CACHE_BLOCK, CHUNK, Transfer
from .places import Place, Range
from .readahead import Chunks, ReadAhead
from .server import server_of

MOST_REQUESTED = 64 * CHUNK
_AT_ONCE_AHEAD = 2  # so that the wait for one answer overlaps the body of another
_AT_ONCE_BEHIND = 8
_LONGEST_RANGE = 16 * CHUNK
_FIRST_RANGE = 2 * CHUNK  # short, since nothing else can be requested before its answer has told the size


class Download:
    def __init__(self, remote: Place, start: int, transfer: Transfer) -> None:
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
        remote, transfer = self._remote, Transfer(awaited=threading.Event())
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
