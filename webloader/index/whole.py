"""Hold the shards that cannot be entered in the middle."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing, suppress
from io import BytesIO

from ..errors import ShardError
from ..storage.access import CHUNK, Transfer, Unreadable
from ..storage.cached import CachedPlace
from ..storage.compression import Corrupt, decompressed
from ..storage.excerpts import Fetcher
from ..storage.fetch import place_of, read_range
from ..storage.files import Archive
from ..storage.readahead import Chunks, ReadAhead
from ..storage.seeking import LEAST_SPACING
from ..storage.server import server_of
from ..storage.urls import is_web, label, scheme
from .format2 import Head

_MOST_READ_AGAIN = 1 << 24  # if a larger shard had to make way for others, the loader would all but stop


class WholeShards:
    def __init__(self, fetcher: Fetcher, room: int, progress: Callable[[], None]) -> None:
        self._fetcher, self._room, self._progress = fetcher, room, progress
        self._asked: set[int] = set()  # the servers that have shown whether they give ranges
        self.reads_again = False

    def obstacle(self, archive: Archive, head: Head) -> str | None:
        """Why a shard cannot be entered, if it cannot."""
        if scheme(archive.url) == "pipe":
            return "it comes from a command"
        if is_web(archive.url) and self._ignores_ranges(archive):
            return "its server gives no ranges"
        if archive.compression and head.points == 1 and head.archive_size > 4 * LEAST_SPACING and head.samples > 2:
            return f"its {archive.compression} data has no seek points"
        return None

    def hold(self, archive: Archive, size: int, obstacle: str) -> None:
        """Raises `Unreadable` if it cannot be had."""
        held = self._fetcher.held
        if archive in held:
            return
        while sum(map(len, held.values())) + size > self._room:
            if not held or size > _MOST_READ_AGAIN:
                raise ShardError(
                    label(archive.url),
                    f"{obstacle}, so it must be held whole, and its {size:,} bytes do not fit in a quarter of "
                    f"max_memory{' beside the others' if held else ''}. Run: webloader repack URLS shards/%05d.tgz",
                )
            del held[next(iter(held))]
            self.reads_again = True
        transfer, whole = Transfer(), BytesIO()
        ahead = ReadAhead(self._inflated(archive, transfer), CHUNK, transfer, self._fetcher.access.timeout)
        with closing(ahead), suppress(Corrupt):  # the samples before the damage are sound, and the checksums tell
            for chunk in ahead.chunks(self._progress):
                whole.write(chunk[: size - whole.tell()])
        held[archive] = whole.getvalue()

    def _inflated(self, archive: Archive, transfer: Transfer) -> Chunks:
        with closing(self._fetcher.stored(archive, 0, None, transfer)) as stored:
            yield from decompressed(stored)[1]

    def _ignores_ranges(self, archive: Archive) -> bool:
        server, place = server_of(archive.url), self._fetcher.place(archive.url)
        if id(server) not in self._asked and not (isinstance(place, CachedPlace) and place.entry.path.exists()):
            with suppress(Unreadable):
                read_range(place_of(archive.url, self._fetcher.access), 1, 2, self._progress)
            if server.answered:
                self._asked.add(id(server))
        return server.ignores_ranges
