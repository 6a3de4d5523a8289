"""Notice an argument that names a member which the samples do not have."""

from __future__ import annotations

from collections.abc import Mapping

from ..tar.fields import extension
from ..tar.table import Table

_PATIENCE = 1000  # samples


class NamedMembers:
    def __init__(self, arguments: Mapping[str, str]) -> None:
        self._unseen = dict(arguments)  # by each name, the argument that it is in
        self._seen: dict[str, None] = {}
        self._samples = 0

    def look_at(self, table: Table) -> None:
        if not self._unseen:
            return
        self._samples += len(table)
        for layout in set(table.layouts.tolist()):
            for field in getattr(layout, "fields", ()):
                self._seen[field] = None
                self._unseen.pop(field, None)
                if self._unseen.get(extension(field)) == "decoders":
                    del self._unseen[extension(field)]

    def warning(self, *, ended: bool) -> str | None:
        if not self._unseen or self._samples < (1 if ended else _PATIENCE):
            return None
        name, argument = next(iter(self._unseen.items()))
        self._unseen = {}
        return (
            f"{argument} has an entry for {name!r}, but none of the first {self._samples:,} samples has such a member. "
            f"They have {list(self._seen)[:20]}."
        )
