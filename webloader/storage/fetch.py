"""The stored bytes of a shard, from wherever it lies."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable
from contextlib import closing
from io import FileIO

from ..errors import raise_if_shortage
from .access import CHUNK, Access, NotFound, Transfer, Unreadable
from .command import run_command
from .hub import HubObject
from .ranges import Download
from .readahead import Chunks, ReadAhead
from .remote import Range, RemoteObject
from .retry import read_range
from .stores import store_object
from .urls import PIPE, is_web, scheme
from .web import WebObject


def fetch(url: str, start: int, access: Access, transfer: Transfer) -> Chunks:
    """Yield the bytes from `start` on. A command always starts from the beginning: see `can_seek`."""
    transfer.source = url, access.meter
    if scheme(url) == "pipe":
        yield from run_command(url.removeprefix(PIPE), access, transfer)
    elif scheme(url):
        yield from Download(remote_object(url, access), start, transfer).chunks()
    else:
        try:
            with FileIO(os.path.join(access.folder, url)) as file:
                yield from read_file(file, start, transfer)
        except OSError as error:
            raise unreadable_file(error) from None


def fetch_ahead(url: str, ahead: int, access: Access, progress: Callable[[], None]) -> Chunks:
    """Yield all the bytes, which a thread fetches up to so far `ahead`. Unlike `fetch`, it keeps to the timeout."""
    transfer = Transfer()
    with closing(ReadAhead(fetch(url, 0, access, transfer), ahead, transfer, access.timeout)) as thread:
        yield from thread.chunks(progress)


def fetch_range(where: str | RemoteObject, start: int, end: int | None, access: Access, transfer: Transfer) -> Chunks:
    """Yield the bytes from `start` to `end`, with one request if nothing fails."""
    if isinstance(where, str):
        chunks = fetch(where, start, access, transfer) if end is None else _read_range(where, start, end, transfer)
    else:
        transfer.source = where.url, access.meter
        chunks = read_range(where, Range(start, end, transfer))
    with closing(chunks):
        for chunk in chunks:
            transfer.size = transfer.size if isinstance(where, str) else where.stated_size
            transfer.alive()
            yield chunk if end is None else chunk[: end - start]
            start += len(chunk)
            if end is not None and start >= end:  # a server that ignores ranges would go on
                return


def _read_range(path: str, start: int, end: int, transfer: Transfer) -> Chunks:
    try:
        with FileIO(path) as file:
            transfer.size = os.fstat(file.fileno()).st_size
            for offset in range(start, min(end, transfer.size), CHUNK):
                yield os.pread(file.fileno(), min(end - offset, CHUNK), offset)
    except OSError as error:
        raise unreadable_file(error) from None


def unreadable_file(error: OSError) -> Unreadable:
    raise_if_shortage(error)
    kind = NotFound if isinstance(error, FileNotFoundError) else Unreadable
    return kind(f"{error.strerror}. Check the path and its permissions.")


def identify(url: str, access: Access, waiting: Callable[[], None]) -> tuple[int | None, str]:
    """A shard's size, and its time or ETag. That is empty if the server gives neither."""
    if not scheme(url):
        try:
            status = os.stat(os.path.join(access.folder, url))
        except OSError as error:
            raise unreadable_file(error) from None
        return status.st_size, str(status.st_mtime_ns)
    remote, transfer = remote_object(url, access), Transfer()
    with closing(ReadAhead(fetch_range(remote, 0, 1, access, transfer), CHUNK, transfer, access.timeout)) as ahead:
        while ahead.take(waiting):
            pass
    return remote.stated_size, remote.version


def remote_object(url: str, access: Access) -> RemoteObject:
    if scheme(url) == "hf":
        return HubObject(url, access)
    return WebObject(url, access) if is_web(url) else store_object(url, access)


def can_seek(url: str) -> bool:
    """Whether a shard that is read as a stream can be entered in the middle."""
    return scheme(url) not in ("", "pipe")


def read_file(file: FileIO, start: int, transfer: Transfer) -> Chunks:
    status = os.fstat(file.fileno())
    if stat.S_ISREG(status.st_mode):
        transfer.size = status.st_size
        file.seek(start)
    while chunk := file.read(CHUNK):
        transfer.alive()
        yield chunk
