"""Tables of any samples, from an index."""

from __future__ import annotations

import os
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from io import BytesIO
from typing import Any, NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from ..errors import ShardError
from ..samples.fetching import TableFetch, lose
from ..samples.fields import Selection
from ..samples.table import Layout, Table, objects
from ..storage.access import CHUNK, DownloadState, Unreadable, is_web, label, scheme
from ..storage.cache import CachedPlace
from ..storage.compression import LEAST_SPACING, Corrupt, SeekPoint, decompressed
from ..storage.excerpts import TINY, Fetcher
from ..storage.fetch import place_of, read_range
from ..storage.files import Archive, File, OpenFiles
from ..storage.readahead import Chunks, ReadAhead
from ..storage.remote import server_of
from .format import Head, Index
from .store import Parts, ShardIndex

_SHARDS_AT_A_TIME = 256
_LEAST_ROOM = 1 << 20


class _Form(NamedTuple):
    """What pages have in common whose records can be turned into a table together."""

    record: np.dtype
    columns: tuple[tuple[int, ...], ...]  # for each kind of sample, its selected members
    is_file: bool  # a local plain tar, whose members are read with no more than their offsets
    is_local: bool  # so that it is known not to have changed, and tiny members can be taken from the index


class _Whole(NamedTuple):
    archive: Archive
    size: int
    obstacle: str


@dataclass(frozen=True)
class Lookup:
    """How the indexes of a source are read. An eighth of `memory` is for the pages of so many `sharers`."""

    selection: Selection
    fetcher: Fetcher
    files: OpenFiles
    memory: int  # a quarter is for what is held whole
    progress: Callable[[], None]
    sharers: int = 1
    raise_on_error: bool = True


class Tables:
    """Any of an index's samples, by their numbers or their keys."""

    reads_again = False  # whether it has had to read much a second time, for want of memory
    holds_bytes = False  # whether its tables come with all their cells
    goes_forward = False  # a hint that no row group's rows will be asked for after later ones

    def __init__(self, index: Index, lookup: Lookup) -> None:
        self.index, self._how = index, lookup
        self._selection, self._fetcher, self._progress = lookup.selection, lookup.fetcher, lookup.progress

    def __getitem__(self, numbers: np.ndarray) -> Table:
        """The selected members. Those of remote and compressed shards may be still to fetch."""
        raise NotImplementedError

    def fetched(self, table: Table) -> Table:
        """With all its members' bytes, unless they lie in a local plain file."""
        with closing(TableFetch(table, self._fetcher, self._progress)) as fetch:
            fetch.start()
            return fetch.finish_or_lose(raise_on_error=self._how.raise_on_error)

    def find(self, key: bytes) -> list[int]:
        """The numbers of the samples with this key. The first call takes every sample's hash."""
        hashes, numbers = self._by_hash
        code = np.uint32(crc32(key))
        numbers = numbers[np.searchsorted(hashes, code) : np.searchsorted(hashes, code, "right")]
        return [number for number, found in zip(numbers.tolist(), self.keys(numbers), strict=True) if found == key]

    def keys(self, numbers: np.ndarray) -> list[bytes]:
        raise NotImplementedError

    def hashes(self, shards: Sequence[int]) -> list[np.ndarray]:
        """Of each shard's keys."""
        raise NotImplementedError

    def close(self) -> None:
        """Most hold nothing open."""

    @cached_property
    def _by_hash(self) -> tuple[np.ndarray, np.ndarray]:
        shards = range(len(self.index.urls))
        groups = (self.hashes(shards[first : first + _SHARDS_AT_A_TIME]) for first in shards[::_SHARDS_AT_A_TIME])
        hashes = np.concatenate([own for group in groups for own in group])
        numbers = np.argsort(hashes, kind="stable")
        return hashes[numbers], numbers


