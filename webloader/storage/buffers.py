"""The uncompressed bytes of an open shard: to be read at offsets that never decrease."""

from __future__ import annotations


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
