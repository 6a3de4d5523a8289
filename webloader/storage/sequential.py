"""A shard that is fetched and inflated ahead of its reader."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import closing

from .access import Access, Transfer
from .buffers import ChunkBuffer
from .cache_entry import CacheEntry
from .compression import decompressed
from .fetch import can_seek, fetch
from .ranges import MOST_REQUESTED
from .readahead import Chunks, ReadAhead
from .urls import scheme


class SequentialBuffer(ChunkBuffer):
    """A thread fetches and inflates into a bounded buffer. It decides nothing, so timing cannot matter."""

    def __init__(
        self, url: str, access: Access, offset: int, seek: bool, ahead: int, progress: Callable[[], None]
    ) -> None:
        super().__init__(iter(()), offset)
        start = offset if seek else 0
        self._progress = progress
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
