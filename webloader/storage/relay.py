"""Hand a download on to other processes while it lasts, so that those who share a cache fetch a shard once.

The holder of the shard's claim posts in it how far its copy has come. Followers read that copy, and post how far they
want it. Nobody waits for another's loop: if the holder's own reader is slow, a thread downloads for the followers.
"""

from __future__ import annotations

import os
import socket
import threading
import zlib
from collections.abc import Callable
from contextlib import suppress
from io import FileIO
from typing import NamedTuple

from ..common.clock import Clock
from ..common.codec import from_msgpack, to_msgpack
from .access import CHUNK, TICK, Access, Transfer
from .claims import POLL, Claim, patience
from .readahead import Chunks

_WANTED = 8  # bytes at the start of the claim; the progress comes after them
_AHEAD = 8 * CHUNK  # of a follower


class _Progress(NamedTuple):
    copied: int
    size: int | None
    version: str
    copy: str  # the file's name
    host: str  # a network disk does not show another host's writes in their order

    def post(self, board: FileIO) -> None:
        record = to_msgpack(self).ljust(1 << 10, b"\0")
        os.pwrite(board.fileno(), zlib.crc32(record).to_bytes(4) + record, _WANTED)

    @classmethod
    def posted(cls, board: FileIO) -> _Progress | None:
        """None also while it is being written."""
        data = os.pread(board.fileno(), 1 << 16, _WANTED)
        return cls(*from_msgpack(data[4:].rstrip(b"\0"))) if data[:4] == zlib.crc32(data[4:]).to_bytes(4) else None


class Relay:
    """`keep` appends a chunk to the copy and gives that file's path, or None once there is no copy."""

    def __init__(
        self, claim: Claim, source: Chunks, start: int, keep: Callable[[bytes], str | None], transfer: Transfer
    ) -> None:
        self._claim, self._source, self._keep, self._transfer = claim, source, keep, transfer
        self._board = FileIO(os.dup(claim.file.fileno()), "r+")  # the claim may be closed at any time
        self._board.truncate(0)
        self._taken = self._copied = start
        self._copy: FileIO | None = None
        self._posting = True
        self._beyond: bytes | Exception | None = None  # what came after the last chunk of the copy
        self._lock, self._ended = threading.Lock(), threading.Event()

    def chunks(self) -> Chunks:
        """For the holder's own reader."""
        threading.Thread(target=self._serve_followers, name="webloader-relay", daemon=True).start()
        try:
            while chunk := self._next():
                self._taken += len(chunk)
                yield chunk
        finally:
            self._ended.set()
            with self._lock:
                for opened in filter(None, [self._source, self._board, self._copy]):
                    opened.close()

    def _next(self) -> bytes:
        if self._taken >= self._copied:
            with self._lock:
                if self._taken >= self._copied:
                    beyond, self._beyond = self._beyond, None
                    if isinstance(beyond, Exception):
                        raise beyond
                    return self._download()[0] if beyond is None else beyond
        assert self._copy is not None
        return os.pread(self._copy.fileno(), min(self._copied - self._taken, CHUNK), self._taken)

    def _download(self) -> tuple[bytes, bool]:
        """The next chunk, and whether the followers have it too."""
        chunk, transfer = next(self._source, b""), self._transfer
        if (path := chunk and self._keep(chunk)) and self._posting:
            with suppress(OSError):
                self._copy = self._copy or FileIO(path)
                facts = transfer.size, transfer.version, os.path.basename(path), _host()
                _Progress(self._copied + len(chunk), *facts).post(self._board)
                self._copied += len(chunk)
                return chunk, True
        self._posting = False
        return chunk, False

    def _serve_followers(self) -> None:
        wanted, copying = 0, True
        while copying and not self._ended.wait(0 if wanted > self._copied else POLL if wanted else TICK):
            with self._lock:
                if self._ended.is_set() or not self._claim.held or not self._posting:
                    return
                try:
                    wanted = int.from_bytes(os.pread(self._board.fileno(), _WANTED, 0))
                    if wanted > self._copied:
                        chunk, copying = self._download()
                        self._beyond = None if copying else chunk
                except Exception as error:
                    self._beyond, copying = error, False


class Follower:
    """It keeps the holder's copy open, which then outlasts the holder."""

    def __init__(self, folder: str, access: Access) -> None:
        self._folder, self._access = folder, access
        self.copy: FileIO | None = None
        self.offset = 0

    def follow(self, claim: Claim, transfer: Transfer) -> Chunks:
        """The shard from its start, as far as the claim's holder brings it in time."""
        clock = Clock()
        with suppress(OSError, ValueError):  # the latter once it is closed
            while not transfer.stop.is_set() and self.offset != transfer.size:
                is_over, now = claim.is_free(), _Progress.posted(claim.file)
                if now and (now.host != _host() or (self.copy and now.copy != os.path.basename(self.copy.name))):
                    return
                os.pwrite(claim.file.fileno(), (self.offset + _AHEAD).to_bytes(_WANTED), 0)
                if now and self.offset < now.copied and (self.copy or not is_over):
                    self.copy = self.copy or FileIO(os.path.join(self._folder, now.copy))
                    transfer.size, transfer.version = now.size, now.version
                    if not (chunk := os.pread(self.copy.fileno(), min(now.copied - self.offset, CHUNK), self.offset)):
                        return
                    self.offset += len(chunk)
                    yield chunk
                    clock = Clock()
                elif is_over or clock.now() > patience(self._access):
                    return
                else:
                    transfer.alive()
                    transfer.stop.wait(POLL)

    def again(self) -> Chunks:
        """All that it has followed."""
        for offset in range(0, self.offset, CHUNK) if self.copy else ():
            yield os.pread(self.copy.fileno(), min(self.offset - offset, CHUNK), offset)  # type: ignore[union-attr]

    def close(self) -> None:
        if self.copy:
            self.copy.close()


def _host() -> str:
    return socket.gethostname() or "?"
