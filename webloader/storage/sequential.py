"""A shard that is fetched and inflated ahead of its reader."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import closing
from io import BytesIO

from .access import Access, Transfer
from .buffers import Buffer
from .cache import CacheEntry
from .compression import decompressed
from .fetch import can_seek, fetch
from .ranges import MOST_REQUESTED
from .readahead import Chunks, ReadAhead
from .urls import scheme

_MOST_RESERVED = 1 << 26  # a damaged header may claim any size, and blocks this large grow without being copied


class SequentialBuffer(Buffer):
    """A thread fetches and inflates into a bounded buffer. It decides nothing, so timing cannot matter."""

    def __init__(
        self, url: str, access: Access, offset: int, seek: bool, ahead: int, progress: Callable[[], None]
    ) -> None:
        super().__init__(offset)
        start = offset if seek else 0
        self._taken, self._progress = offset, progress
        room = min(ahead // 2, MOST_REQUESTED) if can_seek(url) else 0
        self._transfer = transfer = Transfer(room=room, awaited=threading.Event())
        self._cache = CacheEntry(url, access) if access.cache_dir and scheme(url) else None
        stored = self._cache.read(start, transfer) if self._cache else fetch(url, start, access, transfer)
        self._ahead = ReadAhead(self._archive(stored, start, offset - start), ahead - room, transfer, access.timeout)

    def _archive(self, stored: Chunks, start: int, surplus: int) -> Chunks:
        with closing(stored):
            self.plain, chunks = (True, stored) if start else decompressed(stored)
            for chunk in chunks:
                yield chunk[surplus:]  # after a resume, all open shards get to their places at once
                surplus = max(surplus - len(chunk), 0)

    def read(self, offset: int, size: int) -> bytes:
        if offset + size <= self._taken:
            return super().read(offset, size)
        # BytesIO is filled in place and hands its bytes over, where joining chunks would hold them twice.
        member = BytesIO(bytes(min(size, _MOST_RESERVED)))
        member.write(memoryview(self._buffer)[offset - self._base :])
        while (base := self._taken) < offset + size and (chunk := self._take()):
            self._buffer, self._base = chunk, base  # as it is, which saves copying the stream twice
            member.write(memoryview(chunk)[max(offset - base, 0) : offset + size - base])
        member.truncate()
        return member.getvalue()

    def _load(self, offset: int, need: int) -> bytes:
        parts = [self._buffer[offset - self._base :]]
        while (base := self._taken) < offset + need and (chunk := self._take()):
            parts.append(chunk[max(offset - base, 0) :])
        return b"".join(filter(None, parts))  # a lone part is not copied

    def _take(self) -> bytes:
        self._progress()
        try:
            chunk = self._ahead.take(self._waiting)
        finally:
            self._transfer.awaited.clear()
        self._taken += len(chunk)
        self.size = self._transfer.size
        return chunk

    def _waiting(self) -> None:
        self._transfer.awaited.set()
        self._progress()

    def judge(self, *, sound: bool) -> None:
        if self._cache and sound:
            self._cache.publish()
        elif self._cache:
            self._cache.evict()

    def close(self) -> None:
        self._ahead.close()
        if self._cache:
            self._cache.abandon()
