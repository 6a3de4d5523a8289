"""A bounded local copy of remote shards, which ranks and jobs may share.

Format 2: `<cache_dir>/v2/<sha256 of URL and options>.shard` is a sparse file of the stored bytes. Its `.blocks` file
holds little-endian 64-bit numbers: the shard's size or -1, a checksum of its version, and a mark for each block. A mark
above zero holds the block's CRC-32, so a crash leaves nothing to mend. One below zero is the time at which somebody
claimed to be fetching it. The modification time of that file is the entry's last use.
"""

from __future__ import annotations

import hashlib
import json
import logging
import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from ..common import Clock
from ..errors import raise_if_shortage
from ..legacy import cache as legacy
from .access import CACHE_BLOCK, CHUNK, Access, DownloadState, Unreadable, can_seek, label, origin, scheme
from .fetch import identify, place_of, read_range
from .files import locked
from .places import Changed, LocalFile, Place, Range
from .readahead import Chunks, Silent

log = logging.getLogger("webloader")

_NUMBER = np.dtype("<i8")
_HEAD = 2  # numbers before the marks
_HELD = 1 << 32  # added to a checksum


class CopyIdentity(NamedTuple):
    size: int  # -1 until the end has been seen
    version: int

    def differs(self, other: CopyIdentity) -> bool:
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

    def look(self, first: int = 0, count: int = 0) -> tuple[CopyIdentity | None, np.ndarray]:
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

    def write(self, identity: CopyIdentity, first: int, data: bytes, still_claimed: int = 0) -> bool:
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
            with suppress(FileNotFoundError):  # another process has just evicted it
                _mark_used(self._table)
        return True

    def set_identity(self, identity: CopyIdentity) -> None:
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


def identity_of(size: int | None, version: str) -> CopyIdentity:
    return CopyIdentity(-1 if size is None else size, _version(version))


def _version(text: str) -> int:
    return _HELD + crc32(text.encode(errors="replace"))


def _identity(table: int) -> CopyIdentity | None:
    size, version = _numbers(table, 0, _HEAD).tolist()
    return CopyIdentity(size, version) if version else None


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


# A remote place, read through the cache. A failure of the cache costs the copy, never the data.

_MOST_CLAIMED = 1024  # blocks
_LEAST_WRITTEN = 16 * CACHE_BLOCK  # at a time
_POLL = 0.01
_PATIENCE = 5.0  # seconds for which another's claim may bring nothing
_CHECK_PATIENCE = 10.0  # seconds for which the store is asked whether a copy is current
_COMPARED = 1 << 16  # bytes at the end, where a compressed shard has its checksum and a tar its last sample


