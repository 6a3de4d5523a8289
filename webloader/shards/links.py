"""Resolve hard and symbolic links inside a local plain tar, never on the host."""

from __future__ import annotations

import posixpath
from contextlib import closing, suppress

from .access import Unreadable
from .sources import FileSource
from .tar import Link, walk

_MAX_HOPS = 40


class Links:
    """Indexes the whole archive, which is why it is built only when a selected link turns up."""

    def __init__(self, source: FileSource) -> None:
        self._members: dict[bytes, Link | tuple[int, int]] = {}
        # Damage is reported by the main walk when it gets there.
        with closing(source), suppress(Unreadable):
            for _, name, offset, size, link in walk(source):
                if name is not None:
                    self._members.setdefault(posixpath.normpath(name), link or (offset, size))

    def resolve(self, name: bytes, link: Link) -> tuple[int, int] | None:
        """The offset and size of the data that `name` stands for."""
        for _ in range(_MAX_HOPS):
            folder = posixpath.dirname(name) if link.symbolic else b""
            name = posixpath.normpath(posixpath.join(folder, link.target))
            found = self._members.get(name)
            if not isinstance(found, Link):
                return found
            link = found
        return None
