"""One shard's way into the cache and out of it."""

from __future__ import annotations

import fcntl
import logging
import os
import tempfile
import threading
from contextlib import closing, suppress
from io import FileIO

from ..errors import raise_if_shortage
from .access import Access, Transfer, Unreadable
from .cache import CacheFolder, mark_used, remove_entry
from .claims import Claim
from .fetch import can_seek, fetch, read_file
from .freshness import is_outdated, note_version
from .readahead import Chunks
from .relay import Follower, Relay
from .remote import changed
from .urls import label

log = logging.getLogger("webloader")

_UNKNOWN_SIZE_STEP = 1 << 20  # the least room reserved at a time for a download of unknown size


class CacheEntry:
    """One shard's place in the cache. A failure here costs the copy, never the data."""

    def __init__(self, url: str, access: Access) -> None:
        self._url, self._access, self._folder = url, access, CacheFolder(access)
        self._path = self._folder.path_of(url, ".shard")
        self._part: FileIO | None = None
        self._part_name = ""
        self._reserved = 0
        self._claim: Claim | None = None
        self._follower, self._followed_whole = Follower(str(self._folder.path), access), False
        self._given_up = False
        self._transfer = Transfer()
        self._lock = threading.RLock()  # the fetching thread writes, and the reader decides the end

    def read(self, start: int, transfer: Transfer) -> Chunks:
        """Yield the shard from the cache, from another process's download, or from its source, keeping a copy."""
        self._transfer = transfer
        if can_seek(self._url) and self._path.exists() and is_outdated(self._url, self._path, self._access, transfer):
            self.evict()
        if not start and can_seek(self._url):
            yield from self._follow(transfer)
        if followed := self._follower.offset:
            self._followed_whole = followed == transfer.size
            yield from () if self._followed_whole or transfer.stop.is_set() else self._rest(followed, transfer)
            return
        if self._path.exists():
            self._release()
            try:
                with FileIO(self._path) as file:
                    with suppress(OSError):  # a read-only cache still serves
                        mark_used(self._path)
                    self._access.meter.add("cache_hits")
                    for chunk in read_file(file, start, transfer):
                        start += len(chunk)
                        yield chunk
                return
            except OSError as error:
                raise_if_shortage(error)
                if start and not can_seek(self._url):
                    raise Unreadable(f"its copy in the cache cannot be read: {error}.") from None
                self._warn(error)
        if start:
            self.abandon()
        yield from self._download(fetch(self._url, start, self._access, transfer), start, transfer)

    def _follow(self, transfer: Transfer) -> Chunks:
        """As much as another process downloads. If none does, this one claims the download."""
        follower, try_again = self._follower, True
        while try_again and not self._path.exists() and (claim := self._new_claim()) and not claim.held:
            with closing(claim):
                for chunk in follower.follow(claim, transfer):
                    self._access.meter.add("cache_hits", follower.offset == len(chunk))
                    yield chunk
                try_again = not follower.offset and claim.is_free() and not transfer.stop.is_set()

    def _copy_followed(self, size: int | None, transfer: Transfer) -> None:
        try:
            for chunk in self._follower.again():
                self._keep(chunk, size)
                transfer.alive()
        except (OSError, ValueError):
            self.abandon()

    def _publish_followed(self) -> None:
        """The other process may never read its copy to the end."""
        assert self._follower.copy is not None
        try:
            os.fsync(self._follower.copy.fileno())
            os.link(self._follower.copy.name, self._path)
            self._note_published()
        except OSError:
            if not self._path.exists():
                self._copy_followed(self._follower.offset, Transfer())

    def _rest(self, start: int, transfer: Transfer) -> Chunks:
        """Go on where another process's download stopped."""

        def checked(followed: tuple[int | None, str]) -> Chunks:
            with closing(fetch(self._url, start, self._access, transfer)) as chunks:
                for chunk in chunks:
                    if (transfer.size, transfer.version) != followed:
                        raise changed()
                    yield chunk

        if (claim := self._new_claim()) and not claim.held:
            claim.close()
        self._copy_followed(transfer.size, transfer)
        return self._download(checked((transfer.size, transfer.version)), start, transfer)

    def _download(self, chunks: Chunks, start: int, transfer: Transfer) -> Chunks:
        def keep(chunk: bytes) -> str | None:
            self._keep(chunk, transfer.size)
            return self._part_name if self._part else None

        with self._lock:
            relay = self._claim and Relay(self._claim, chunks, start, keep, transfer)
        with closing(relay.chunks() if relay else chunks) as own:
            for chunk in own:
                if not relay:
                    keep(chunk)
                yield chunk

    def _new_claim(self) -> Claim | None:
        """One that is free is held from here on, until the copy is published or given up."""
        with self._lock, suppress(OSError):
            if not self._given_up:
                claim = Claim(self._path)
                self._claim = claim if claim.is_free() and claim.held else None
                return claim
        return None

    def _release(self) -> None:
        with self._lock:
            if self._claim is not None:
                self._claim.close()
                self._claim = None

    def publish(self) -> None:
        """Called once the shard has been read to its end and found sound."""
        with self._lock:
            if self._followed_whole and not self._given_up:
                self._publish_followed()
            if self._part is not None:
                try:
                    self._part.truncate()
                    os.fsync(self._part.fileno())
                    mark_used(self._part_name)
                    with self._folder.locked():
                        os.replace(self._part_name, self._path)
                        self._note_published()
                except OSError as error:
                    self._warn(error)
            self.abandon()

    def _note_published(self) -> None:
        note_version(self._path, self._transfer.version)
        self._access.checked.add(self._url)

    def abandon(self) -> None:
        with self._lock:
            self._given_up = True
            self._release()
            self._follower.close()
            if self._part is not None:
                with suppress(OSError), self._part:
                    os.unlink(self._part_name)
                self._part = None

    def evict(self) -> None:
        """Called when the shard has been replaced, or has turned out damaged, for which the copy may be to blame."""
        with suppress(OSError):
            remove_entry(self._path)

    def _keep(self, chunk: bytes, size: int | None) -> None:
        with self._lock:
            if self._given_up:
                return
            try:
                needed = len(chunk) + (self._part.tell() if self._part else 0)
                if needed > self._reserved:
                    generous = min(needed + max(needed // 4, _UNKNOWN_SIZE_STEP), self._access.cache_size)
                    self._reserve(max(size or generous, needed))
                while self._part is not None and chunk:
                    chunk = chunk[self._part.write(chunk) :]
            except OSError as error:
                self._warn(error)
                self.abandon()

    def _reserve(self, size: int) -> None:
        """Claim room by growing the file, so that every user of the folder counts it."""
        with self._folder.locked():
            if not self._folder.make_room(size - self._reserved):
                log.info("%s does not fit in cache_size, and is streamed", label(self._url))
                self.abandon()
                return
            if self._part is None:
                descriptor, self._part_name = tempfile.mkstemp(".part", dir=self._folder.path)
                self._part = FileIO(descriptor, "w")
                fcntl.flock(self._part, fcntl.LOCK_EX)
            self._part.truncate(size)
            self._reserved = size

    def _warn(self, error: OSError) -> None:
        log.warning("%s is streamed without the cache: %s", label(self._url), error)
