"""Resolve hard and symbolic links inside a local plain tar, never on the host."""

from __future__ import annotations

import bisect
import posixpath
from contextlib import suppress

from ..storage.access import Unreadable
from ..storage.buffers import Buffer
from .walk import Link, walk

_MAX_HOPS = 40


class Links:
    """Indexes the whole archive, which is why it is built only when a selected link turns up."""

    def __init__(self, source: Buffer) -> None:
        self._archives: list[dict[bytes, Link | tuple[int, int]]] = [{}]  # joined tars may reuse names
        self._ends: list[int] = []
        # Damage is reported by the main walk when it gets there.
        with suppress(Unreadable):
            for _, name, offset, size, link in walk(source):
                if name is None:
                    self._archives.append({})
                    self._ends.append(offset)
                else:
                    self._archives[-1].setdefault(posixpath.normpath(name), link or (offset, size))

    def resolve(self, name: bytes, link: Link, offset: int) -> tuple[int, int] | None:
        """The offset and size of the data that the link at `offset` stands for."""
        members = self._archives[bisect.bisect(self._ends, offset)]
        for _ in range(_MAX_HOPS):
            folder = posixpath.dirname(name) if link.symbolic else b""
            name = posixpath.normpath(posixpath.join(folder, link.target))
            found = members.get(name)
            if not isinstance(found, Link):
                return found
            link = found
        return None