class IndexedTables(Tables):
    """From the pages of an index's parts."""

    def __init__(self, index: Index, lookup: Lookup) -> None:
        super().__init__(index, lookup)
        self._room = max(lookup.memory // 8 // lookup.sharers, _LEAST_ROOM)
        self._parts = Parts(index, lookup.fetcher, lookup.progress)
        self._whole_shards = WholeShards(lookup.fetcher, lookup.memory // 4, lookup.progress)
        self._forget()

    def __getitem__(self, numbers: np.ndarray) -> Table:
        if not len(numbers):
            return Table.of([])
        self._load(numbers)
        found = list(self._resident.find(numbers))
        table = Table.joined(list(map(self._table, found)))
        if len(found) > 1:
            table = table[np.argsort(np.concatenate([own.places for own in found]))]
        if self._faults or table.sizes.max(initial=0) > self._selection.max_member_size:
            self._mark_faults(table, numbers.tolist())
        if self._whole:
            shards = self.index.shards(numbers)
            for shard in sorted(self._whole.keys() & shards.tolist()):
                self._fill_from_whole(table, np.flatnonzero(shards == shard), self._whole[shard])
        return table

    def keys(self, numbers: np.ndarray) -> list[bytes]:
        self._load(numbers)
        found = [next(self._resident.find(number)) for number in numbers[:, None]]
        return [own.records.view(own.form.record)["key"].item() for own in found]

    def hashes(self, shards: Sequence[int]) -> list[np.ndarray]:
        self._make_room()
        return self._parts.hashes(shards)

    def _forget(self) -> None:
        self._parts.clear()
        self._resident = Resident()
        # Each one's form but for the record, and its layouts.
        self._entered: dict[ShardIndex, tuple[tuple[Any, ...], int]] = {}
        self._faults: dict[int, list[str]] = {}
        self._whole: dict[int, _Whole] = {}

    def _make_room(self) -> None:
        """In a permutation no page is likelier to be wanted than another, so there is no choosing among them."""
        if self._resident.size + self._parts.size > self._room:
            self._forget()

    def _load(self, numbers: np.ndarray) -> None:
        self._make_room()
        if not len(lacking := self._resident.lacks(numbers)):
            return
        shards, starts = self.index.shards(lacking), self.index.starts
        within = zip(self._parts.of(shards.tolist()), (lacking - starts[shards]).tolist(), strict=True)
        wanted = list(dict.fromkeys((part, bisect_right(part.head.firsts, n) - 1) for part, n in within))
        pages = []
        for (part, number), (records, point) in zip(wanted, self._parts.pages(wanted), strict=True):
            form, layouts = self._entered.get(part) or self._enter(part)
            first = int(starts[part.shard]) + part.head.firsts[number]
            pages.append(Page(first, records, _Form(records.dtype, *form), layouts, point))
        self._resident.add(pages)

    def _enter(self, part: ShardIndex) -> tuple[tuple[Any, ...], int]:
        head, url, selection = part.head, self.index.urls[part.shard], self._selection
        summary, is_local = self.index.summaries[part.shard], not scheme(url)
        path = os.path.join(self._fetcher.access.folder, url) if is_local else url
        file: File | Archive
        if is_file := is_local and not head.compression:
            file = File(path, summary.size, int(summary.stamp))
        else:
            file = Archive(path, summary.size, head.compression)
            if obstacle := self._whole_shards.obstacle(file, head):
                self._whole[part.shard] = _Whole(file, head.archive_size, obstacle)
        columns = tuple(tuple(n for n, field in enumerate(kind) if selection.wants(field)) for kind in head.kinds)
        fields = (tuple(kind[n] for n in own) for kind, own in zip(head.kinds, columns, strict=True))
        layouts = self._resident.add_layouts([Layout(label(url), file, own, selection.source) for own in fields])
        self._faults |= {int(self.index.starts[part.shard]) + number: fault for number, *fault in head.faults}
        self._entered[part] = (columns, is_file, is_local), layouts
        return self._entered[part]

    def _table(self, found: Found) -> Table:
        form: _Form = found.form
        records = found.records.view(form.record)
        columns, stored = _padded(form.columns).take(records["kind"], 0), records["members"].view(np.int64)
        present = (columns >= 0) & (columns < stored.shape[1])
        members = np.zeros((*columns.shape, 3), np.int64)
        if stored.size:
            members = stored.reshape(-1, 3).take(
                columns + np.arange(len(columns))[:, None] * stored.shape[1], 0, mode="clip"
            )
            members *= present[:, :, None]
        offsets, sizes, checksums = members[:, :, 0], members[:, :, 1], members[:, :, 2].view(np.uint64)
        data = np.empty(columns.shape, object)
        known = present & (sizes <= (TINY if form.is_local else 0))
        data[known] = _tiny(checksums[known], sizes[known])
        if not form.is_file:
            rows = (wanted := present & ~known).nonzero()[0]
            ends = (
                records["stored_end"][rows].tolist() if "stored_end" in (form.record.names or ()) else [0] * len(rows)
            )
            points = self._resident.points(found.points[rows]).tolist()
            data[wanted] = objects(list(zip(checksums[wanted].tolist(), ends, points, strict=True)))
        layouts = self._resident.layouts(found.layouts + records["kind"])
        return Table(layouts, records["key"].astype(object), offsets, sizes, data)

    def _mark_faults(self, table: Table, numbers: list[int]) -> None:
        large = np.argwhere(table.sizes > self._selection.max_member_size).tolist()
        faults = {r: [table.layouts[r].fields[c], self._selection.too_large(table.sizes[r, c])] for r, c in large}
        faults |= {row: self._faults[number] for row, number in enumerate(numbers) if number in self._faults}
        for row, (field, problem) in faults.items():
            table.lose(row, field, problem)

    def _fill_from_whole(self, table: Table, rows: np.ndarray, whole: _Whole) -> None:
        own = table[rows]
        try:
            self._whole_shards.hold(*whole)
            self.fetched(own)
        except Unreadable as error:
            for row in range(len(own)):
                lose(own, row, None, error, raise_on_error=self._how.raise_on_error)
        self.reads_again = self._whole_shards.reads_again
        table.layouts[rows], table.data[rows], table.faulty = own.layouts, own.data, own.faulty or table.faulty


@lru_cache(64)
def _padded(columns: tuple[tuple[int, ...], ...]) -> np.ndarray:
    width = max(map(len, columns))
    return np.array([[*own, *[-1] * (width - len(own))] for own in columns], np.intp).reshape(len(columns), width)


def _tiny(values: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    texts = values.astype("<u8").view(f"S{TINY}")
    if (np.strings.str_len(texts) == sizes).all():
        return texts
    return objects([data.ljust(size, b"\0") for data, size in zip(texts.tolist(), sizes.tolist(), strict=True)])


# The pages that are in memory, laid end to end so that any samples' records are found with no loop over them.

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


# Hold the shards that cannot be entered in the middle.

_MOST_READ_AGAIN = 1 << 24  # if a larger shard had to make way for others, the loader would all but stop


class WholeShards:
    def __init__(self, fetcher: Fetcher, room: int, progress: Callable[[], None]) -> None:
        self._fetcher, self._room, self._progress = fetcher, room, progress
        self._asked: set[int] = set()  # the servers that have shown whether they give ranges
        self.reads_again = False

    def obstacle(self, archive: Archive, head: Head) -> str | None:
        """Why a shard cannot be entered, if it cannot."""
        if scheme(archive.url) == "pipe":
            return "it comes from a command"
        if is_web(archive.url) and self._ignores_ranges(archive):
            return "its server gives no ranges"
        if archive.compression and head.points == 1 and head.archive_size > 4 * LEAST_SPACING and head.samples > 2:
            return f"its {archive.compression} data has no seek points"
        return None

    def hold(self, archive: Archive, size: int, obstacle: str) -> None:
        """Raises `Unreadable` if it cannot be had."""
        held = self._fetcher.held
        if archive in held:
            return
        while sum(map(len, held.values())) + size > self._room:
            if not held or size > _MOST_READ_AGAIN:
                raise ShardError(
                    label(archive.url),
                    f"{obstacle}, so it must be held whole, and its {size:,} bytes do not fit in a quarter of "
                    f"max_memory{' beside the others' if held else ''}. Run: webloader repack URLS shards/%05d.tgz",
                )
            del held[next(iter(held))]
            self.reads_again = True
        transfer, whole = DownloadState(), BytesIO()
        ahead = ReadAhead(self._inflated(archive, transfer), CHUNK, transfer, self._fetcher.access.timeout)
        with closing(ahead), suppress(Corrupt):  # the samples before the damage are sound, and the checksums tell
            for chunk in ahead.chunks(self._progress):
                whole.write(chunk[: size - whole.tell()])
        held[archive] = whole.getvalue()

    def _inflated(self, archive: Archive, transfer: DownloadState) -> Chunks:
        with closing(self._fetcher.stored(archive, 0, None, transfer)) as stored:
            yield from decompressed(stored)[1]

    def _ignores_ranges(self, archive: Archive) -> bool:
        server, place = server_of(archive.url), self._fetcher.place(archive.url)
        if id(server) not in self._asked and not (isinstance(place, CachedPlace) and place.entry.path.exists()):
            with suppress(Unreadable):
                read_range(place_of(archive.url, self._fetcher.access), 1, 2, self._progress)
            if server.answered:
                self._asked.add(id(server))
        return server.ignores_ranges
