"""Samples packed for the trip from the reader to whoever decodes them."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import msgpack

from ..errors import ShardError
from .reader import Origin, Sample
from .sources import stamp


def pack_samples(samples: Sequence[Sample]) -> bytes:
    origins = {id(origin): origin for origin, _, _ in samples}
    numbers = {identity: number for number, identity in enumerate(origins)}
    rows = [(numbers[id(origin)], key, members) for origin, key, members in samples]
    packed: bytes = msgpack.packb((list(origins.values()), rows), unicode_errors="surrogatepass")
    return packed


def unpack_samples(packed: Any) -> list[Sample]:
    listed, rows = msgpack.unpackb(packed, use_list=False, unicode_errors="surrogatepass")
    origins = [Origin(*origin) for origin in listed]
    return [(origins[number], key, members) for number, key, members in rows]


class Files:
    """Reads the members that the reader only located."""

    def __init__(self) -> None:
        self._open: dict[str, int] = {}

    def read(self, origin: Origin, place: tuple[int, int]) -> bytes:
        offset, size = place
        try:
            descriptor = self._open.get(origin.url)
            data = os.pread(self._reopen(origin) if descriptor is None else descriptor, size, offset)
            # One call returns at most 2 GiB.
            while len(data) < size and (more := os.pread(self._open[origin.url], 1 << 30, offset + len(data))):
                data += more[: size - len(data)]
        except OSError as error:
            raise ShardError(origin.url, f"{error.strerror}. Check the disk or the mount.", offset) from None
        if len(data) < size:
            raise _changed(origin)
        return data

    def _reopen(self, origin: Origin) -> int:
        assert origin.file is not None
        path, expected = origin.file
        if len(self._open) >= 64:  # a batch may span any number of tiny shards
            self.close()
        descriptor = os.open(path, os.O_RDONLY)
        if stamp(descriptor) != expected:
            os.close(descriptor)
            raise _changed(origin)
        self._open[origin.url] = descriptor
        return descriptor

    def close(self) -> None:
        while self._open:
            os.close(self._open.popitem()[1])


def _changed(origin: Origin) -> ShardError:
    return ShardError(origin.url, "the file changed while it was being read. Start again once it is stable.")
