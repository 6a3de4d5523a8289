"""A shard that is read at any offset, as Parquet is, wherever it lies."""

from __future__ import annotations

import os
import tempfile
import threading
import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing

from .access import CHUNK, Access, DownloadState, can_seek, scheme
from .cache import CachedPlace, cached_place
from .fetch import fetch_range, read_range, stream
from .files import File, OpenFiles
from .places import Place, unreadable_file
from .readahead import ReadAhead
from .remote import server_of

_REQUEST = 2 * CHUNK
_MOST_AHEAD = 8  # requests


class Seekable:
    """What gives no ranges, such as a command, is copied to a temporary file first. It raises `Unreadable`."""

    def __init__(self, url: str, access: Access, files: OpenFiles, waiting: Callable[[], None]) -> None:
        self._files = files
        self._file: File | None = None
        self._copy: int | None = None  # a descriptor
        self.remote: Place | None = None
        if not scheme(url) and os.path.isfile(path := os.path.join(access.folder, url)):
            try:
                self._file = File.of(path, os.stat(path))
            except OSError as error:
                raise unreadable_file(error) from None
            self.size = self._file.size
            return
        self._place = place = cached_place(url, access)
        if isinstance(place, CachedPlace):
            place.drop_if_outdated(waiting)
        if can_seek(url):
            read_range(place, 1, 2, waiting)
        if can_seek(url) and place.stated_size is not None and not server_of(url).ignores_ranges:
            self.remote, self.size = place, place.stated_size
        else:
            self.size = self._make_copy(place, waiting)

    def _make_copy(self, place: Place, waiting: Callable[[], None]) -> int:
        transfer = DownloadState()
        with (
            tempfile.TemporaryFile() as copy,
            closing(ReadAhead(stream(place, 0, transfer), 4 * CHUNK, transfer, place.access.timeout)) as ahead,
        ):
            copy.writelines(ahead.chunks(waiting))
            self._copy = os.dup(copy.fileno())
            weakref.finalize(self, os.close, self._copy)
            return copy.tell()

    def read(self, offset: int, size: int, waiting: Callable[[], None]) -> bytes:
        if (size := min(size, self.size - offset)) <= 0:
            return b""
        if self.remote:
            return read_range(self.remote, offset, offset + size, waiting)
        waiting()
        if self._file:
            return self._files.read(self._file, size, offset)
        assert self._copy is not None
        return os.pread(self._copy, size, offset)

    def judge(self, *, sound: bool) -> None:
        if not self._file:
            self._place.judge(sound=sound)

    def close(self) -> None:
        if self._file:
            self._files.release(self._file)


class PlannedFile:
    """A file object for a reader that will go through each of some `ranges`, perhaps several at a time.

    Of a remote shard, about so many bytes are requested `ahead` of each place that is being read.
    """

    closed = False

    def __init__(
        self, shard: Seekable, ranges: Iterable[tuple[int, int]], ahead: int, waiting: Callable[[], None]
    ) -> None:
        self._shard, self._waiting, self._position = shard, waiting, 0
        self._ahead = min(max(ahead // _REQUEST, 1), _MOST_AHEAD)
        self._requests = [_Request(shard.remote, *part) for part in _in_requests(ranges)] if shard.remote else []
        self._starts = [request.start for request in self._requests]
        self.failure: BaseException | None = None  # a library may wrap it in an error of its own
        self._request_from(0)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._shard.size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def read(self, size: int) -> bytes:
        parts = []
        try:
            while size > 0 and (part := self._read_some(size)):
                parts.append(part)
                self._position, size = self._position + len(part), size - len(part)
        except BaseException as error:
            self.failure = error
            raise
        return b"".join(parts)

    def _read_some(self, size: int) -> bytes:
        number = bisect_right(self._starts, self._position) - 1
        if number < 0 or self._position >= self._requests[number].end or self._requests[number].unread <= 0:
            return self._shard.read(self._position, size, self._waiting)
        self._request_from(number)
        return self._requests[number].read(self._position, size, self._waiting)

    def _request_from(self, number: int) -> None:
        for request in self._requests[number : number + 1 + self._ahead]:
            request.begin()

    def close(self) -> None:
        for request in self._requests:
            request.close()


def _in_requests(ranges: Iterable[tuple[int, int]]) -> Sequence[tuple[int, int]]:
    """Long ranges are cut, and short ones that touch are joined."""
    parts: list[tuple[int, int]] = []
    for start, end in sorted(ranges):
        if parts and parts[-1][1] == start and end - parts[-1][0] <= _REQUEST:
            start = parts.pop()[0]
        parts += [(at, min(at + _REQUEST, end)) for at in range(start, end, _REQUEST)]
    return parts


class _Request:
    """It lets go of its bytes once all have been read."""

    def __init__(self, place: Place, start: int, end: int) -> None:
        self._place, self.start, self.end, self.unread = place, start, end, end - start
        self._thread: ReadAhead | None = None
        self._data: bytes | None = None

    def begin(self) -> None:
        if self._thread is None:
            self._transfer = DownloadState(awaited=threading.Event())
            chunks = fetch_range(self._place, self.start, self.end, self._transfer)
            self._thread = ReadAhead(chunks, _REQUEST + 1, self._transfer, self._place.access.timeout)

    def read(self, offset: int, size: int, waiting: Callable[[], None]) -> bytes:
        if self._data is None:
            assert self._thread
            self._transfer.awaited.set()
            self._data = b"".join(self._thread.chunks(waiting))
        part = self._data[offset - self.start : offset - self.start + size]
        self.unread -= len(part)
        if self.unread <= 0:
            self._data = None
        return part

    def close(self) -> None:
        self._data = None
        if self._thread:
            self._thread.close()
