"""One shard's *part* of an index: where each of its samples lies.

Formats 2 and 3, little-endian. The magic, the head's size, and the head, which is compressed JSON. Then the pages, and
last a CRC-32 of each key. The head has a checksum of each of those, so any of them can be read and checked by itself.

A page has the records of neighbouring samples, all of one width. In a compressed shard it also has the seek point
before them, and is compressed itself.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from zlib_ng import zlib_ng

from ..errors import ShardError
from ..samples.fields import LINE
from ..storage.access import label
from ..storage.compression import DeflateError, SeekPoint
from ..storage.excerpts import checksum

VERSION = 3
OWN_KEY = b"?"  # stands for the key of a line that names one; other lines have an empty key
PAGE_LENGTH = 128  # records; with a seek point a page may have more

_MAGIC = b"webloader index part\n"
PREFIX_SIZE = len(_MAGIC) + 4
_PAGE = struct.Struct("<HIQQi")  # the key's width, the most members, the point's bit and offset, its window's size
_LONGEST_PAGE = 2048
_MOST_INFLATED = 1 << 30


class Head(NamedTuple):
    size: int  # of the shard as it is stored
    stamp: str  # its time or ETag
    last_dot: bool
    compression: str | None
    archive_size: int
    points: int  # how many seek points it has, its start included
    kinds: list[list[str]]  # each list of fields that a sample has
    faults: list[list[Any]]  # for each bad sample its number, field and problem
    damage: list[Any] | None  # the problem and offset at which the shard could not be read on
    firsts: Sequence[int] = (0,)  # each page's first sample, and then the number of samples
    sizes: Sequence[int] = ()  # of the pages, and of the keys' hashes
    checksums: Sequence[int] = ()
    probe: int | None = None  # of a local shard, from format 3 on
    version: int = VERSION

    @property
    def has_doubtful_points(self) -> bool:
        """Format 2 misplaced the points that lie in very compressible data."""
        return self.version == 2 and self.compression == "gzip" and self.points > 1

    @property
    def samples(self) -> int:
        return self.firsts[-1]


class Samples(NamedTuple):
    """Some of a shard's, column by column."""

    kinds: np.ndarray
    keys: Sequence[bytes]
    members: np.ndarray  # for each sample and member, its offset, size and checksum
    stored_ends: np.ndarray  # how much of a compressed file it takes


@lru_cache(1 << 10)
def record_type(key_width: int, members: int, compressed: bool) -> np.dtype:
    fields: list[Any] = [("kind", "<u4"), ("key", f"S{key_width}"), ("members", "<u8", (members, 3))]
    return np.dtype(fields + [("stored_end", "<u8")] * compressed)


def encode_part(head: Head, samples: Samples, points: Sequence[SeekPoint], point_numbers: np.ndarray) -> bytes:
    """`point_numbers` says which point lies before each sample."""
    count = len(samples.keys)
    changes = [0, *(np.flatnonzero(np.diff(point_numbers)) + 1).tolist(), count]
    length = _LONGEST_PAGE if len(points) > 1 else PAGE_LENGTH
    firsts = [first for start, stop in pairwise(changes) for first in range(start, stop, length)] + [count]
    sections = []
    for start, stop in pairwise(firsts):
        own = Samples(*(column[start:stop] for column in samples))  # type: ignore[arg-type]
        sections.append(encode_page(own, head.kinds, points[point_numbers[start]] if head.compression else None))
    is_lines = [LINE] in head.kinds  # whose own checksums tell them apart, as keys would
    hashes = samples.members[:, 0, 2] if is_lines else np.array(list(map(zlib_ng.crc32, samples.keys)))
    sections.append(hashes.astype("<u4").tobytes())
    head = head._replace(firsts=firsts, sizes=list(map(len, sections)), checksums=list(map(checksum, sections)))
    packed = zlib_ng.compress(json.dumps(head._asdict()).encode())
    return b"".join([_MAGIC, len(packed).to_bytes(4, "little"), packed, *sections])


