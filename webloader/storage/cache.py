"""A bounded local copy of remote shards, which ranks and jobs may share.

Format 2: `<cache_dir>/v2/<sha256 of URL and options>.shard` is a sparse file of the stored bytes. Its `.blocks` file
holds little-endian 64-bit numbers: the shard's size or -1, a checksum of its version, and a mark for each block. A mark
above zero holds the block's CRC-32, so a crash leaves nothing to mend. One below zero is the time at which somebody
claimed to be fetching it. The modification time of that file is the entry's last use.
"""

from __future__ import annotations

import hashlib
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from ..legacy import cache as legacy
from .access import CACHE_BLOCK, Access
from .files import locked
from .urls import scheme

_NUMBER = np.dtype("<i8")
_HEAD = 2  # numbers before the marks
_HELD = 1 << 32  # added to a checksum


class Identity(NamedTuple):
    size: int  # -1 until the end has been seen
    version: int

    def differs(self, other: Identity) -> bool:
        return self.version != other.version or (self.size != other.size and min(self.size, other.size) >= 0)


class CacheEntry:
    """Each call opens the files anew, to see what other processes and hosts have written, and may raise OSError."""

    def __init__(self, url: str, access: Access) -> None:
        assert access.cache_dir is not None
        where = access.folder if scheme(url) == "pipe" else None  # a command may name relative paths
        source = json.dumps([url, access.storage_options, where], sort_keys=True, default=lambda _: None)
        self._access, self._folder = access, Path(access.folder, access.cache_dir, "v2")
        self.path = self._folder / f"{hashlib.sha256(source.encode()).hexdigest()}.shard"
        self._table = self.path.with_suffix(".blocks")

    def look(self, first: int = 0, count: int = 0) -> tuple[Identity | None, np.ndarray]:
        """What it is a copy of, if any of it can be read, and the marks of so many blocks."""
        with suppress(FileNotFoundError), open(self._table, "rb", buffering=0) as table:
            identity, marks = _identity(table.fileno()), _numbers(table.fileno(), _HEAD + first, count)
            return identity if identity and identity.size >= 0 else None, marks
        return None, np.zeros(count, _NUMBER)

    def read(self, first: int, marks: np.ndarray) -> bytes:
        """The blocks from this one on, as far as their marks say that they are held. A damaged entry is removed."""
        marks = marks[: np.append(marks > 0, False).argmin()]
        data = b""
        with suppress(FileNotFoundError), open(self.path, "rb", buffering=0) as file:
            data = os.pread(file.fileno(), len(marks) * CACHE_BLOCK, first * CACHE_BLOCK)
        if _marks_of(data) != marks.tolist():
            self.remove()
            return b""
        with suppress(OSError):  # a read-only cache still serves
            _mark_used(self._table)
        return data

    def claim(self, first: int, seen: np.ndarray, patience: float) -> int:
        """Claim blocks from this one on, up to one that is held or that another is fetching. Return how many."""
        with self._locked() as table:
            identity, marks = _identity(table), _numbers(table, _HEAD + first, len(seen))
            is_claimed = (marks < 0) & (-marks > time.time_ns() - patience * 1e9)
            if is_claimed[0] or marks[0] != seen[0]:
                return 0
            is_taken = is_claimed | ((marks > 0) & bool(identity and identity.size >= 0))
            count = 1 + int(np.append(is_taken[1:], True).argmax())
            _put(table, _HEAD + first, [-time.time_ns()] * count)
            return count

    def release(self, first: int, count: int) -> None:
        with suppress(OSError), open(self._table, "r+b", buffering=0) as table:
            _put(table.fileno(), _HEAD + first, np.maximum(_numbers(table.fileno(), _HEAD + first, count), 0))

    def write(self, identity: Identity, first: int, data: bytes, still_claimed: int = 0) -> bool:
        """Whole blocks, or the last one. False if there is no room for them."""
        if not self._make_room(len(data)):
            return False
        with self._locked() as table, open(os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            if (before := _identity(table)) and before.differs(identity):
                os.ftruncate(table, 0)
                file.truncate(0)
            file.seek(first * CACHE_BLOCK)
            file.write(data)
            file.flush()
            _put(table, 0, identity)
            _put(table, _HEAD + first, _marks_of(data) + [-time.time_ns()] * still_claimed)
            _mark_used(self._table)
        return True

    def set_identity(self, identity: Identity) -> None:
        with self._locked() as table:
            _put(table, 0, identity)

    def adopt(self, whole: Path) -> None:
        """Take a file that is a complete copy."""
        with self._locked() as table, open(whole, "rb") as file:
            marks = [mark for chunk in iter(lambda: file.read(64 * CACHE_BLOCK), b"") for mark in _marks_of(chunk)]
            os.rename(whole, self.path)
            _put(table, 0, [file.tell(), _version(""), *marks])

    def remove(self) -> None:
        _remove(self.path)

    @contextmanager
    def _locked(self) -> Iterator[int]:
        self._folder.mkdir(parents=True, exist_ok=True)
        with locked(self._table) as table:
            yield table

    def _make_room(self, size: int) -> bool:
        """The folder keeps a running total, and is listed only once that is over the limit."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with locked(self._folder / "total") as total:
            (used,) = _numbers(total, 0, 1)
            if not used or used + size > self._access.cache_size:
                used = self._evict(self._access.cache_size - size)
            fits = bool(used + size <= self._access.cache_size)
            _put(total, 0, [used + size * fits])
            return fits

    def _evict(self, room: int) -> int:
        """Remove the other entries that were used longest ago, and return the size of the rest."""
        entries = []
        for path in [*self._folder.glob("*.shard"), *legacy.entries(self._folder)]:
            with suppress(FileNotFoundError):
                status, table = path.stat(), path.with_suffix(".blocks")
                last_use = (table if table.exists() else path).stat().st_mtime_ns
                entries.append((last_use, min(status.st_size, 512 * status.st_blocks), path))
        used = sum(size for _, size, _ in entries)
        spare = len(entries) // 10 * (used > room)  # so that the next shards need no listing
        for number, (_, size, path) in enumerate(sorted(entries)):
            if (used > room or number < spare) and path != self.path:
                _remove(path)
                used -= size
        return used


def identity_of(size: int | None, version: str) -> Identity:
    return Identity(-1 if size is None else size, _version(version))


def _version(text: str) -> int:
    return _HELD + crc32(text.encode(errors="replace"))


def _identity(table: int) -> Identity | None:
    size, version = _numbers(table, 0, _HEAD).tolist()
    return Identity(size, version) if version else None


def _marks_of(data: bytes) -> list[int]:
    view = memoryview(data)
    return [_HELD + crc32(view[at : at + CACHE_BLOCK]) for at in range(0, len(data), CACHE_BLOCK)]


def _numbers(descriptor: int, first: int, count: int) -> np.ndarray:
    return np.frombuffer(os.pread(descriptor, 8 * count, 8 * first).ljust(8 * count, b"\0"), _NUMBER)


def _put(descriptor: int, first: int, numbers: object) -> None:
    os.pwrite(descriptor, np.array(numbers, _NUMBER).tobytes(), 8 * first)


def _mark_used(path: Path) -> None:
    now = time.time_ns()  # the file system's own clock ticks too slowly to tell small shards' uses apart
    os.utime(path, ns=(now, now))


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.with_suffix(".blocks").unlink(missing_ok=True)
        path.unlink()
