"""A shard's uncompressed bytes in a buffer, and local plain files, which are read at any offset."""

from __future__ import annotations

import errno
import fcntl
import os
import resource
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from itertools import cycle
from typing import NamedTuple

from ..errors import raise_if_shortage
from .access import Unreadable

# The uncompressed bytes of an open shard: to be read at offsets that never decrease.

_MOST_RESERVED = 1 << 26  # a damaged header may claim any size, and blocks this large grow without being copied


class Buffer:
    """Bytes read at offsets that never decrease."""

    size: int | None = None  # as stored
    plain = True

    def __init__(self, start: int) -> None:
        self._buffer, self._base = b"", start

    def window(self, offset: int, need: int) -> tuple[bytes, int]:
        """A buffer and its own offset. It reaches `offset + need`, unless the shard ends before."""
        if offset + need > self._base + len(self._buffer):
            self._buffer, self._base = self._load(offset, need), offset
        return self._buffer, self._base

    def enter(self, offset: int) -> None:
        """Wait for the first byte from here on, after which the size is known if it ever will be."""
        self.window(offset, 1)

    def at_hand(self, offset: int) -> tuple[int, bytes, int, int]:
        """For a kernel that reads from `offset` on: a descriptor or -1, a buffer, its offset, and where to stop."""
        return -1, self._buffer, self._base, self._base + len(self._buffer)

    def read(self, offset: int, size: int) -> bytes:
        start = offset - self._base
        if start + size > len(self._buffer):
            start = offset - self.window(offset, size)[1]
        return self._buffer[start : start + size]

    def _load(self, offset: int, need: int) -> bytes:
        raise NotImplementedError

    def passed(self, offset: int) -> None:
        """Let go of what lies before `offset`, so that the next buffer can have the same memory."""
        if offset - self._base > len(self._buffer) // 2:  # or short steps would copy it again and again
            self._buffer, self._base = self._buffer[offset - self._base :], offset

    def judge(self, *, sound: bool) -> None:
        """Called when the shard has been read to its end, or has failed."""

    def close(self) -> None:
        raise NotImplementedError


class ChunkBuffer(Buffer):
    """Over chunks, the first of which begins at `start`."""

    def __init__(self, chunks: Iterator[bytes], start: int) -> None:
        super().__init__(start)
        self._chunks, self._taken = chunks, start

    def read(self, offset: int, size: int) -> bytes:
        if offset + size <= self._taken:
            return super().read(offset, size)
        # BytesIO is filled in place and hands its bytes over, where joining chunks would hold them twice.
        member = BytesIO(bytes(min(size, _MOST_RESERVED)))
        member.write(memoryview(self._buffer)[offset - self._base :])
        while (base := self._taken) < offset + size and (chunk := self._take()):
            self._buffer, self._base = chunk, base  # as it is, which saves copying the stream twice
            member.write(memoryview(chunk)[max(offset - base, 0) : offset + size - base])
        member.truncate()
        return member.getvalue()

    def _load(self, offset: int, need: int) -> bytes:
        parts = [self._buffer[offset - self._base :]]
        while (base := self._taken) < offset + need and (chunk := self._take()):
            parts.append(chunk[max(offset - base, 0) :])
        return b"".join(filter(None, parts))  # a lone part is not copied

    def _take(self) -> bytes:
        chunk = next(self._chunks, b"")
        self._taken += len(chunk)
        return chunk

    def close(self) -> None:
        """Whoever made the chunks ends them."""


# Local plain tars, which are read at any offset.

_FEW_OPEN = 80  # above the 68 shards that a shuffle reads at a time
_MANY_OPEN = 2048  # a true shuffle draws on every shard at once
_DENSE_READ = 1 << 22
_SPARSE_READ = 1 << 12
_LONG_JUMP = 1 << 14  # past members this large, copying everything costs more than a read per header
_PROBED = 1 << 14  # more than the zeros that end most tars
_ADVICE_STEP = 1 << 20  # the kernel ignores much of any larger request
_ADVICE_AHEAD = 8 * _ADVICE_STEP

# With reads of one size, look-alike shards would all run dry at once, and the workers with them.
_stagger = cycle(n / 32 for n in range(17, 33))


class File(NamedTuple):
    """A file as it was when it was first seen."""

    path: str
    size: int
    modified: int

    @classmethod
    def of(cls, path: str, status: os.stat_result) -> File:
        return cls(path, status.st_size, status.st_mtime_ns)


