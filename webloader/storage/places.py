"""Where a shard's stored bytes lie. Every kind of place gives any range of them."""

from __future__ import annotations

import math
import os
import stat
from dataclasses import dataclass
from io import FileIO

from ..errors import raise_if_shortage
from .access import CHUNK, Access, NotFound, Transfer, Unreadable
from .readahead import Chunks


@dataclass
class Range:
    """The bytes from `offset` to `end` that are still to come. With no `end`, they are all the rest."""

    offset: int
    end: int | None
    transfer: Transfer
    failures: int = 0  # since the last new byte


class Changed(Unreadable):
    def __init__(self) -> None:
        super().__init__("the object changed while it was being read. Start again once it is stable.")


class Place:
    """Several threads may read it at once. What it tells of itself, it learns by reading."""

    size: int | None = None
    stated_size: int | None = None  # unlike one found by reaching the end, it does not depend on timing
    version = ""  # its time or ETag, if it has one
    serves_ranges = False

    def __init__(self, url: str, access: Access) -> None:
        self.url, self.access = url, access

    def read(self, part: Range) -> Chunks:
        """Yield the range's bytes and advance its offset. A place that can only give all the rest removes its end."""
        raise NotImplementedError

    def missing(self, part: Range) -> float:
        end = min((end for end in (part.end, self.size) if end is not None), default=math.inf)
        return max(end - part.offset, 0)

    def judge(self, *, sound: bool) -> None:
        """Called when its bytes have been read to their end, or have turned out wrong."""


class LocalFile(Place):
    def read(self, part: Range) -> Chunks:
        try:
            with FileIO(os.path.join(self.access.folder, self.url)) as file:
                if stat.S_ISREG((status := os.fstat(file.fileno())).st_mode):  # and not a named pipe
                    self.size = self.stated_size = status.st_size
                    file.seek(part.offset)
                while chunk := file.read(int(min(self.missing(part), CHUNK))):
                    part.offset += len(chunk)
                    yield chunk
        except OSError as error:
            raise unreadable_file(error) from None


def unreadable_file(error: OSError) -> Unreadable:
    raise_if_shortage(error)
    kind = NotFound if isinstance(error, FileNotFoundError) else Unreadable
    return kind(f"{error.strerror}. Check the path and its permissions.")
