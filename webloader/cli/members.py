"""Shards member by member, for the commands that cannot count on a sample's members being adjacent."""

from __future__ import annotations

import os
from contextlib import suppress

from ..storage.access import CHUNK, Access
from ..storage.buffers import Buffer
from ..storage.files import FileBuffer
from ..storage.streams import StreamBuffer
from ..storage.urls import scheme

_READ_AHEAD = 8 * CHUNK
_CLUTTER = (b"Thumbs.db", b"desktop.ini")
_CLUTTER_FOLDERS = (b"__MACOSX", b"__meta__")


def open_shard(url: str, access: Access) -> Buffer:
    """Its `file` is set if it is a local plain tar."""
    if not scheme(url) and os.path.isfile(url):
        with suppress(OSError):  # the stream will meet the same error, and word it
            source = FileBuffer(url, lambda: None)
            if not source.compressed():
                return source
            source.close()
    return StreamBuffer(url, access, 0, False, _READ_AHEAD, lambda: None)


def split_name(name: bytes) -> tuple[bytes, bytes] | None:
    """A member's key and its field, which is empty if it has no extension. None is clutter."""
    while name.startswith(b"./"):
        name = name[2:]
    *folders, base = name.split(b"/")
    if base[:1] in (b"", b".") or base in _CLUTTER or any(folder in _CLUTTER_FOLDERS for folder in folders):
        return None
    stem, _, field = base.partition(b".")
    return b"/".join([*folders, stem]), field


def text(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")
