"""Read any part of any shard: of a local plain tar in place, and of the others from a scratch copy."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ..errors import ShardError
from ..storage.access import CHUNK, Access
from ..storage.buffers import Buffer
from ..storage.compression import MAGIC_SIZE, detect, inflate
from ..storage.files import File, FileBuffer
from .members import open_shard

_HEADER_READ = 1 << 14  # holds the headers of many small members, and wastes little on a large one


class Extent(NamedTuple):
    file: File | None  # None is the scratch file
    offset: int
    size: int

    def part(self, offset: int, size: int) -> Extent:
        return Extent(self.file, self.offset + offset, max(min(size, self.size - offset), 0))


class Extents:
    """Holds one descriptor, however many shards there are."""

    def __init__(self, folder: Path) -> None:
        # It has no name, so not even a kill leaves it behind.
        self._scratch = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115

    def of_shard(self, url: str, access: Access) -> Extent:
        with open_shard(url, access) as source:
            return (
                Extent(source.file, 0, source.file.size)
                if isinstance(source, FileBuffer)
                else self._copy(_chunks(source))
            )

    def inflated(self, extent: Extent) -> Extent:
        kind = detect(self.read(extent.part(0, MAGIC_SIZE)))
        return self._copy(inflate(_chunks(ExtentBuffer(self, extent)), kind)) if kind else extent

    def read(self, extent: Extent) -> bytes:
        if extent.file is None:
            return _read(self._scratch.fileno(), extent)
        path = extent.file.path
        descriptor = os.open(path, os.O_RDONLY)
        try:
            data = _read(descriptor, extent)
            if File.of(path, os.fstat(descriptor)) != extent.file:
                raise ShardError(path, "it changed while it was being read. Run the command again.")
            return data
        finally:
            os.close(descriptor)

    def close(self) -> None:
        self._scratch.close()

    def _copy(self, chunks: Iterable[bytes]) -> Extent:
        start = self._scratch.tell()
        self._scratch.writelines(chunks)
        self._scratch.flush()
        return Extent(None, start, self._scratch.tell() - start)


class ExtentBuffer(Buffer):
    """An archive that lies in an extent."""

    def __init__(self, extents: Extents, extent: Extent) -> None:
        super().__init__(0)
        self._extents, self._extent = extents, extent

    def _load(self, offset: int, need: int) -> bytes:
        return self._extents.read(self._extent.part(offset, max(need, _HEADER_READ)))

    def close(self) -> None:
        pass


def _chunks(source: Buffer) -> Iterator[bytes]:
    offset = 0
    while chunk := source.read(offset, CHUNK):
        yield chunk
        offset += len(chunk)


def _read(descriptor: int, extent: Extent) -> bytes:
    """One call gives at most 2 GiB."""
    data = os.pread(descriptor, min(extent.size, 1 << 30), extent.offset)
    return data + _read(descriptor, extent.part(len(data), extent.size)) if 0 < len(data) < extent.size else data