def encode_page(samples: Samples, kinds: Sequence[Sequence[str]], point: SeekPoint | None) -> bytes:
    key_width = -(-max(map(len, samples.keys)) // 8) * 8 or 8  # rounded, so that most pages have the same
    width = max(len(kinds[kind]) for kind in set(samples.kinds.tolist()))
    records = np.zeros(len(samples.keys), record_type(key_width, width, point is not None))
    records["kind"], records["key"], records["members"] = samples.kinds, samples.keys, samples.members[:, :width]
    if point is None:
        return _PAGE.pack(key_width, width, 0, 0, -1) + records.tobytes()
    records["stored_end"] = samples.stored_ends
    header = _PAGE.pack(key_width, width, point.bit, point.offset, -1 if point.window is None else len(point.window))
    return header + (point.window or b"") + zlib_ng.compress(records.tobytes(), 3)


def head_size(prefix: bytes) -> int:
    """From a part's first bytes, how many belong to its head."""
    if not prefix.startswith(_MAGIC):
        raise ValueError("it is no part of an index")
    return PREFIX_SIZE + int.from_bytes(prefix[len(_MAGIC) : PREFIX_SIZE], "little")


def decode_head(data: bytes) -> Head:
    """Raises ValueError, as `decode_page` does, whatever is wrong with the bytes."""
    try:
        document = json.loads(_inflate(data[PREFIX_SIZE : head_size(data)]))
        if (version := document["version"]) not in (2, VERSION):
            raise ValueError(f"it has format {version!r:.20}, and this webloader reads up to {VERSION}")
        head = Head(**document)
        numbers = [head.size + 1, head.archive_size, head.points, *head.firsts, *head.sizes, *head.checksums]
        sound = all(type(number) is int and 0 <= number < 1 << 64 for number in numbers)
        sound = sound and all(type(field) is str for kind in head.kinds for field in kind)
        sound = sound and all(type(number) is int and type(problem) is str for number, _, problem in head.faults)
        sound = sound and len(head.firsts) == len(head.sizes) == len(head.checksums) and head.firsts[0] == 0
        sound = sound and all(a < b for a, b in pairwise(head.firsts)) and head.sizes[-1] == 4 * head.samples
    except (TypeError, LookupError, AttributeError, RecursionError):
        sound = False
    if not sound or head.compression not in (None, "gzip", "zstd", "xz", "bzip2") or max(head.sizes) > _MOST_INFLATED:
        raise ValueError("it is damaged")
    return head


def section_offsets(head: Head, start: int) -> list[int]:
    return list(accumulate(head.sizes, initial=start))


def decode_page(data: bytes, head: Head, number: int) -> tuple[np.ndarray, SeekPoint | None]:
    try:
        key_width, width, bit, offset, window_size = _PAGE.unpack_from(data)
        start = _PAGE.size + max(window_size, 0)
        point = SeekPoint(bit, offset, None if window_size < 0 else data[_PAGE.size : start], head.has_doubtful_points)
        body = _inflate(data[start:]) if head.compression else data[start:]
        records = np.frombuffer(body, record_type(key_width, width, bool(head.compression)))
    except (struct.error, TypeError, ValueError):
        raise ValueError("it is damaged") from None
    if len(records) != head.firsts[number + 1] - head.firsts[number] or records["kind"].max() >= len(head.kinds):
        raise ValueError("it is damaged")
    return records, point if head.compression else None


def _inflate(data: bytes) -> bytes:
    stream = zlib_ng.decompressobj()
    try:
        inflated: bytes = stream.decompress(data, _MOST_INFLATED)
    except DeflateError:
        raise ValueError("it is damaged") from None
    if not stream.eof:
        raise ValueError("it is damaged")
    return inflated


# What is known of a source's index without opening any of its parts.


class Summary(NamedTuple):
    """Of one shard's part. A manifest that was made with `--offsets` has one for each shard."""

    place: str | bytes  # a path or URL, or with nowhere to store it the part itself
    head_size: int
    head_checksum: int
    samples: int
    size: int  # of the shard as it is stored
    archive_size: int
    stamp: str  # the shard's time or ETag
    last_dot: bool
    damage: Sequence[Any] | None = None
    keys: int | None = None  # a checksum of them all in their order, or else of the lines or of Parquet's footer
    probe: int | None = None
    row_groups: Sequence[int] = ()  # of a Parquet file, whose footer is all the index that it has

    @classmethod
    def of(cls, place: str | bytes, start: bytes) -> Summary:
        """From the start of the part, with all of its head. Raises ValueError."""
        head, size = decode_head(start), head_size(start)
        facts = head.samples, head.size, head.archive_size, head.stamp, head.last_dot, head.damage
        return cls(place, size, checksum(start[:size]), *facts, head.checksums[-1], head.probe)


class Index:
    """Samples are numbered through all the shards, in stored order."""

    def __init__(self, urls: Sequence[str], summaries: Sequence[Summary]) -> None:
        self.urls, self.summaries = urls, summaries
        self.counts = [summary.samples for summary in summaries]
        self.starts = np.cumsum([0, *self.counts])
        self.archive_size = sum(summary.archive_size for summary in summaries)
        pairs = zip(urls, summaries, strict=True)
        self.damage = [ShardError(label(url), *summary.damage) for url, summary in pairs if summary.damage]

    def __len__(self) -> int:
        return int(self.starts[-1])

    @cached_property
    def group_starts(self) -> np.ndarray:
        """The first sample of each of Parquet's row groups that has any, and last the number of samples."""
        return np.cumsum([0, *(rows for summary in self.summaries for rows in summary.row_groups if rows)])

    def shards(self, numbers: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.starts, numbers, "right") - 1
