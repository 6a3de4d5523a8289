"""Keep the excerpts that were fetched of remote files.

`<cache_dir>/v1/<name>.excerpts` is a sparse file in which each lies at its own offset. Nothing records which are there:
whoever reads one knows its checksum. So any number of processes may write at once, and a crash leaves nothing to mend.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from .access import Access, Transfer
from .cache import CacheFolder, mark_used
from .claims import Claim
from .urls import label

log = logging.getLogger("webloader")

_MOST_CLAIMED = 1 << 26  # room that is made at a time
_DISK_BLOCK = 1 << 12


class ExcerptCache:
    """A failure here costs the copy, never the data."""

    def __init__(self, access: Access) -> None:
        self._access, self._folder = access, CacheFolder(access)
        self._step = min(access.cache_size // 64, _MOST_CLAIMED)
        self._room = 0
        self._warned = False

    def path(self, url: str) -> Path:
        return self._folder.path_of(url, ".excerpts")

    def read(self, url: str, places: Sequence[tuple[int, int]]) -> list[bytes]:
        """Whatever lies at each offset, in that size."""
        try:
            with open(path := self.path(url), "rb", buffering=0) as file:
                with suppress(OSError):  # a read-only cache still serves
                    mark_used(path)
                return [os.pread(file.fileno(), size, offset) for offset, size in places]
        except OSError:
            return []

    @contextmanager
    def turn_to_fetch(self, url: str, offset: int, transfer: Transfer) -> Iterator[None]:
        """Wait for any other process that is fetching the same, and have later ones wait for this."""
        with ExitStack() as stack:
            with suppress(OSError):
                claim = stack.enter_context(closing(Claim(self._folder.path_of(url, f".{offset}"))))
                claim.wait(self._access, transfer)
            yield

    def write(self, url: str, excerpts: Sequence[tuple[int, bytes]]) -> None:
        size = sum(len(data) + min(_DISK_BLOCK, 4 * len(data) + 2048) for _, data in excerpts)
        try:
            if excerpts and self._claim(size):
                with open(os.open(path := self.path(url), os.O_WRONLY | os.O_CREAT, 0o600), "wb", buffering=0) as file:
                    for offset, data in excerpts:
                        os.pwrite(file.fileno(), data, offset)
                mark_used(path)
        except OSError as error:
            if not self._warned:
                self._warned = True
                log.warning("%s is read without the cache: %s", label(url), error)

    def _claim(self, size: int) -> bool:
        if size > self._room:
            with self._folder.locked():
                if not self._folder.make_room(size + self._step):
                    return False
            self._room = size + self._step
        self._room -= size
        return True
