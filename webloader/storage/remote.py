"""What the readers of HTTP and of object stores have in common."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from ..errors import raise_if_shortage
from .access import Access, Transfer, Unreadable
from .readahead import Chunks
from .server import server_of
from .urls import scrub


class Interrupted(Exception):
    """A failure that may pass. `pause` is the wait that the server asked for, if it answered at all."""

    def __init__(self, cause: object, pause: float | None = None) -> None:
        text = f"{type(cause).__name__}: {cause}" if isinstance(cause, BaseException) else str(cause)
        super().__init__(scrub(text))
        self.pause = pause


@dataclass
class Range:
    """The bytes from `offset` to `end` that are still to come. With no `end`, they are all the rest."""

    offset: int
    end: int | None
    transfer: Transfer
    failures: int = 0  # since the last new byte


class RemoteObject:
    """One object, whose ranges may be read by several threads at once."""

    def __init__(self, url: str, access: Access) -> None:
        self.url, self.access, self.server = url, access, server_of(url)
        self.size: int | None = None
        self.stated_size: int | None = None  # unlike one found by reaching the end, it does not depend on timing
        self.serves_ranges = False
        self._marks: dict[str, object] = {}

    @property
    def version(self) -> str:
        """The best mark of it that the server has given."""
        return str(next(iter(self._marks.values()), ""))

    def read(self, part: Range) -> Chunks:
        """Make one try at `part`, whose offset the caller advances. Raise `Interrupted` or `Unreadable`."""
        raise NotImplementedError

    def missing(self, part: Range) -> float:
        end = min((end for end in (part.end, self.size) if end is not None), default=math.inf)
        return max(end - part.offset, 0)

    def met(self, size: int | None, **marks: object) -> None:
        """Hold an answer against the earlier ones. Of its marks of version, the first that was seen before decides."""
        self.server.answered = True
        marks = {kind: mark for kind, mark in marks.items() if mark}
        same = next((mark == self._marks[kind] for kind, mark in marks.items() if kind in self._marks), True)
        if not same or (size is not None and self.size not in (None, size)):
            raise changed()
        self._marks = marks | self._marks
        if size is not None:
            self.size = self.stated_size = size


def changed() -> Unreadable:
    return Unreadable("the object changed while it was being read. Start again once it is stable.")


def raise_any_shortage(error: BaseException) -> None:
    """Clients wrap the system's errors in their own."""
    for cause in causes(error):
        raise_if_shortage(cause)


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and then each one that led to it."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
