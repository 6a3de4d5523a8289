"""Read the heads and pages of an index as they are needed, and keep the latest within a bound."""

from __future__ import annotations

import logging
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..errors import ShardError
from ..storage.access import Unreadable
from ..storage.excerpts import Fetcher, Mismatch, read_all
from ..storage.files import Archive
from ..storage.seeking import SeekPoint
from ..storage.urls import label, scheme
from .part import Head, decode_head, decode_page, section_offsets
from .store import IndexStore
from .summary import Index, Summary

log = logging.getLogger("webloader")

_LEAST_ROOM = 1 << 20
_OVERHEAD = 300  # bytes of Python's objects for a page, and a tenth of those for a part


@dataclass(eq=False, slots=True)
class Part:
    shard: int
    head: Head
    offsets: list[int]  # of its sections
    pages: list[Page | None]
    hashes: np.ndarray | None = None
    details: Any = field(default=None)  # what the tables have worked out for it


@dataclass(eq=False, slots=True)
class Page:
    part: Part
    first: int  # its first sample's number in the index
    form: np.dtype
    size: int  # of a record
    records: bytes
    point: SeekPoint | None


class Pages:
    """Nothing is used before it has met its checksum. A local shard's part that does not is built again."""

    def __init__(self, index: Index, fetcher: Fetcher, room: int, progress: Callable[[], None]) -> None:
        self._index, self._fetcher, self._progress = index, fetcher, progress
        self._summaries: dict[int, Summary] = {}  # of the parts that were built again
        self._parts: dict[int, Part] = {}
        self._room, self._held = max(room, _LEAST_ROOM), 0

    def of(self, numbers: np.ndarray) -> list[Page]:
        """The page of each of these samples."""
        if self._held > self._room:
            self._parts, self._held = {}, 0
        shards = self._index.shards(numbers)
        within = (numbers - self._index.starts[shards]).tolist()
        parts = self.parts(shards.tolist())
        places = [bisect_right(part.head.firsts, number) - 1 for part, number in zip(parts, within, strict=True)]
        pages = [part.pages[place] for part, place in zip(parts, places, strict=True)]
        if None in pages:
            lacking = {(part, place) for part, place, page in zip(parts, places, pages, strict=True) if page is None}
            self._load(list(lacking), self._add_page)
            pages = [part.pages[place] for part, place in zip(parts, places, strict=True)]
        return pages  # type: ignore[return-value]

    def parts(self, shards: Sequence[int]) -> list[Part]:
        if lacking := list(set(shards).difference(self._parts)):
            found = self._read([(shard, None, 0, *self._summary(shard)[1:3]) for shard in lacking])
            for shard, data in zip(lacking, found, strict=True):
                try:
                    self._parts[shard] = self._part(shard, data)
                except (ValueError, Unreadable) as error:
                    self._parts[shard] = self._rebuilt(shard, error)
        return list(map(self._parts.__getitem__, shards))

    def hashes(self, shards: Sequence[int]) -> list[np.ndarray]:
        """Of each shard's keys."""
        filled = [shard for shard in shards if self._index.counts[shard]]
        parts = dict(zip(filled, self.parts(filled), strict=True))
        self._load([(part, len(part.pages)) for part in parts.values() if part.hashes is None], self._add_hashes)
        return [parts[shard].hashes if shard in parts else np.zeros(0, "<u4") for shard in shards]  # type: ignore[misc]

    def _summary(self, shard: int) -> Summary:
        return self._summaries.get(shard) or self._index.summaries[shard]

    def _read(self, sections: Sequence[tuple[int, int | None, int, int, int]]) -> list[Any]:
        """Each is a shard, a section's number or None for the head, and its offset, size and checksum."""
        found: list[Any] = []
        wanted = {}
        for shard, number, offset, size, checksum in sections:
            if isinstance(place := self._summary(shard).place, str):
                wanted[len(found)] = Archive(place), (offset, size, checksum, 0, None)
                found.append(None)
            elif isinstance(place, bytes):
                found.append(place[offset : offset + size])
            else:
                found.append(place.head(shard) if number is None else place.section(shard, number))
        for at, data in zip(wanted, read_all(self._fetcher, list(wanted.values()), self._progress), strict=True):
            found[at] = data
        return found

    def _part(self, shard: int, data: bytes | Head | Unreadable) -> Part:
        head = data if isinstance(data, Head) else decode_head(_bytes(data))
        if head.samples != self._index.counts[shard]:
            raise ValueError(f"it has {head.samples:,} samples, and not {self._index.counts[shard]:,}")
        self._held += _OVERHEAD * (10 + len(head.firsts) // 2)
        return Part(shard, head, section_offsets(head, self._summary(shard).head_size), [None] * (len(head.firsts) - 1))

    def _load(self, sections: Sequence[tuple[Part, int]], add: Callable[[Part, int, bytes], None]) -> None:
        heads = [part.head for part, _ in sections]
        for (part, number), head, data in zip(sections, heads, self._read(list(_located(sections))), strict=True):
            try:
                add(part, number, _bytes(data))
            except (ValueError, Unreadable) as error:
                if part.head is head:
                    new = self._rebuilt(part.shard, error)
                    if new.head.firsts != head.firsts:
                        raise self._unusable(part.shard, error) from None
                    part.head, part.offsets = new.head, new.offsets
                add(part, number, _bytes(self._read(list(_located([(part, number)])))[0]))

    def _add_page(self, part: Part, number: int, data: bytes) -> None:
        records, point = decode_page(data, part.head, number)
        first = int(self._index.starts[part.shard]) + part.head.firsts[number]
        part.pages[number] = Page(part, first, records.dtype, records.itemsize, records.tobytes(), point)
        self._held += _OVERHEAD + records.nbytes + len((point and point.window) or b"")

    def _add_hashes(self, part: Part, number: int, data: bytes) -> None:
        part.hashes = np.frombuffer(data, "<u4")
        self._held += len(data)

    def _rebuilt(self, shard: int, cause: Exception) -> Part:
        url, summary = self._index.urls[shard], self._summary(shard)
        if scheme(url):
            raise self._unusable(shard, cause)
        log.warning("The index of %s is built again, since %s.", url, _reason(cause))
        new = IndexStore(self._fetcher.access, last_dot=summary.last_dot).replacement(url, summary, self._progress)
        if (new.samples, new.size, new.stamp) != (summary.samples, summary.size, summary.stamp):
            raise ShardError(url, "the file changed while it was being read. Start again once it is stable.")
        self._summaries[shard] = new
        return self._part(shard, self._read([(shard, None, 0, new.head_size, new.head_checksum)])[0])

    def _unusable(self, shard: int, cause: Exception) -> ShardError:
        place = self._summary(shard).place
        return ShardError(
            label(self._index.urls[shard]),
            f"its index {label(place) if isinstance(place, str) else ''} cannot be used, since {_reason(cause)}. "
            "Copy that with the manifest, or run `webloader index --offsets --overwrite` again.",
        )


def _located(sections: Iterable[tuple[Part, int]]) -> Iterable[tuple[int, int, int, int, int]]:
    for part, number in sections:
        head = part.head
        place = (part.offsets[number], head.sizes[number], head.checksums[number]) if head.sizes else (0, 0, 0)
        yield part.shard, number, *place


def _bytes(data: bytes | Unreadable) -> bytes:
    if isinstance(data, Unreadable):
        raise data
    return data


def _reason(error: Exception) -> str:
    if isinstance(error, Mismatch):
        return "it is damaged, or is not the one that was listed"
    return f"it cannot be read ({str(error).rstrip('.')})" if isinstance(error, Unreadable) else str(error)