class CachedPlace(Place):
    """`whole` says that all of it will be read, so that it is kept only if it fits."""

    def __init__(self, url: str, access: Access, *, whole: bool = False) -> None:
        super().__init__(url, access)
        self.entry, self._source, self._whole = CacheEntry(url, access), place_of(url, access), whole
        self._identity: CopyIdentity | None = None  # of the bytes that it has given
        self._keeps = True
        if earlier := legacy.whole_copy(self.entry.path):
            try:
                self.entry.adopt(earlier)
            except OSError:  # the cache is read-only, or another process was first
                if earlier.exists():
                    self._source, self._keeps = LocalFile(str(earlier), access), False

    def read(self, part: Range) -> Chunks:
        clock, has_hit, patience = Clock(), False, min(_PATIENCE, self.access.timeout / 4)
        while self.missing(part) and not part.transfer.stop.is_set():
            first, lead = divmod(part.offset, CACHE_BLOCK)
            count = math.ceil(min((lead + self.missing(part)) / CACHE_BLOCK, _MOST_CLAIMED))
            data, count = self._held_or_claimed(first, count, patience if clock.now() < patience else 0)
            if data:
                self.access.meter.add("cache_hits", not has_hit)
                has_hit = True
                yield _advance(part, first * CACHE_BLOCK, data)
            elif count:
                yield from self._download(part, first, count)
            else:  # another is fetching it
                part.transfer.alive()
                part.transfer.stop.wait(_POLL)
                continue
            clock = Clock()

    def judge(self, *, sound: bool) -> None:
        if not sound:
            self.entry.remove()
            self._identity = self.size = self.stated_size = None
        elif self._keeps and not can_seek(self.url) and self._source.size is not None:
            with suppress(OSError):  # only now does a command's output count as whole
                self.entry.set_identity(identity_of(self._source.size, ""))

    def drop_if_outdated(self, waiting: Callable[[], None]) -> None:
        """It asks once an iteration. If the store cannot be reached, the copy counts as current."""
        checked = self.access.checked
        if not can_seek(self.url) or self.url in checked or origin(self.url) in checked:
            return
        checked.add(self.url)
        try:
            if (held := self.entry.look()[0]) and not self._is_current(held, waiting):
                self.entry.remove()
        except Unreadable as error:
            if isinstance(error, Silent) or "cannot be reached" in str(error):
                checked.add(origin(self.url))  # so that its other shards do not wait too
            log.warning("%s is read from the cache unchecked: %s", label(self.url), error)
        except OSError as error:
            self._give_up(error)

    def _is_current(self, held: CopyIdentity, waiting: Callable[[], None]) -> bool:
        """Where the server or the entry has no version, the ends are compared."""
        hasty = replace(self.access, timeout=min(self.access.timeout / 2, _CHECK_PATIENCE))
        now, unknown = identity_of(*identify(self.url, hasty, waiting)), identity_of(None, "").version
        if unknown not in (held.version, now.version) or now.size not in (-1, held.size):
            return not held.differs(now)
        first = max(held.size - _COMPARED, 0) // CACHE_BLOCK
        end = self.entry.read(first, self.entry.look(first, _COMPARED // CACHE_BLOCK + 1)[1])
        if not end or read_range(place_of(self.url, hasty), first * CACHE_BLOCK, held.size, waiting) != end:
            return False
        with suppress(OSError):
            self.entry.set_identity(now._replace(size=held.size))
        return True

    def _held_or_claimed(self, first: int, count: int, patience: float) -> tuple[bytes, int]:
        """Some of these blocks, or else how many to fetch. With neither, they are on their way."""
        try:
            held, marks = self.entry.look(first, count)
            if held and marks[0] > 0 and not held.differs(self._identity or held):
                if data := self.entry.read(first, marks[: CHUNK // CACHE_BLOCK]):
                    self._identity, self.size, self.stated_size = held, held.size, held.size
                    return data, 0
                if self.entry.look(first, 1)[1][0] > 0:  # it is damaged, and cannot be removed
                    return b"", count
                return b"", 0
            return b"", self.entry.claim(first, marks, patience) if self._keeps and can_seek(self.url) else count
        except OSError as error:
            self._give_up(error)
            return b"", count

    def _download(self, part: Range, first: int, count: int) -> Chunks:
        source, blocks = self._source, Range(first * CACHE_BLOCK, (first + count) * CACHE_BLOCK, part.transfer)
        start, last = blocks.offset, first + count
        if not first and not can_seek(self.url):  # an earlier run of the command may have given other bytes
            self.entry.remove()
        try:
            with closing(source.read(blocks)) as chunks:
                for data in _whole_blocks(chunks, part.transfer):
                    self._meet_source()
                    self._keep(start // CACHE_BLOCK, data, last)
                    if blocks.end is None:
                        part.end = None
                    yield _advance(part, start, data)
                    start += len(data)
        finally:
            if self._keeps and start < last * CACHE_BLOCK:
                self.entry.release(start // CACHE_BLOCK, last - start // CACHE_BLOCK)

    def _meet_source(self) -> None:
        source = self._source
        identity = identity_of(source.size if can_seek(self.url) else None, source.version)
        if self._identity and self._identity.differs(identity):
            self.entry.remove()
            raise Changed
        self._identity, self.serves_ranges = identity, source.serves_ranges
        self.size, self.stated_size = source.size, source.stated_size

    def _keep(self, first: int, data: bytes, last_claimed: int) -> None:
        if not self._keeps:
            return
        assert self._identity
        claimed = max(last_claimed - first - math.ceil(len(data) / CACHE_BLOCK), 0) * bool(data)
        try:
            is_too_large = self._whole and self._identity.size > self.access.cache_size
            if is_too_large or not self.entry.write(self._identity, first, data, claimed):
                log.info("%s does not fit in cache_size, and is streamed", label(self.url))
                self._keeps = False
                self.entry.release(first, last_claimed - first)
                if self._whole:
                    self.entry.remove()
        except OSError as error:
            self._give_up(error)

    def _give_up(self, error: OSError) -> None:
        raise_if_shortage(error)
        if self._keeps:
            self._keeps = False
            self.entry.remove()
            log.warning("%s is streamed without the cache: %s", label(self.url), error)


def _whole_blocks(chunks: Chunks, transfer: DownloadState) -> Iterator[bytes]:
    """Runs of whole blocks, and last whatever remains."""
    pending = bytearray()
    for chunk in chunks:
        transfer.alive()
        pending += chunk
        if len(pending) >= _LEAST_WRITTEN:
            size = len(pending) // CACHE_BLOCK * CACHE_BLOCK
            yield bytes(memoryview(pending)[:size])
            del pending[:size]
    if not transfer.stop.is_set():
        yield bytes(pending)


def _advance(part: Range, start: int, data: bytes) -> bytes:
    """What a range lacks of the bytes that begin at `start`."""
    wanted = data[part.offset - start : None if part.end is None else max(part.end - start, 0)]
    part.offset += len(wanted)
    return wanted


def cached_place(url: str, access: Access, *, whole: bool = False) -> Place:
    """Through the cache, if there is one and the shard is not local."""
    return CachedPlace(url, access, whole=whole) if access.cache_dir and scheme(url) else place_of(url, access)
