"""Fetch excerpts of remote or compressed files, many at a time, and hold each against its checksum."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, nullcontext, suppress
from functools import lru_cache, partial
from typing import Any

from zlib_ng.zlib_ng import crc32

from ..legacy import cache as legacy
from .access import Access, DownloadState, Unreadable, can_seek, scheme
from .cache import CachedPlace, cached_place
from .compression import Corrupt, SeekPoint, inflate_from
from .fetch import fetch_range, place_of
from .files import Archive, ChunkBuffer
from .places import Changed, Place, unreadable_file
from .readahead import Chunks, ReadAhead, Silent
from .remote import MOST_REQUESTS, server_of

TINY = 8  # bytes; so little is its own checksum

_LONGEST_GAP = 1 << 14  # between excerpts that share a request
_MOST_INFLATING = 8  # threads at a time for local files; more would only wait for the interpreter
_OBJECTS_KEPT = 1 << 14


# Its offset, size and checksum. In a compressed file also where the stored bytes for it end, and a point before it.
Excerpt = tuple[int, int, int, int, Any]


class Mismatch(Unreadable):
    def __init__(self, how: str) -> None:
        super().__init__(
            f"it is not what its index describes ({how}). Copy it again, or run `webloader index --offsets` again."
        )


def checksum(data: bytes) -> int:
    return int.from_bytes(data, "little") if len(data) <= TINY else crc32(data)


class Fetcher:
    """What one process keeps between fetches."""

    def __init__(self, access: Access) -> None:
        self.access = access
        self._remote = lru_cache(_OBJECTS_KEPT)(partial(cached_place, access=access))
        self.cores = threading.Semaphore(min(os.cpu_count() or 1, _MOST_INFLATING))
        self.held: dict[Archive, bytes] = {}  # inflated whole, since they cannot be entered

    def place(self, url: str) -> Place:
        """A remote one is kept, which holds it to one version."""
        return self._remote(url) if can_seek(url) else place_of(url, self.access)

    def stored(self, archive: Archive, start: int, end: int | None, transfer: DownloadState) -> Chunks:
        with closing(fetch_range(self.place(archive.url), start, end, transfer)) as chunks:
            for chunk in chunks:
                _check_size(archive, transfer)
                yield chunk
        _check_size(archive, transfer)


def _check_size(archive: Archive, transfer: DownloadState) -> None:
    if None not in (archive.size, transfer.size) and archive.size != transfer.size:
        raise Mismatch(f"it has {transfer.size:,} bytes, and had {archive.size:,}")


class Fetch:
    """Neighbouring excerpts share a request. Each remote request has a thread, and with `ahead` each local one too."""

    def __init__(self, fetcher: Fetcher, wanted: Sequence[tuple[Archive, Excerpt]], *, ahead: bool = False) -> None:
        self._results: list[bytes | Unreadable | None] = [None] * len(wanted)
        self._request_of: list[Any] = [None] * len(wanted)
        by_archive: dict[Archive, list[tuple[Excerpt, int]]] = {}
        for number, (archive, excerpt) in enumerate(wanted):
            by_archive.setdefault(archive, []).append((excerpt, number))
        for archive, excerpts in by_archive.items():
            for run in _neighbours(excerpts):
                request = _Request(fetcher, archive, run, self._results, ahead=ahead)
                for _, number in run:
                    self._request_of[number] = request
        self._requests = list(dict.fromkeys(self._request_of))
        self._unstarted = deque(request for request in self._requests if request.has_thread)
        self._running: list[_Request] = []
        self._start_more()

    def get(self, number: int, waiting: Callable[[], None]) -> bytes | Unreadable:
        """`waiting` is called again and again until it is there."""
        if self._results[number] is None:
            self._start_more()
            self._finish(self._request_of[number], waiting)
        return self._results[number]  # type: ignore[return-value]

    def all(self, waiting: Callable[[], None]) -> list[Any]:
        for request in self._requests:
            self._start_more()
            self._finish(request, waiting)
        return list(self._results)

    @property
    def unfinished(self) -> int:
        """How many requests. Asking starts those that there is room for by now."""
        self._start_more()
        return len(self._unstarted) + sum(not request.done for request in self._running)

    def close(self) -> None:
        self._unstarted.clear()
        for request in self._requests:
            request.close()

    def _finish(self, request: _Request, waiting: Callable[[], None]) -> None:
        """A failure is the result of each excerpt that had not come. A silent server is waited for only once."""
        try:
            request.finish(waiting)
        except Silent as error:
            for other in self._requests:
                if server_of(other.url) is server_of(request.url):
                    other.fail(error)
        except Unreadable as error:
            request.fail(error)

    def _start_more(self) -> None:
        if self._unstarted:
            self._running = [request for request in self._running if not request.done]
        while self._unstarted and len(self._running) < MOST_REQUESTS:
            self._running.append(self._unstarted.popleft())
            self._running[-1].start()


def _neighbours(excerpts: list[tuple[Excerpt, int]]) -> Iterator[list[tuple[Excerpt, int]]]:
    excerpts.sort(key=lambda numbered: numbered[0][0])
    first, reached = 0, 0
    for place, ((offset, size, _, _, point), _) in enumerate(excerpts):
        if place and (point[1] if point else offset) > reached + _LONGEST_GAP:
            yield excerpts[first:place]
            first = place
        reached = offset + size
    yield excerpts[first:]


class _Request:
    def __init__(
        self, fetcher: Fetcher, archive: Archive, run: list[tuple[Excerpt, int]], results: list[Any], *, ahead: bool
    ) -> None:
        self._fetcher, self._archive, self._run, self._results = fetcher, archive, run, results
        self.url, self._is_remote = archive.url, bool(scheme(archive.url))
        self._held = fetcher.held.get(archive)
        self.has_thread = (ahead or self._is_remote) and self._held is None
        self._transfer = DownloadState(awaited=threading.Event())
        self._thread: ReadAhead | None = None
        self.done = False

    def start(self) -> None:
        if self._thread is None and not self.done:
            self._thread = ReadAhead(self._work(), 1, self._transfer, self._fetcher.access.timeout)

    def finish(self, waiting: Callable[[], None]) -> None:
        if self.done:
            return
        self._transfer.awaited.set()
        if self.has_thread:
            self.start()
            self._thread.take(waiting)  # type: ignore[union-attr]
        else:
            for _ in self._work():
                waiting()

    def close(self) -> None:
        if self._thread and not self.done:
            self._thread.close()

    def fail(self, error: Unreadable) -> None:
        for _, number in self._run:
            if self._results[number] is None:
                self._results[number] = error
        self.close()
        self.done = True

    def _work(self) -> Chunks:
        """It yields only signs of life."""
        if self._held is not None:
            self._accept(self._run, [self._held[offset : offset + size] for (offset, size, *_), _ in self._run])
        else:
            with nullcontext() if self._is_remote else self._fetcher.cores:
                yield from self._fetch() if not self._transfer.stop.is_set() else ()
        self.done = True

    def _fetch(self) -> Chunks:
        """A copy in the cache may be outdated, and a seek point misplaced. If so, a second try does without them."""
        place, point = self._fetcher.place(self.url), SeekPoint()
        if self._archive.compression:
            point = SeekPoint(*min((excerpt[4] for excerpt, _ in self._run), key=lambda point: point[0]))
        if isinstance(place, CachedPlace):
            self._accept(self._run, legacy.excerpts(place.entry.path, [own[:2] for own, _ in self._run]), final=False)
        if (point.doubtful or isinstance(place, CachedPlace)) and self._lacking():
            with suppress(Mismatch, Changed):
                yield from self._download(point, self._lacking(), final=False)
            if self._lacking() and not self._transfer.stop.is_set():
                place.judge(sound=False)
        if run := self._lacking():
            yield from self._download(SeekPoint() if point.doubtful else point, run, final=True)

    def _lacking(self) -> list[tuple[Excerpt, int]]:
        return [(excerpt, number) for excerpt, number in self._run if self._results[number] is None]

    def _download(self, point: SeekPoint, run: list[tuple[Excerpt, int]], *, final: bool) -> Chunks:
        if kind := self._archive.compression:
            start, end, position = point.bit // 8, max(excerpt[3] for excerpt, _ in run), point.offset
        else:
            start, end = run[0][0][0], max(excerpt[0] + excerpt[1] for excerpt, _ in run)
            position = start
        found: list[bytes] = []
        with closing(self._fetcher.stored(self._archive, start, end, self._transfer)) as stored:
            buffer = ChunkBuffer(inflate_from(point, kind, stored) if kind else stored, position)
            previous = None
            try:
                for (offset, size, *_), _ in run:
                    found.append(found[-1] if offset == previous else buffer.read(offset, size))  # a link repeats one
                    previous = offset
            except Corrupt as error:
                raise Mismatch(f"its {kind} data is damaged") from error
            finally:
                self._accept(run, found, final=final)
            for _ in stored:  # the little that is left, which keeps the connection fit for the next request
                yield b""
        yield b""

    def _accept(self, run: list[tuple[Excerpt, int]], found: list[bytes], *, final: bool = True) -> None:
        for ((_, size, expected, _, _), number), data in zip(run, found, strict=False):
            if len(data) == size and checksum(data) == expected:
                self._results[number] = data
            elif final and self._results[number] is None:
                self._results[number] = Mismatch("a checksum is wrong")


def read_all(fetcher: Fetcher, wanted: Sequence[tuple[Archive, Excerpt]], waiting: Callable[[], None]) -> list[Any]:
    """For each excerpt its bytes, or the `Unreadable` that says why there are none."""
    with closing(Fetch(fetcher, wanted)) as fetch:
        return fetch.all(waiting)


def read_local(path: str, offset: int, size: int, expected: int) -> bytes | Unreadable:
    """The same for one excerpt of a plain file, at a fraction of the cost."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            data = os.pread(descriptor, min(size, os.fstat(descriptor).st_size), offset)
        finally:
            os.close(descriptor)
    except OSError as error:
        return unreadable_file(error)
    return data if len(data) == size and checksum(data) == expected else Mismatch("a checksum is wrong")
