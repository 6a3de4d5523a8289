"""Find a table's rows by key, in little more memory than the keys' own bytes."""

from __future__ import annotations

import re
import unicodedata
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import Decimal
from functools import cached_property

import numpy as np

from ..tar.table import text

_NUMBER = re.compile(r"\d{1,60}(?:\.\d*)?(?:e\+?\d{1,2})?", re.ASCII).fullmatch


class _ByHash:
    def __init__(self, hashes: Iterable[int]) -> None:
        unsorted = np.fromiter(hashes, np.int64)
        self.rows = np.argsort(unsorted, kind="stable")
        self.hashes = unsorted[self.rows]

    def candidates(self, hashes: list[int]) -> Iterator[tuple[int, int]]:
        """Pairs of a place in the list and a row that has that hash."""
        starts, stops = (np.searchsorted(self.hashes, hashes, side).tolist() for side in ("left", "right"))
        for place, (start, stop) in enumerate(zip(starts, stops, strict=True)):
            for at in range(start, stop):
                yield place, int(self.rows[at])


class Keys:
    def __init__(self, keys: Iterable[bytes], progress: Callable[[], None]) -> None:
        self._bytes, self._ends, self._progress = bytearray(), array("q", [0]), progress
        self._exact = _ByHash(map(self._add, keys))

    def _add(self, key: bytes) -> int:
        self._bytes += key
        self._ends.append(len(self._bytes))
        return hash(key)

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, row: int) -> bytes:
        return bytes(self._bytes[self._ends[row] : self._ends[row + 1]])

    def repeated(self) -> int | None:
        """A row whose key an earlier one has."""
        hashes, rows = self._exact.hashes, self._exact.rows
        suspects = np.flatnonzero(hashes[1:] == hashes[:-1])
        return next((int(rows[at + 1]) for at in suspects if self[rows[at]] == self[rows[at + 1]]), None)

    def find(self, wanted: Sequence[bytes]) -> list[tuple[int, int]]:
        """Pairs of a key's place in the list and a row that has it, in order."""
        candidates = self._exact.candidates(list(map(hash, wanted)))
        return [(place, row) for place, row in candidates if self[row] == wanted[place]]

    def near_misses(self, wanted: Sequence[bytes]) -> list[tuple[bytes, int]]:
        """Pairs of one of these keys, and a row whose key is only spelt in another way."""
        candidates = self._loose.candidates([hash(_loosely(key)) for key in wanted]) if wanted else ()
        return [(wanted[place], row) for place, row in candidates]

    @cached_property
    def _loose(self) -> _ByHash:
        def hashes() -> Iterator[int]:
            for row in range(len(self)):
                self._progress()
                yield hash(_loosely(self[row]))

        return _ByHash(hashes())


def _loosely(key: bytes) -> str:
    """Without what spreadsheets and file systems change: spaces, case, the form of accents, and a number's zeros."""
    plain = unicodedata.normalize("NFKC", text(key)).casefold().strip()
    if _NUMBER(plain):
        whole, _, fraction = f"{Decimal(plain):f}".partition(".")
        return f"{int(whole)}.{fraction.rstrip('0')}"
    return plain
