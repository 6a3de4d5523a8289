"""Read the heads and sections of an index's parts, many at a time."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from ..errors import ShardError
from ..storage.access import Unreadable
from ..storage.excerpts import Fetcher, Mismatch, read_all, read_local
from ..storage.files import Archive, file_changed
from ..storage.seeking import SeekPoint
from ..storage.urls import label, scheme
from .format2 import Head, decode_head, decode_page, section_offsets
from .store import DOUBTFUL, IndexStore
from .summary import Index, Summary

log = logging.getLogger("webloader")

T = TypeVar("T")

_PART_SIZE, _SECTION_SIZE = 3000, 150  # about how many bytes of Python's objects each takes


@dataclass(eq=False, slots=True)
class Part:
    shard: int
    head: Head
    offsets: list[int]  # of its sections
    hashes: np.ndarray | None = None


class Parts:
    """Nothing is used before it has met its checksum. A local shard's part that does not is built again."""

    def __init__(self, index: Index, fetcher: Fetcher, progress: Callable[[], None]) -> None:
        self._index, self._fetcher, self._progress = index, fetcher, progress
        self._rebuilt: dict[int, Summary] = {}
        self.clear()

    def clear(self) -> None:
        self._open: dict[int, Part] = {}
        self.size = 0  # in bytes

    def of(self, shards: Sequence[int]) -> list[Part]:
        lacking = sorted(set(shards).difference(self._open))
        for shard, data in zip(lacking, self._read([(shard, None) for shard in lacking]), strict=True):
            try:
                self._open[shard] = self._opened(shard, data)
            except (ValueError, Unreadable) as error:
                self._open[shard] = self._built_again(shard, error)
        return list(map(self._open.__getitem__, shards))

    def pages(self, pages: Sequence[tuple[Part, int]]) -> list[tuple[np.ndarray, SeekPoint | None]]:
        return self._sections(pages, decode_page)

    def hashes(self, shards: Sequence[int]) -> list[Any]:
        """Of each shard's keys."""
        filled = [shard for shard in set(shards) if self._index.counts[shard]]
        lacking = [(part, len(part.head.firsts) - 1) for part in self.of(filled) if part.hashes is None]
        for (part, _), data in zip(lacking, self._sections(lacking, lambda data, *_: data), strict=True):
            part.hashes, self.size = np.frombuffer(data, "<u4"), self.size + len(data)
        return [self._open[shard].hashes if self._index.counts[shard] else np.zeros(0, "<u4") for shard in shards]

    def _summary(self, shard: int) -> Summary:
        return self._rebuilt.get(shard) or self._index.summaries[shard]

    def _read(self, sections: Sequence[tuple[int, int | None]]) -> list[Any]:
        """Each is a shard, and a section's number or None for the head. A failure is a result like any other."""
        found: list[Any] = []
        remote = {}
        for shard, number in sections:
            place = (summary := self._summary(shard)).place
            if number is None:
                offset, size, checksum = 0, summary.head_size, summary.head_checksum
            else:
                part = self._open[shard]
                offset, size, checksum = part.offsets[number], part.head.sizes[number], part.head.checksums[number]
            if isinstance(place, bytes):
                found.append(place[offset : offset + size])
            elif scheme(place):
                remote[len(found)] = Archive(place), (offset, size, checksum, 0, None)
                found.append(None)
            else:
                found.append(read_local(place, offset, size, checksum))
        for at, data in zip(remote, read_all(self._fetcher, list(remote.values()), self._progress), strict=True):
            found[at] = data
        return found

    def _opened(self, shard: int, data: bytes | Unreadable) -> Part:
        head = decode_head(_bytes(data))
        if head.has_doubtful_points and not scheme(self._index.urls[shard]):
            raise ValueError(DOUBTFUL)
        if head.samples != self._index.counts[shard]:
            raise ValueError(f"it has {head.samples:,} samples, and not {self._index.counts[shard]:,}")
        self.size += _PART_SIZE + _SECTION_SIZE * len(head.firsts)
        return Part(shard, head, section_offsets(head, self._summary(shard).head_size))

    def _sections(self, sections: Sequence[tuple[Part, int]], decode: Callable[[bytes, Head, int], T]) -> list[T]:
        decoded, mended = [], set()
        for (part, number), data in zip(sections, self._read([(p.shard, n) for p, n in sections]), strict=True):
            try:
                decoded.append(decode(_bytes(data), part.head, number))
            except (ValueError, Unreadable) as error:
                if part not in mended:
                    mended.add(part)
                    if (new := self._built_again(part.shard, error)).head.firsts != part.head.firsts:
                        raise self._unusable(part.shard, error) from None
                    part.head, part.offsets = new.head, new.offsets
                decoded.append(decode(_bytes(*self._read([(part.shard, number)])), part.head, number))
        return decoded

    def _built_again(self, shard: int, cause: Exception) -> Part:
        url, summary = self._index.urls[shard], self._summary(shard)
        if scheme(url):
            raise self._unusable(shard, cause)
        log.warning("The index of %s is built again, since %s.", url, _reason(cause))
        new = IndexStore(self._fetcher.access, last_dot=summary.last_dot).replacement(url, summary, self._progress)
        if (new.samples, new.size, new.stamp) != (summary.samples, summary.size, summary.stamp):
            raise ShardError(url, str(file_changed()))
        self._rebuilt[shard] = new
        return self._opened(shard, *self._read([(shard, None)]))

    def _unusable(self, shard: int, cause: Exception) -> ShardError:
        place = self._summary(shard).place
        return ShardError(
            label(self._index.urls[shard]),
            f"its index {label(place) if isinstance(place, str) else ''} cannot be used, since {_reason(cause)}. "
            "Copy that with the manifest, or run `webloader index --offsets --overwrite` again.",
        )


def _bytes(data: bytes | Unreadable) -> bytes:
    if isinstance(data, Unreadable):
        raise data
    return data


def _reason(error: Exception) -> str:
    if isinstance(error, Mismatch):
        return "it is damaged, or is not the one that was listed"
    return f"it cannot be read ({str(error).rstrip('.')})" if isinstance(error, Unreadable) else str(error)
