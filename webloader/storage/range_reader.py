"""The one way to a member's bytes, once it is known where they lie."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from .files import File


class RangeReader(Protocol):
    def read(self, file: File, size: int, offset: int) -> bytes:
        """So many bytes of the uncompressed archive. Raises `Unreadable`, and never gives fewer."""

    def check_again(self) -> None:
        """Make sure, at each shard's next use, that it has not changed."""

    def close(self) -> None: ...
