"""The uncompressed bytes of an open shard: to be read at offsets that never decrease."""

from __future__ import annotations

from collections.abc import Iterator
from io import BytesIO

_MOST_RESERVED = 1 << 26  # a damaged header may claim any size, and blocks this large grow without being copied


class Buffer:
    """Bytes read at offsets that never decrease."""

    size: int | None = None  # as stored
    plain = True

    def __init__(self, start: int) -> None:
        self._buffer, self._base = b"", start

    def window(self, offset: int, need: int) -> tuple[bytes, int]:
        """A buffer and its own offset. It reaches `offset + need`, unless the shard ends before."""
        if offset + need > self._base + len(self._buffer):
            self._buffer, self._base = self._load(offset, need), offset
        return self._buffer, self._base

    def at_hand(self, offset: int) -> tuple[int, bytes, int, int]:
        """For a kernel that reads from `offset` on: a descriptor or -1, a buffer, its offset, and where to stop."""
        return -1, self._buffer, self._base, self._base + len(self._buffer)

    def read(self, offset: int, size: int) -> bytes:
        start = offset - self._base
        if start + size > len(self._buffer):
            start = offset - self.window(offset, size)[1]
        return self._buffer[start : start + size]

    def _load(self, offset: int, need: int) -> bytes:
        raise NotImplementedError

    def passed(self, offset: int) -> None:
        """Let go of what lies before `offset`, so that the next buffer can have the same memory."""
        if offset - self._base > len(self._buffer) // 2:  # or short steps would copy it again and again
            self._buffer, self._base = self._buffer[offset - self._base :], offset

    def judge(self, *, sound: bool) -> None:
        """Called when the shard has been read to its end, or has failed."""

    def close(self) -> None:
        raise NotImplementedError


class ChunkBuffer(Buffer):
    """Over chunks, the first of which begins at `start`."""

    def __init__(self, chunks: Iterator[bytes], start: int) -> None:
        super().__init__(start)
        self._chunks, self._taken = chunks, start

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
        chunk = next(self._chunks, b"")
        self._taken += len(chunk)
        return chunk

    def close(self) -> None:
        """Whoever made the chunks ends them."""
