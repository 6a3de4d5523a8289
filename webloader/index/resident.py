"""The pages that are in memory, laid end to end so that any samples' records are found with no loop over them."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..storage.seeking import SeekPoint
from ..tar.table import objects

# A page's samples, the shelf that has its records and the first one's row there, its part's layouts, and its point.
_ENTRY = np.dtype([(name, np.int64) for name in ("first", "stop", "shelf", "row", "layouts", "point")])


class Page(NamedTuple):
    first: int  # its first sample's number in the index
    records: np.ndarray
    form: Hashable  # pages of one form share a shelf
    layouts: int  # what `add_layouts` gave for its part
    point: SeekPoint | None


class Found(NamedTuple):
    """Those of some samples that have one form."""

    places: np.ndarray  # among the samples that were asked for
    form: Any
    records: np.ndarray
    layouts: np.ndarray  # the number of each one's part's first
    points: np.ndarray  # their numbers


class _Shelf:
    """An array that grows."""

    def __init__(self, dtype: np.dtype) -> None:
        self.rows, self._used = np.empty(0, dtype), 0

    def add(self, rows: np.ndarray) -> int:
        start, self._used = self._used, self._used + len(rows)
        if self._used > len(self.rows):
            self.rows, earlier = np.empty(2 * self._used, self.rows.dtype), self.rows
            self.rows[:start] = earlier[:start]
        self.rows[start : self._used] = rows
        return start


class Resident:
    def __init__(self) -> None:
        self._entries, self._firsts = np.array([(-1, -1, 0, 0, 0, 0)], _ENTRY), np.array([-1])
        self._forms: dict[Hashable, int] = {}
        self._shelves: list[tuple[Hashable, _Shelf]] = []
        self._layouts, self._points = _Shelf(np.dtype(object)), _Shelf(np.dtype(object))
        self.size = 0  # in bytes

    def lacks(self, numbers: np.ndarray) -> np.ndarray:
        return np.asarray(numbers[numbers >= self._entries_of(numbers)["stop"]])

    def add_layouts(self, layouts: Sequence[object]) -> int:
        return self._layouts.add(objects(layouts))

    def add(self, pages: Sequence[Page]) -> None:
        first_point, entries = self._points.add(objects([page.point for page in pages])), []
        for point, (first, records, form, layouts, own_point) in enumerate(pages, first_point):
            if (shelf := self._forms.setdefault(form, len(self._forms))) == len(self._shelves):
                self._shelves.append((form, _Shelf(np.dtype((np.void, records.itemsize)))))
            as_bytes = records.view((np.void, records.itemsize))  # which copy faster than fields
            row = self._shelves[shelf][1].add(as_bytes)
            entries.append((first, first + len(records), shelf, row, layouts, point))
            self.size += records.nbytes + _ENTRY.itemsize + (len(own_point.window or b"") if own_point else 0)
        new = np.array(sorted(entries), _ENTRY)
        places, whole = np.searchsorted(self._firsts, new["first"]), np.dtype((np.void, _ENTRY.itemsize))
        self._entries = np.insert(self._entries.view(whole), places, new.view(whole)).view(_ENTRY)
        self._firsts = np.insert(self._firsts, places, new["first"])

    def find(self, numbers: np.ndarray) -> Iterator[Found]:
        """The records are bytes, whose type the form tells."""
        entries = self._entries_of(numbers)
        for shelf in np.unique(entries["shelf"]).tolist() if len(self._shelves) > 1 else [0]:
            places = np.flatnonzero(entries["shelf"] == shelf)
            own, (form, records) = entries.take(places), self._shelves[shelf]
            rows = own["row"] + numbers[places] - own["first"]
            yield Found(places, form, records.rows.take(rows), own["layouts"], own["point"])

    def layouts(self, numbers: np.ndarray) -> np.ndarray:
        return self._layouts.rows.take(numbers)

    def points(self, numbers: np.ndarray) -> np.ndarray:
        return self._points.rows.take(numbers)

    def _entries_of(self, numbers: np.ndarray) -> np.ndarray:
        return self._entries.take(np.searchsorted(self._firsts, numbers, "right") - 1)
