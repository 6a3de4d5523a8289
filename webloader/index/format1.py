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
from collections.abc import Sequence
from typing import Any

import numpy as np
from zlib_ng.zlib_ng import crc32

from ..errors import LoaderError
from ..storage.excerpts import TINY, checksum
from ..storage.files import File
from .format2 import PAGE_LENGTH, Head, Samples, encode_page

_MAGIC = b"webloader index\n"
_END = struct.Struct("<QI")
_RECORD = np.dtype([("member", "<i8"), ("key", "<i8"), ("key_size", "<u2"), ("kind", "<u4")])


class FirstFormat:
    """Gives the heads and pages that format 2 would have. Raises ValueError if it is no index of these files."""

    def __init__(self, path: str, files: Sequence[File], known_checksum: int | None = None) -> None:
        self._path, self._files = path, files
        with open(path, "rb") as file:
            self._data = data = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        if len(data) < len(_MAGIC) + _END.size or data[: len(_MAGIC)] != _MAGIC:
            raise ValueError("it is no index")
        size, self._checksum = _END.unpack(data[-_END.size :])
        if self._checksum != (crc32(memoryview(data)[:-4]) if known_checksum is None else known_checksum):
            raise ValueError("it is damaged")
        self._trailer = trailer = json.loads(data[-_END.size - size : -_END.size])
        identities = [[os.path.basename(file.path), file.size, file.modified] for file in files]
        if trailer["version"] != 1 or [shard[0] for shard in trailer["shards"]] != identities:
            raise ValueError("it is stale")
        self._starts = np.cumsum([0, *(shard[1] for shard in trailer["shards"])])
        self._records = np.frombuffer(data, _RECORD, self._starts[-1], trailer["records"])
        self._members = np.frombuffer(data, "<i8", trailer["records"] // 8).reshape(-1, 2)
        self._widths = np.array(list(map(len, trailer["kinds"])), int)

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopened, (self._path, self._files, self._checksum)

    def head(self, shard: int) -> Head:
        (_, size, modified), count, faults, damage = self._trailer["shards"][shard]
        firsts = [*range(0, count, PAGE_LENGTH), count]
        return Head(size, str(modified), False, None, max(size, 0), 1, self._trailer["kinds"], faults, damage, firsts)

    def section(self, shard: int, number: int) -> bytes:
        """A page, or after the last one the keys' hashes."""
        own = self._records[self._starts[shard] : self._starts[shard + 1]]
        if not len(records := own[number * PAGE_LENGTH :][:PAGE_LENGTH]):
            return np.array(list(map(crc32, self._keys(own))), "<u4").tobytes()
        widths = self._widths[records["kind"]]
        columns = np.arange(widths.max())
        offsets, sizes = self._members.take(records["member"][:, None] + columns, 0, mode="clip").transpose(2, 0, 1)
        sizes = np.where(columns < widths[:, None], sizes, 0)
        members = np.stack([offsets * (sizes > 0), np.abs(sizes), offsets * (sizes < 0)], 2).view(np.uint64)
        for row, column in np.argwhere((sizes > 0) & (sizes <= TINY)):  # it left those that end in a zero in the shard
            with open(self._files[shard].path, "rb") as file:
                members[row, column, 2] = checksum(os.pread(file.fileno(), sizes[row, column], offsets[row, column]))
        return encode_page(Samples(records["kind"], self._keys(records), members, widths), self._trailer["kinds"], None)

    def _keys(self, records: np.ndarray) -> list[bytes]:
        return [self._data[start : start + size] for start, size in records[["key", "key_size"]].tolist()]


def _reopened(path: str, files: Sequence[File], known_checksum: int) -> FirstFormat:
    try:
        return FirstFormat(path, files, known_checksum)
    except (OSError, ValueError):
        raise LoaderError(
            f"The index {path} was changed or removed while it was in use. Build the loader again."
        ) from None
