"""The index: where every member of a set of local plain tars lies.

Format 1, little-endian: the magic; for each shard its members and then its keys, padded to a member's size; zeros for
the longest key; a record
for each sample; the look-up table; a JSON trailer; the trailer's size; and a CRC-32 of all that comes before.
"""

from __future__ import annotations

import json
import mmap
import os
import struct
from collections.abc import Iterable, Sequence
from typing import IO, Any, NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from ..errors import LoaderError, SampleError, ShardError
from ..storage.files import File
from ..tar.fields import Selection
from ..tar.table import Layout, Table, objects, text

VERSION = 1
MAX_SAMPLES = 1 << 32

_MAGIC = b"webloader index\n"
_END = struct.Struct("<QI")
_MEMBER = 16  # bytes: an offset and a size, or for a tiny member such as a label its bytes and its size negated
TINY = 8
# Its first member, in members from the file's start; its key's offset and size; and the number of its list of fields.
RECORD = np.dtype([("member", "<i8"), ("key", "<i8"), ("key_size", "<u2"), ("kind", "<u4")])


class ShardIndex(NamedTuple):
    """One shard's part, with records that count from that part's own members and keys."""

    records: bytes
    members: bytes
    keys: bytes
    hashes: bytes  # of the keys
    kinds: list[list[str]]
    faults: list[list[Any]]  # for each bad sample its number, field and problem
    damage: list[Any] | None  # the problem and offset at which the shard could not be read on


def _identity(file: File) -> list[Any]:
    """Without the folder, so that shards can be moved with their index."""
    return [os.path.basename(file.path), file.size, file.modified]


