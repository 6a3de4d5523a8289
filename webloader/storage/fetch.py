"""The stored bytes of a shard, from wherever it lies."""

from __future__ import annotations

import os
import stat
from io import FileIO

from ..errors import raise_if_shortage
from .access import CHUNK, Access, Transfer, Unreadable
from .command import run_command
from .hub import HubObject
from .ranges import Download
from .readahead import Chunks
from .remote import RemoteObject
from .stores import store_object
from .urls import PIPE, is_web, scheme
from .web import WebObject


def fetch(url: str, start: int, access: Access, transfer: Transfer) -> Chunks:
    """Yield the bytes from `start` on. A command always starts from the beginning: see `can_seek`."""
    if scheme(url) == "pipe":
        yield from run_command(url.removeprefix(PIPE), access, transfer)
    elif scheme(url):
        yield from Download(_remote_object(url, access), start, transfer).chunks()
    else:
        try:
            with FileIO(os.path.join(access.folder, url)) as file:
                yield from read_file(file, start, transfer)
        except OSError as error:
            raise_if_shortage(error)
            raise Unreadable(f"{error.strerror}. Check the path and its permissions.") from None


def _remote_object(url: str, access: Access) -> RemoteObject:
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
