"""The stored bytes of a shard, from wherever it lies."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import closing

from .access import CHUNK, Access, Transfer
from .command import Command
from .hub import HubObject
from .places import LocalFile, Place, Range, unreadable_file
from .ranges import Download
from .readahead import Chunks, ReadAhead
from .stores import store_object
from .urls import can_seek, is_web, scheme
from .web import WebObject


def place_of(url: str, access: Access) -> Place:
    if kind := {"": LocalFile, "pipe": Command, "hf": HubObject}.get(scheme(url)):
        return kind(url, access)
    return WebObject(url, access) if is_web(url) else store_object(url, access)


def fetch(url: str, start: int, access: Access, transfer: Transfer) -> Chunks:
    return stream(place_of(url, access), start, transfer)


def stream(place: Place, start: int, transfer: Transfer) -> Chunks:
    """Yield the bytes from `start` on. Of a remote object, several adjacent ranges are on their way at a time."""
    transfer.source = place.url, place.access.meter
    return (
        Download(place, start, transfer).chunks() if can_seek(place.url) else fetch_range(place, start, None, transfer)
    )


def fetch_ahead(url: str, ahead: int, access: Access, progress: Callable[[], None]) -> Chunks:
    """Yield all the bytes, which a thread fetches up to so far `ahead`. Unlike `fetch`, it keeps to the timeout."""
    transfer = Transfer()
    with closing(ReadAhead(fetch(url, 0, access, transfer), ahead, transfer, access.timeout)) as thread:
        yield from thread.chunks(progress)


def fetch_range(place: Place, start: int, end: int | None, transfer: Transfer) -> Chunks:
    """Yield the bytes from `start` to `end`, with one request if nothing fails."""
    transfer.source = place.url, place.access.meter
    with closing(place.read(Range(start, end, transfer))) as chunks:
        for chunk in filter(None, chunks):
            transfer.size = place.stated_size
            transfer.alive()
            yield chunk if end is None else chunk[: end - start]
            start += len(chunk)
            if end is not None and start >= end:  # a server that ignores ranges would go on
                return


def read_range(place: Place, start: int, end: int, waiting: Callable[[], None]) -> bytes:
    """It keeps to the timeout, and calls `waiting` again and again meanwhile."""
    transfer = Transfer()
    with closing(ReadAhead(fetch_range(place, start, end, transfer), CHUNK, transfer, place.access.timeout)) as ahead:
        return b"".join(ahead.chunks(waiting))


def identify(url: str, access: Access, waiting: Callable[[], None]) -> tuple[int | None, str]:
    """A shard's size, and its time or ETag. That is empty if the server gives neither."""
    if scheme(url):
        read_range(place := place_of(url, access), 0, 1, waiting)
        return place.stated_size, place.version
    try:
        status = os.stat(os.path.join(access.folder, url))
    except OSError as error:
        raise unreadable_file(error) from None
    return status.st_size, str(status.st_mtime_ns)
