"""The uncompressed bytes of an open shard: a file to jump around in, or a stream read ahead."""

from __future__ import annotations

import os
import stat
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from io import FileIO
from itertools import chain, cycle
from typing import cast

from .access import CHUNK, Access, Transfer, Unreadable
from .cache import CacheEntry
from .compression import MAGIC_SIZE, detect, inflate
from .fetch import Chunks, can_seek, fetch
from .urls import scheme

Stamp = tuple[int, int]  # a file's size and modification time

_TICK = 0.1  # how often a waiting reader shows that it is alive
_LOCAL_AHEAD = CHUNK  # there is no latency to hide on a disk, only the inflating to overlap
_DENSE_READ = 1 << 22
_SPARSE_READ = 1 << 12
_LONG_JUMP = 1 << 14  # past members this large, copying everything costs more than a read per header
_ADVICE_STEP = 1 << 20  # the kernel ignores much of any larger request
_ADVICE_AHEAD = 8 * _ADVICE_STEP

# With reads of one size, look-alike shards would all run dry at once, and the workers with them.
_stagger = cycle(n / 32 for n in range(17, 33))


class Source:
    """Bytes read at offsets that never decrease."""

    file: tuple[str, Stamp] | None = None  # set when others can read members straight from the disk
    size: int | None = None  # as stored
    plain = True

    def __init__(self, start: int) -> None:
        self._buffer, self._base = b"", start

    def window(self, offset: int, need: int) -> tuple[bytes, int]:
        """A buffer and its own offset. It reaches `offset + need`, unless the shard ends before."""
        if offset + need > self._base + len(self._buffer):
            self._buffer, self._base = self._load(offset, need), offset
        return self._buffer, self._base

    def buffered(self, offset: int) -> int:
        """How many bytes from `offset` on are at hand."""
        return self._base + len(self._buffer) - offset if offset >= self._base else 0

    def read(self, offset: int, size: int) -> bytes:
        start = offset - self._base
        if start + size > len(self._buffer):
            start = offset - self.window(offset, size)[1]
        return self._buffer[start : start + size]

    def _load(self, offset: int, need: int) -> bytes:
        raise NotImplementedError

    def passed(self, offset: int) -> None:
        """Let go of what lies before `offset`, so that the next buffer can have the same memory."""
        self._buffer, self._base = self._buffer[offset - self._base :], offset

    def judge(self, *, sound: bool) -> None:
        """Called when the shard has been read to its end, or has failed."""

    def close(self) -> None:
        raise NotImplementedError


def open_source(
    url: str, access: Access, offset: int, *, plain: bool, ahead: int, progress: Callable[[], None]
) -> Source:
    """Start reading at `offset`. `plain` says that the shard is known not to be compressed.

    Nothing is raised before the first read, so a failure keeps its place in the order.
    """
    if scheme(url):
        return StreamSource(url, access, offset, plain and can_seek(url), ahead, progress)
    path = os.path.join(access.folder, url)
    with suppress(OSError):
        if stat.S_ISREG(os.stat(path).st_mode):
            source = FileSource(path, progress, ahead)
            if not source.compressed():
                return source
            source.close()
    return StreamSource(url, access, offset, False, min(ahead, _LOCAL_AHEAD), progress)


def stamp(file: int | str) -> Stamp:
    status = os.stat(file)
    return status.st_size, status.st_mtime_ns


class FileSource(Source):
    """A local plain tar. Only its headers and small members are read here."""

    def __init__(self, path: str, progress: Callable[[], None], ahead: int = _DENSE_READ) -> None:
        super().__init__(0)
        self._file, self._progress = FileIO(path), progress
        self.file = path, stamp(self._file.fileno())
        self.size = self.file[1][0]
        self._advised = 0
        self._amount, self._most = _SPARSE_READ, max(int(min(ahead, _DENSE_READ) * next(_stagger)), 2 * _SPARSE_READ)

    def compressed(self) -> bool:
        return detect(os.pread(self._file.fileno(), MAGIC_SIZE, 0)) is not None

    def _load(self, offset: int, need: int) -> bytes:
        self._progress()
        jumped = offset - self._base - len(self._buffer) > _LONG_JUMP
        self._amount = _SPARSE_READ if jumped else min(2 * self._amount, self._most)
        try:
            if self._amount < self._most:
                self._advise(offset)
            return os.pread(self._file.fileno(), max(need, self._amount), offset)
        except OSError as error:
            raise Unreadable(f"{error.strerror}. Check the disk or the mount.") from None

    def _advise(self, offset: int) -> None:
        """Jumping from header to header would otherwise turn a cold disk's work into random reads."""
        while self._advised < offset + _ADVICE_AHEAD and hasattr(os, "posix_fadvise"):
            self._advised = max(self._advised, offset)
            os.posix_fadvise(self._file.fileno(), self._advised, _ADVICE_STEP, os.POSIX_FADV_WILLNEED)
            self._advised += _ADVICE_STEP

    def close(self) -> None:
        self._file.close()


class StreamSource(Source):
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
