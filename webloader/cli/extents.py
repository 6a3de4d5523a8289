"""Read any part of any shard: of a local plain tar in place, and of the others from a scratch copy."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ..errors import ShardError
from ..storage.access import CHUNK, Access, Unreadable
from ..storage.buffers import Buffer
from ..storage.compression import MAGIC_SIZE, detect, inflate
from ..storage.files import File, FileBuffer, OpenFiles
from .members import open_shard

_HEADER_READ = 1 << 14  # holds the headers of many small members, and wastes little on a large one


class Extent(NamedTuple):
    file: File | None  # None is the scratch file
    offset: int
    size: int

    def part(self, offset: int, size: int) -> Extent:
        return Extent(self.file, self.offset + offset, max(min(size, self.size - offset), 0))


class Extents:
    def __init__(self, folder: Path) -> None:
        # It has no name, so not even a kill leaves it behind.
        self._scratch = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._files = OpenFiles()
        self._files.limit = 1  # however many shards there are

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
            self._scratch.seek(extent.offset)
            return self._scratch.read(extent.size)
        self._files.check_again()
        try:
            return self._files.read(extent.file, extent.size, extent.offset)
        except Unreadable as error:
            raise ShardError(extent.file.path, str(error)) from None

    def close(self) -> None:
        self._scratch.close()
        self._files.close()

    def _copy(self, chunks: Iterable[bytes]) -> Extent:
        start = end = self._scratch.seek(0, os.SEEK_END)
        for chunk in chunks:  # which may come from this very file
            self._scratch.seek(end)
            end += self._scratch.write(chunk)
        return Extent(None, start, end - start)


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
