"""Refuse an argument that names a member which the samples do not have."""

from __future__ import annotations

from collections.abc import Mapping

from ..errors import LoaderError
from ..tar.fields import extension, is_image, is_misspelling
from ..tar.table import Table

_PATIENCE = 1000  # samples


class NamedMembers:
    """A member may be rare, so its absence is an error only at the end, or where another is likely to be meant."""

    def __init__(self, arguments: Mapping[str, str]) -> None:
        self._named, self._unseen = arguments, dict(arguments)  # by each name, the argument that it is in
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

    def check(self, *, ended: bool, saw_all: bool) -> None:
        """`ended` says that this stream has been read once, and `saw_all` that there is no other."""
        for name, argument in self._unseen.items() if self._samples >= (1 if ended else _PATIENCE) else ():
            others = [field for field in self._seen if self._named.get(field) != argument]
            is_mistake = any(is_misspelling(name, field) for field in others)
            if argument != "decoders":  # where a spare entry does no harm
                is_mistake |= (ended and saw_all) or (is_image(name) and any(map(is_image, others)))
            if is_mistake:
                raise LoaderError(
                    f"{argument} has an entry for {name!r}, but none of {self._samples:,} samples has such a member. "
                    f'They have {list(self._seen)[:20]}. If it is rare, name it in fields, as "{name}?".'
                )
        if not ended and self._samples >= 100 * _PATIENCE:  # looking costs time
            self._unseen = {}
