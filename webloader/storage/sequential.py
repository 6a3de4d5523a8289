"""A shard that is fetched and inflated ahead of its reader."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import closing

from .access import Access, DownloadState, can_seek
from .cache import CachedPlace, cached_place
from .compression import decompressed
from .fetch import MOST_REQUESTED, stream
from .files import ChunkBuffer
from .readahead import Chunks, ReadAhead


class SequentialBuffer(ChunkBuffer):
    """A thread fetches and inflates into a bounded buffer. It decides nothing, so timing cannot matter."""

    def __init__(
        self, url: str, access: Access, offset: int, seek: bool, ahead: int, progress: Callable[[], None]
    ) -> None:
        super().__init__(iter(()), offset)
        start = offset if seek else 0
        self._progress = progress
        room = min(ahead // 2, MOST_REQUESTED) if can_seek(url) else 0
        self._transfer = transfer = DownloadState(room=room, awaited=threading.Event())
        self._place = cached_place(url, access, whole=True)
        self._ahead = ReadAhead(self._archive(start, offset - start), ahead - room, transfer, access.timeout)

    def _archive(self, start: int, surplus: int) -> Chunks:
        if isinstance(self._place, CachedPlace):
            self._place.drop_if_outdated(self._transfer.alive)
        with closing(stream(self._place, start, self._transfer)) as stored:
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
        self._place.judge(sound=sound)

    def close(self) -> None:
        self._ahead.close()
