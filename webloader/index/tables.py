"""Tables of any samples, from an index."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from ..errors import SampleError
from ..storage.access import Unreadable
from ..storage.excerpts import TINY, Fetcher
from ..storage.files import Archive, File
from ..storage.urls import label, scheme
from ..tar.fetching import TableFetch, lose
from ..tar.fields import Selection
from ..tar.table import EMPTY, Layout, Table, objects, text
from .pages import Page, Pages, Part
from .summary import Index
from .whole import WholeShards

_SHARDS_AT_A_TIME = 256


class _Form(NamedTuple):
    """What parts have in common whose records can be turned into a table together."""

    columns: tuple[tuple[int, ...], ...]  # for each kind of sample, its selected members
    is_file: bool  # a local plain tar, whose members are read with no more than their offsets
    is_local: bool  # so that it is known not to have changed, and tiny members can be taken from the index


class _Details(NamedTuple):
    form: _Form
    layouts: list[Layout]  # by kind
    faults: dict[int, list[str]]  # by the sample's number in the index
    obstacle: str | None  # to entering the shard


class IndexedTables:
    """A sixteenth of `memory` is for the index's pages, and a quarter for shards that must be held whole."""

    def __init__(
        self,
        index: Index,
        selection: Selection,
        fetcher: Fetcher,
        memory: int,
        progress: Callable[[], None],
        *,
        raise_on_error: bool = True,
    ) -> None:
        self._index, self._selection, self._fetcher, self._progress = index, selection, fetcher, progress
        self._raise_on_error = raise_on_error
        self._pages = Pages(index, fetcher, memory // 16, progress)
        self.whole_shards = WholeShards(fetcher, memory // 4, progress)
        self._forms: dict[_Form, _Form] = {}

    def __getitem__(self, numbers: np.ndarray) -> Table:
        """The selected members. Those of remote and compressed shards are still to be fetched."""
        pages = self._pages.of(numbers)
        distinct = set(pages)
        parts = {page.part for page in distinct}
        for part in parts:
            part.details = part.details or self._details(part)
        if len({(page.form, id(page.part.details.form)) for page in distinct}) > 1:
            table = self._of_several_forms(pages, numbers)
        else:
            table = self._table(pages, numbers) if pages else EMPTY
        if any(part.details.faults for part in parts) or table.sizes.max(initial=0) > self._selection.max_member_size:
            self._mark_faults(table, pages, numbers.tolist())
        for part in sorted((part for part in parts if part.details.obstacle), key=lambda part: part.shard):
            self._fill_from_whole(table, np.flatnonzero([page.part is part for page in pages]), part)
        return table

    def fetched(self, table: Table) -> Table:
        """With all its members' bytes, unless they lie in a local plain tar."""
        with closing(TableFetch(table, self._fetcher, self._progress)) as fetch:
            fetch.start()
            return fetch.finish_or_lose(raise_on_error=self._raise_on_error)

    def find(self, key: bytes) -> list[int]:
        """The numbers of the samples with this key. The first call reads four bytes of every sample's record."""
        hashes, numbers = self._lookup
        code = np.uint32(crc32(key))
        numbers = numbers[np.searchsorted(hashes, code) : np.searchsorted(hashes, code, "right")]
        return [number for number, found in zip(numbers.tolist(), self.keys(numbers), strict=True) if found == key]

    def keys(self, numbers: np.ndarray) -> list[bytes]:
        pairs = zip(self._pages.of(numbers), numbers.tolist(), strict=True)
        return [np.frombuffer(page.records, page.form)["key"][number - page.first] for page, number in pairs]

    def hashes(self, shards: Sequence[int]) -> list[np.ndarray]:
        return self._pages.hashes(shards)

    @cached_property
    def _lookup(self) -> tuple[np.ndarray, np.ndarray]:
        shards = range(len(self._index.urls))
        groups = (self.hashes(shards[first : first + _SHARDS_AT_A_TIME]) for first in shards[::_SHARDS_AT_A_TIME])
        hashes = np.concatenate([own for group in groups for own in group])
        numbers = np.argsort(hashes, kind="stable")
        return hashes[numbers], numbers

    def _details(self, part: Part) -> _Details:
        head, url, selection = part.head, self._index.urls[part.shard], self._selection
        summary, is_local = self._index.summaries[part.shard], not scheme(url)
        path = os.path.join(self._fetcher.access.folder, url) if is_local else url
        is_file = is_local and not head.compression
        file = (
            File(path, summary.size, int(summary.stamp)) if is_file else Archive(path, summary.size, head.compression)
        )
        columns = tuple(tuple(n for n, field in enumerate(kind) if selection.wants(field)) for kind in head.kinds)
        layouts = [
            Layout(label(url), file, tuple(kind[n] for n in own), selection.source)
            for kind, own in zip(head.kinds, columns, strict=True)
        ]
        first = int(self._index.starts[part.shard])
        faults = {first + number: fault for number, *fault in head.faults}
        obstacle = self.whole_shards.obstacle(file, head) if isinstance(file, Archive) else None
        form = _Form(columns, is_file, is_local)
        return _Details(self._forms.setdefault(form, form), layouts, faults, obstacle)

    def _of_several_forms(self, pages: list[Page], numbers: np.ndarray) -> Table:
        groups: dict[object, list[int]] = {}
        for row, page in enumerate(pages):
            groups.setdefault((page.form, id(page.part.details.form)), []).append(row)
        tables = [self._table([pages[row] for row in rows], numbers[rows]) for rows in groups.values()]
        return Table.joined(tables)[np.argsort(np.concatenate(list(groups.values())))]

    def _table(self, pages: list[Page], numbers: np.ndarray) -> Table:
        size, form = pages[0].size, pages[0].part.details.form
        starts = ((numbers - np.array([page.first for page in pages])) * size).tolist()
        stored = b"".join([page.records[start : start + size] for page, start in zip(pages, starts, strict=True)])
        records = np.frombuffer(stored, pages[0].form)
        layouts = [page.part.details.layouts[kind] for page, kind in zip(pages, records["kind"].tolist(), strict=True)]
        columns = _padded(form.columns)[records["kind"]]
        present = (columns >= 0) & (columns < records["members"].shape[1])
        members = np.zeros((*columns.shape, 3), np.int64)
        members[present] = records["members"][present.nonzero()[0], columns[present]].view(np.int64)
        offsets, sizes, checksums = members[:, :, 0], members[:, :, 1], members[:, :, 2].view(np.uint64)
        data = np.empty(columns.shape, object)
        known = present & (sizes <= (TINY if form.is_local else 0))
        data[known] = _tiny(checksums[known], sizes[known])
        if not form.is_file:
            rows = (wanted := present & ~known).nonzero()[0].tolist()
            ends = records["stored_end"][rows].tolist() if pages[0].point else [0] * len(rows)
            points = [pages[row].point for row in rows]
            data[wanted] = objects(list(zip(checksums[wanted].tolist(), ends, points, strict=True)))
        return Table(objects(layouts), objects(records["key"].tolist()), offsets, sizes, data)

    def _mark_faults(self, table: Table, pages: list[Page], numbers: list[int]) -> None:
        large = np.argwhere(table.sizes > self._selection.max_member_size).tolist()
        faults = {r: [table.layouts[r].fields[c], self._selection.too_large(table.sizes[r, c])] for r, c in large}
        for row, (page, number) in enumerate(zip(pages, numbers, strict=True)):
            if fault := page.part.details.faults.get(number):
                faults[row] = fault
        for row, (field, problem) in faults.items():
            table.layouts[row] = SampleError(table.layouts[row].url, text(table.keys[row]), field, problem)
            table.sizes[row], table.data[row], table.faulty = 0, None, True

    def _fill_from_whole(self, table: Table, rows: np.ndarray, part: Part) -> None:
        own = table[rows]
        try:
            self.whole_shards.hold(part.details.layouts[0].file, part.head.archive_size, part.details.obstacle)
            self.fetched(own)
        except Unreadable as error:
            for row in range(len(own)):
                lose(own, row, None, error, raise_on_error=self._raise_on_error)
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
