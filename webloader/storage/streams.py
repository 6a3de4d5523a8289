"""A shard that is fetched and inflated ahead of its reader."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import chain
from typing import cast

from .access import Access, Transfer, Unreadable
from .buffers import Buffer
from .cache import CacheEntry
from .compression import MAGIC_SIZE, detect, inflate
from .fetch import Chunks, fetch
from .urls import scheme

_TICK = 0.1  # how often a waiting reader shows that it is alive


class StreamBuffer(Buffer):
    """A thread fetches and inflates into a bounded buffer. It decides nothing, so timing cannot matter."""

    def __init__(
        self, url: str, access: Access, offset: int, seek: bool, ahead: int, progress: Callable[[], None]
    ) -> None:
        super().__init__(offset)
        start = offset if seek else 0
        self._timeout, self._limit, self._progress = access.timeout, ahead, progress
        self._taken = offset
        self._transfer = Transfer()
        self._chunks: deque[bytes | Exception] = deque()  # b"" or an exception comes last
        self._buffered = 0
        self._changed = threading.Condition()
        self._cache = CacheEntry(url, access) if access.cache_dir and scheme(url) else None
        transfer = self._transfer
        stored = self._cache.read(start, transfer) if self._cache else fetch(url, start, access, transfer)
        threading.Thread(
            target=self._fill, args=(stored, start, offset - start), name="webloader-fetch", daemon=True
        ).start()

    def _fill(self, stored: Chunks, start: int, surplus: int) -> None:
        last: bytes | Exception = b""
        try:
            with closing(stored):
                for chunk in stored if start else self._inflated(stored):
                    self._transfer.alive()
                    if surplus < len(chunk):  # after a resume, all open shards get to their places at once
                        self._put(chunk[surplus:])
                    surplus = max(surplus - len(chunk), 0)
                    if self._transfer.stop.is_set():
                        return
        except Exception as error:
            last = error
        with self._changed:
            self._chunks.append(last)
            self._changed.notify()

    def _put(self, chunk: bytes) -> None:
        with self._changed:
            self._chunks.append(chunk)
            self._buffered += len(chunk)
            self._changed.notify()
            while self._buffered >= self._limit and not self._transfer.stop.is_set():
                self._changed.wait()

    def _inflated(self, stored: Iterator[bytes]) -> Iterator[bytes]:
        head = b""
        while len(head) < MAGIC_SIZE and (chunk := next(stored, b"")):
            head += chunk
        kind = detect(head)
        self.plain = kind is None
        whole = chain([head] if head else [], stored)
        return whole if kind is None else inflate(whole, kind)

    def read(self, offset: int, size: int) -> bytes:
        if offset + size <= self._taken:
            return super().read(offset, size)
        parts = self._gather(offset, size)
        if parts:  # the last chunk serves as the buffer as it is, which saves copying the stream twice
            self._buffer = cast(bytes, parts[-1].obj)
            self._base = self._taken - len(self._buffer)
            parts[-1] = parts[-1][: len(parts[-1]) + offset + size - self._taken]
        return b"".join(parts)

    def _load(self, offset: int, need: int) -> bytes:
        return b"".join(self._gather(offset, need))

    def _gather(self, offset: int, need: int) -> list[memoryview]:
        """The bytes from `offset` to the end of the last chunk taken."""
        parts = [memoryview(self._buffer)[offset - self._base :]]
        while self._taken < offset + need and (chunk := self._take()):
            parts.append(memoryview(chunk)[max(offset - self._taken, 0) :])
            self._taken += len(chunk)
            if self._taken <= offset:
                parts.clear()  # even an empty view would keep a skipped chunk in memory
        self.size = self._transfer.size
        return parts

    def _take(self) -> bytes:
        self._transfer.alive()
        self._progress()
        with self._changed:
            while not self._chunks:
                if time.monotonic() - self._transfer.heard > self._timeout:
                    cause = f" ({self._transfer.trouble})" if self._transfer.trouble else ""
                    raise Unreadable(f"no data for {self._timeout:g} s{cause}. Raise timeout to wait longer.")
                self._changed.wait(min(_TICK, self._timeout / 4))
                self._progress()
            chunk = self._chunks[0]
            if isinstance(chunk, Exception):
                raise chunk
            if chunk:
                self._chunks.popleft()
                self._buffered -= len(chunk)
                self._changed.notify()
            return chunk

    def judge(self, *, sound: bool) -> None:
        if self._cache and sound:
            self._cache.publish()
        elif self._cache:
            self._cache.evict()

    def close(self) -> None:
        self._transfer.stop.set()
        with self._changed:
            self._chunks.clear()
            self._changed.notify()
        if self._cache:
            self._cache.abandon()
