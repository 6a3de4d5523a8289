"""Shards member by member, for the commands that cannot count on a sample's members being adjacent."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager

from ..storage.access import CHUNK, Access
from ..storage.buffers import Buffer
from ..storage.files import OpenFiles
from ..tar import fields
from ..tar.reader import Cursor, Reading, open_buffer

_READ_AHEAD = 8 * CHUNK


@contextmanager
def open_shard(url: str, access: Access) -> Iterator[Buffer]:
    with closing(OpenFiles()) as files:
        reading = Reading(access, fields.Selection(None, 0), files, 0, _READ_AHEAD)
        with closing(open_buffer(url, Cursor(), reading, lambda: None)) as buffer:
            yield buffer


def split_name(name: bytes, key_rule: str) -> tuple[bytes, bytes] | None:
    """A member's key and its field, which is empty if it has no extension. None is clutter."""
    bare = b"." not in name.rpartition(b"/")[2]
    key, suffix = fields.split_name(name + b"." * bare, key_rule == "last_dot")
    return None if key is None else (key, suffix[1:])
