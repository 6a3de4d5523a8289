"""The stored bytes of a shard, from wherever it lies."""

from __future__ import annotations

import os
import stat
from collections.abc import Generator
from io import FileIO

from .access import CHUNK, Access, Transfer, Unreadable
from .command import run_command
from .retry import download
from .stores import read_store
from .urls import PIPE, is_web, scheme
from .web import read_web

Chunks = Generator[bytes, None, None]


def fetch(url: str, start: int, access: Access, transfer: Transfer) -> Chunks:
    """Yield the bytes from `start` on. A command always starts from the beginning: see `can_seek`."""
    if scheme(url) == "pipe":
        yield from run_command(url.removeprefix(PIPE), access, transfer)
    elif scheme(url):
        yield from download(read_web if is_web(url) else read_store, url, start, access, transfer)
    else:
        try:
            with FileIO(os.path.join(access.folder, url)) as file:
                yield from read_file(file, start, transfer)
        except OSError as error:
            raise Unreadable(f"{error.strerror}. Check the path and its permissions.") from None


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
