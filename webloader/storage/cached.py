"""A remote place, read through the cache. A failure of the cache costs the copy, never the data."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import replace

from ..common.clock import Clock
from ..errors import raise_if_shortage
from ..legacy import cache as legacy
from .access import CACHE_BLOCK, CHUNK, Access, Transfer, Unreadable
from .cache import CacheEntry, Identity, identity_of
from .fetch import identify, place_of, read_range
from .places import Changed, LocalFile, Place, Range
from .readahead import Chunks, Silent
from .urls import can_seek, label, origin

log = logging.getLogger("webloader")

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
        self._identity: Identity | None = None  # of the bytes that it has given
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

    def _is_current(self, held: Identity, waiting: Callable[[], None]) -> bool:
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


def _whole_blocks(chunks: Chunks, transfer: Transfer) -> Iterator[bytes]:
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
