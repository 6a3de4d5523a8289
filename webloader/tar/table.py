"""A sample that is still encoded, and its trip from the reader to whoever decodes it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgpack

from ..errors import ShardError
from ..storage.buffers import Stamp
from ..storage.files import stamp

MOST_OPEN = 80  # a batch may span any number of tiny shards


@dataclass(frozen=True, eq=False, slots=True)
class Layout:
    """What many samples have in common."""

    url: str  # without its secrets
    file: tuple[str, Stamp] | None
    fields: tuple[str, ...]


Member = bytes | tuple[int, int]  # its bytes or, in a local plain tar, their size and offset
Sample = tuple[Layout, bytes, tuple[Member, ...]]  # the middle is the key


def text(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")


def pack(value: Any) -> bytes:
    packed: bytes = msgpack.packb(value, unicode_errors="surrogatepass")
    return packed


def unpack(packed: Any) -> Any:
    return msgpack.unpackb(packed, use_list=False, unicode_errors="surrogatepass")


class SamplePacker:
    """Keeps its buffer. Growing a new one for each task would copy the members twice more."""

    def __init__(self) -> None:
        self._packer = msgpack.Packer(autoreset=False, unicode_errors="surrogatepass")

    def pack(self, samples: Sequence[Sample]) -> memoryview:
        """The view must be released before the next call."""
        layouts, keys, members = zip(*samples, strict=True) if samples else ((), (), ())
        numbers = {layout: number for number, layout in enumerate(dict.fromkeys(layouts))}
        table = [(layout.url, layout.file, layout.fields) for layout in numbers]
        self._packer.reset()
        self._packer.pack((table, list(map(numbers.__getitem__, layouts)), keys, members))
        packed: memoryview = self._packer.getbuffer()
        return packed


def unpack_samples(packed: Any) -> list[Sample]:
    table, numbers, keys, members = unpack(packed)
    layouts = [Layout(*layout) for layout in table]
    return list(zip(map(layouts.__getitem__, numbers), keys, members, strict=True))


class Files:
    """Reads the members that the reader only located. Files stay open, since every batch draws on dozens."""

    def __init__(self) -> None:
        self._open: dict[tuple[str, Stamp], int] = {}  # the least recently used first
        self._checked: dict[Layout, int] = {}

    def read(self, layout: Layout, size: int, offset: int) -> bytes:
        try:
            data = os.pread(self.descriptor(layout), size, offset)
            while len(data) < size:  # one call returns at most 2 GiB
                if not (more := os.pread(self._checked[layout], size - len(data), offset + len(data))):
                    raise _changed(layout)
                data += more
        except OSError as error:
            raise ShardError(layout.url, f"{error.strerror}. Check the disk or the mount.", offset) from None
        return data

    def descriptor(self, layout: Layout) -> int:
        """Valid until `MOST_OPEN` other files have been asked for."""
        if layout in self._checked:
            return self._checked[layout]
        file = layout.file
        assert file is not None
        if file not in self._open:
            self._add(file, layout)
        elif stamp(file[0]) != file[1]:
            raise _changed(layout)
        self._checked[layout] = self._open[file] = self._open.pop(file)
        return self._checked[layout]

    def _add(self, file: tuple[str, Stamp], layout: Layout) -> None:
        if len(self._open) >= MOST_OPEN:
            self.check_again()
            os.close(self._open.pop(next(iter(self._open))))
        descriptor = os.open(file[0], os.O_RDONLY)
        if stamp(descriptor) != file[1]:
            os.close(descriptor)
            raise _changed(layout)
        self._open[file] = descriptor

    def check_again(self) -> None:
        """Make sure, at each file's next use, that it has not changed."""
        self._checked.clear()

    def close(self) -> None:
        self.check_again()
        while self._open:
            os.close(self._open.popitem()[1])


def _changed(layout: Layout) -> ShardError:
    return ShardError(layout.url, "the file changed while it was being read. Start again once it is stable.")