def probe(path: str) -> int | None:
    """A checksum of a file's start, middle and end, which tells it from another of the same size and time."""
    with suppress(OSError):
        if os.path.isfile(path):  # opening a named pipe would take its data
            with open(path, "rb", buffering=0) as file:
                last = max(os.fstat(file.fileno()).st_size - _PROBED, 0)
                return zlib.crc32(b"".join(os.pread(file.fileno(), _PROBED, at) for at in (0, last // 2, last)))
    return None


class Archive(NamedTuple):
    """A remote or compressed file, of which excerpts are fetched. Offsets count its bytes once they are inflated."""

    url: str
    size: int | None = None  # as stored
    compression: str | None = None


class OpenFiles:
    """Keeps the files that were used last open. A process of our own can spare more descriptors than the user's."""

    def __init__(self, *, own_process: bool = False) -> None:
        allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 3
        self.limit = min(max(allowed, _FEW_OPEN), _MANY_OPEN) if own_process else _FEW_OPEN
        self._open: OrderedDict[File, int] = OrderedDict()
        self._checked: set[File] = set()

    def read(self, file: File, size: int, offset: int) -> bytes:
        descriptor = self.descriptor(file)
        try:
            data = os.pread(descriptor, size, offset)
            while len(data) < size:  # one call returns at most 2 GiB
                if not (more := os.pread(descriptor, size - len(data), offset + len(data))):
                    raise file_changed()
                data += more
        except OSError as error:
            raise _unreadable(error) from None
        return data

    def descriptor(self, file: File) -> int:
        """Valid until the next call."""
        if file not in self._checked:
            try:
                self._check(file)
            except OSError as error:
                raise _unreadable(error) from None
        self._open.move_to_end(file)
        return self._open[file]

    def descriptors(self, files: Iterable[File]) -> list[int]:
        """Raises KeyError if they cannot all be open at once."""
        files = list(files)
        for file in files:
            self.descriptor(file)
        return [self._open[file] for file in files]

    def advise(self, file: File, offset: int, size: int) -> None:
        """Have the kernel start reading what will be wanted soon."""
        if hasattr(os, "posix_fadvise"):
            for start in range(offset, offset + size, _ADVICE_STEP):
                length = min(_ADVICE_STEP, offset + size - start)
                os.posix_fadvise(self.descriptor(file), start, length, os.POSIX_FADV_WILLNEED)

    def is_cached(self, file: File, offset: int) -> bool:
        """Whether a byte can be had without the disk, as far as the system tells."""
        try:
            return bool(os.preadv(self.descriptor(file), [bytearray(1)], offset, getattr(os, "RWF_NOWAIT", 0)))
        except OSError as error:
            return error.errno != errno.EAGAIN

    def check_again(self) -> None:
        """Make sure, at each file's next use, that it has not changed."""
        self._checked.clear()

    def release(self, file: File) -> None:
        self._checked.discard(file)
        if file in self._open:
            os.close(self._open.pop(file))

    def close(self) -> None:
        for file in list(self._open):
            self.release(file)

    def _check(self, file: File) -> None:
        known = file in self._open
        if not known:
            self._add(file)
        if File.of(file.path, os.stat(file.path if known else self._open[file])) != file:
            raise file_changed()
        self._checked.add(file)

    def _add(self, file: File) -> None:
        while len(self._open) >= self.limit:
            self.release(next(iter(self._open)))
        try:
            self._open[file] = os.open(file.path, os.O_RDONLY)
        except OSError as error:
            if error.errno not in (errno.EMFILE, errno.ENFILE) or not self._open:
                raise
            self.limit = max(len(self._open) // 2, 1)  # which leaves some to the rest of the process
            self._add(file)


@contextmanager
def locked(path: os.PathLike[str]) -> Iterator[int]:
    """The descriptor of a private file, which is made if need be, while no other thread or process has it."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield descriptor
    finally:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough if the process has forked
        os.close(descriptor)


def file_changed() -> Unreadable:
    return Unreadable("the file changed while it was being read. Start again once it is stable.")


def _unreadable(error: OSError) -> Unreadable:
    raise_if_shortage(error)
    return Unreadable(f"{error.strerror}. Check the path, its permissions and the disk.")


class FileBuffer(Buffer):
    """A local plain tar. Only its headers and small members are read here."""

    file: File

    def __init__(self, file: File, files: OpenFiles, progress: Callable[[], None], ahead: int = _DENSE_READ) -> None:
        super().__init__(0)
        self.file, self.size, self.files, self._progress = file, file.size, files, progress
        self._advised = 0
        self._amount, self._most = _SPARSE_READ, max(int(min(ahead, _DENSE_READ) * next(_stagger)), 2 * _SPARSE_READ)

    def at_hand(self, offset: int) -> tuple[int, bytes, int, int]:
        self._progress()
        self._advise(offset)
        self._amount = _SPARSE_READ  # the kernel does the dense reading
        return self.files.descriptor(self.file), b"", 0, offset + self._most

    def _load(self, offset: int, need: int) -> bytes:
        self._progress()
        jumped = offset - self._base - len(self._buffer) > _LONG_JUMP
        self._amount = _SPARSE_READ if jumped else min(2 * self._amount, self._most)
        if self._amount < self._most:
            self._advise(offset)
        return self.files.read(self.file, max(min(max(need, self._amount), self.file.size - offset), 0), offset)

    def _advise(self, offset: int) -> None:
        """Jumping from header to header would otherwise turn a cold disk's work into random reads."""
        while self._advised < offset + _ADVICE_AHEAD:
            self._advised = max(self._advised, offset)
            self.files.advise(self.file, self._advised, _ADVICE_STEP)
            self._advised += _ADVICE_STEP

    def close(self) -> None:
        self.files.release(self.file)