def write_index(file: IO[bytes], files: Sequence[File], parts: Iterable[ShardIndex]) -> None:
    checksum = 0

    def write(data: Any) -> int:
        nonlocal checksum
        start, checksum = file.tell(), crc32(data, checksum)
        file.write(data)
        return start

    write(_MAGIC)
    kinds: dict[tuple[str, ...], int] = {}
    records, hashes, shards = bytearray(), bytearray(), []
    for shard, part in zip(files, parts, strict=True):
        own = np.frombuffer(part.records, RECORD).copy()
        own["member"] += write(part.members) // _MEMBER
        own["key"] += write(part.keys + bytes(-len(part.keys) % _MEMBER))
        own["kind"] = np.array([kinds.setdefault(tuple(kind), len(kinds)) for kind in part.kinds], int)[own["kind"]]
        records += own.tobytes()
        hashes += part.hashes
        shards.append([_identity(shard), len(own), part.faults, part.damage])
    if (count := len(records) // RECORD.itemsize) >= MAX_SAMPLES:
        raise LoaderError(f"An index holds fewer than {MAX_SAMPLES:,} samples. Split them into several sources.")
    lookup = np.frombuffer(hashes, "<u4").astype("<u8") << 32 | np.arange(count, dtype="<u8")
    lookup.sort()
    write(bytes(-(-int(np.frombuffer(records, RECORD)["key_size"].max(initial=0)) // _MEMBER) * _MEMBER))
    places = {"records": write(records + bytes(-len(records) % _MEMBER)), "lookup": write(lookup.view(np.uint8))}
    write(trailer := json.dumps({"version": VERSION, **places, "kinds": list(kinds), "shards": shards}).encode())
    write(len(trailer).to_bytes(8, "little"))
    file.write(checksum.to_bytes(4, "little"))


class Index:
    """Raises ValueError if the bytes are no index of these files."""

    def __init__(self, stored: str | bytes, urls: Sequence[str], files: Sequence[File], *, check: bool = True) -> None:
        self._stored, self.urls, self.files = stored, urls, files
        if isinstance(stored, str):
            with open(stored, "rb") as file:
                stored = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)  # type: ignore[assignment]
        self._bytes = data = np.frombuffer(stored, np.uint8)  # type: ignore[arg-type]
        if len(data) < len(_MAGIC) + _END.size or data[: len(_MAGIC)].tobytes() != _MAGIC:
            raise ValueError("it is no index")
        size, self.checksum = _END.unpack(data[-_END.size :].tobytes())
        if check and crc32(data[:-4]) != self.checksum:
            raise ValueError("it is damaged")
        trailer = json.loads(data[-_END.size - size : -_END.size].tobytes())
        if trailer["version"] != VERSION or [shard[0] for shard in trailer["shards"]] != [*map(_identity, files)]:
            raise ValueError("it is stale")
        self.counts: list[int] = [shard[1] for shard in trailer["shards"]]
        self.kinds: list[list[str]] = trailer["kinds"]
        self.starts = np.cumsum([0, *self.counts])
        self._records = np.frombuffer(data, RECORD, sum(self.counts), trailer["records"])
        self._lookup = np.frombuffer(data, "<u8", sum(self.counts), trailer["lookup"])
        self._members = np.frombuffer(data, "<i8", trailer["records"] // 8).reshape(-1, 2)
        shards = list(zip(urls, self.starts.tolist(), trailer["shards"], strict=False))
        self.faults = {start + n: fault for _, start, shard in shards for n, *fault in shard[2]}
        self.damage = [ShardError(url, *shard[3]) for url, _, shard in shards if shard[3]]

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopened, (self._stored, self.urls, self.files, self.checksum)

    def __len__(self) -> int:
        return len(self._records)

    def find(self, key: bytes) -> list[int]:
        """The numbers of the samples with this key."""
        lowest = np.uint64(crc32(key) << 32)
        start, stop = np.searchsorted(self._lookup, [lowest, lowest | np.uint64(MAX_SAMPLES - 1)])
        numbers = (self._lookup[start:stop] % MAX_SAMPLES).astype(np.int64)
        return [number for number, found in zip(numbers.tolist(), self.keys(numbers), strict=True) if found == key]

    def keys(self, numbers: np.ndarray) -> np.ndarray:
        return _keys(self._bytes, self._records.take(numbers))

    def shards(self, numbers: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.starts, numbers, "right") - 1

    def fingerprints(self) -> tuple[np.ndarray, np.ndarray]:
        """For each sample a number made of its key and its shard, and the sample's own number."""
        numbers = (self._lookup % MAX_SAMPLES).astype(np.int64)
        return (self._lookup >> 32 << 32) + self.shards(numbers).astype(np.uint64), numbers


def _keys(data: np.ndarray, records: np.ndarray) -> np.ndarray:
    sizes = records["key_size"]
    longest = int(sizes.max(initial=1))
    # Every byte of the file starts one of these texts.
    texts = np.ndarray(max(len(data) - longest + 1, 0), f"S{longest}", data, strides=(1,))
    keys = texts[records["key"]].tolist()
    if sizes.min(initial=longest) < longest:
        keys = [key[:size] for key, size in zip(keys, sizes.tolist(), strict=True)]
    return objects(keys)


def _reopened(stored: str | bytes, urls: Sequence[str], files: Sequence[File], checksum: int) -> Index:
    try:
        if (index := Index(stored, urls, files, check=False)).checksum == checksum:
            return index
    except (OSError, ValueError):
        pass
    raise LoaderError(f"The index {stored!r:.300} was changed or removed while it was in use. Build the loader again.")


class IndexedTables:
    """Tables of the selected members of any samples."""

    def __init__(self, index: Index, selection: Selection) -> None:
        self._index, self._selection = index, selection
        wanted = [[n for n, field in enumerate(kind) if selection.wants(field)] for kind in index.kinds]
        self._fields = [tuple(kind[n] for n in columns) for kind, columns in zip(index.kinds, wanted, strict=True)]
        self._columns = np.full((len(wanted), max(map(len, wanted), default=0)), -1)
        for row, columns in zip(self._columns, wanted, strict=True):
            row[: len(columns)] = columns
        self._ragged = (self._columns < 0).any()
        self._layouts: dict[int, Layout] = {}

    def __getitem__(self, numbers: np.ndarray) -> Table:
        index, kinds = self._index, len(self._fields)
        records = index._records.take(numbers)
        codes = (index.shards(numbers) * kinds + records["kind"]).tolist()
        for code in set(codes).difference(self._layouts):
            shard, kind = divmod(code, kinds)
            self._layouts[code] = Layout(
                index.urls[shard], index.files[shard], self._fields[kind], self._selection.source
            )
        columns = self._columns.take(records["kind"], 0)
        members = index._members.take(records["member"][:, None] + columns, 0)
        if self._ragged:
            members[columns < 0] = 0
        offsets, sizes, data = members[:, :, 0], members[:, :, 1], np.empty(columns.shape, object)
        data[sizes < 0] = offsets[sizes < 0].view(f"S{TINY}")
        table = Table(
            objects(list(map(self._layouts.__getitem__, codes))),
            _keys(index._bytes, records),
            offsets,
            np.abs(sizes),
            data,
        )
        if index.faults or table.sizes.max(initial=0) > self._selection.max_member_size:
            self._mark_faults(table, numbers.tolist())
        return table

    def _mark_faults(self, table: Table, numbers: list[int]) -> None:
        large = np.argwhere(table.sizes > self._selection.max_member_size).tolist()
        faults = {r: (table.layouts[r].fields[c], self._selection.too_large(table.sizes[r, c])) for r, c in large}
        faults |= {row: self._index.faults[n] for row, n in enumerate(numbers) if n in self._index.faults}
        for row, fault in faults.items():
            table.layouts[row] = SampleError(table.layouts[row].url, text(table.keys[row]), *fault)
            table.sizes[row], table.faulty = 0, True
