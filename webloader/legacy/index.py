"""Read an index of format 1, which is one file for a whole set of local plain tars.

Little-endian: the magic; for each shard its members and then its keys; a record for each sample; a look-up table; a
JSON trailer; the trailer's size; and a CRC-32 of all that comes before. A member is an offset and a size, or if it is
tiny its bytes and its size negated.
"""

from __future__ import annotations

import json
import mmap
import os
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from zlib_ng.zlib_ng import crc32

from ..index.format import Head, Samples, encode_part
from ..storage.compression import SeekPoint
from ..storage.excerpts import TINY, checksum
from ..storage.files import File

_MAGIC = b"webloader index\n"
_END = struct.Struct("<QI")
_RECORD = np.dtype([("member", "<i8"), ("key", "<i8"), ("key_size", "<u2"), ("kind", "<u4")])


def converted(path: os.PathLike[str], files: Sequence[File], *, last_dot: bool) -> Iterator[bytes]:
    """Each shard's part in today's format. Raises ValueError before the first if it is no index of these files."""
    with open(path, "rb") as stored:
        data = mmap.mmap(stored.fileno(), 0, prot=mmap.PROT_READ)
    if len(data) < len(_MAGIC) + _END.size or data[: len(_MAGIC)] != _MAGIC:
        raise ValueError("it is no index")
    size, expected = _END.unpack(data[-_END.size :])
    if expected != crc32(memoryview(data)[:-4]):
        raise ValueError("it is damaged")
    trailer = json.loads(data[-_END.size - size : -_END.size])
    identities = [[os.path.basename(file.path), file.size, file.modified] for file in files]
    if trailer["version"] != 1 or [shard[0] for shard in trailer["shards"]] != identities:
        raise ValueError("it is stale")
    start = trailer["records"]
    for file, (_, count, faults, damage) in zip(files, trailer["shards"], strict=True):
        head = Head(
            file.size, str(file.modified), last_dot, None, max(file.size, 0), 1, trailer["kinds"], faults, damage
        )
        samples = _samples(data, np.frombuffer(data, _RECORD, count, start), trailer, file)
        yield encode_part(head, samples, [SeekPoint()], np.zeros(count, int))
        start += count * _RECORD.itemsize


def _samples(data: mmap.mmap, records: np.ndarray, trailer: Any, file: File) -> Samples:
    stored = np.frombuffer(data, "<i8", trailer["records"] // 8).reshape(-1, 2)
    widths = np.array(list(map(len, trailer["kinds"])), int)[records["kind"]]
    columns = np.arange(widths.max(initial=0))
    offsets, sizes = stored.take(records["member"][:, None] + columns, 0, mode="clip").transpose(2, 0, 1)
    sizes = np.where(columns < widths[:, None], sizes, 0)
    members = np.stack([offsets * (sizes > 0), np.abs(sizes), offsets * (sizes < 0)], 2).view(np.uint64)
    for row, column in np.argwhere((sizes > 0) & (sizes <= TINY)):  # it left those that end in a zero in the shard
        with open(file.path, "rb") as shard:
            members[row, column, 2] = checksum(os.pread(shard.fileno(), sizes[row, column], offsets[row, column]))
    keys = [data[at : at + size] for at, size in records[["key", "key_size"]].tolist()]
    return Samples(records["kind"], keys, members, widths)
