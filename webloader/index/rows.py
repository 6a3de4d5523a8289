"""Tables of any rows: of JSON Lines from their index, and of Parquet from its row groups."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from zlib_ng.zlib_ng import crc32

from ..errors import SampleError
from ..samples.fetching import lose
from ..samples.lines import name_row
from ..samples.table import EMPTY, Layout, Table, objects, text
from ..storage.access import CHUNK, JSON_LINES, PARQUET, Unreadable, format_of, label
from ..storage.files import file_changed
from .format import OWN_KEY, Index
from .tables import IndexedTables, Lookup, Tables

if TYPE_CHECKING:
    from ..formats.parquet import ParquetShard, RowChunk

_KEYS_AT_A_TIME = 1 << 12
_MOST_OPEN = 32  # files, and row groups that are being read


def tables_of(index: Index, lookup: Lookup) -> Tables:
    kinds = {JSON_LINES: LineTables, PARQUET: RowGroupTables}
    return kinds.get(format_of(index.urls[0]), IndexedTables)(index, lookup)


class _RowKeys(Tables):
    """No index has the keys of rows, so they are read, as cheaply as the format allows."""

    def keys(self, numbers: np.ndarray) -> list[bytes]:
        with closing(self._for_keys()) as tables:
            return list(tables[numbers].keys)

    def hashes(self, shards: Sequence[int]) -> list[np.ndarray]:
        with closing(self._for_keys()) as tables:
            return [self._hashes(tables, *self.index.starts[shard : shard + 2]) for shard in shards]

    def _hashes(self, tables: Tables, start: int, stop: int) -> np.ndarray:
        steps = (np.arange(at, min(at + _KEYS_AT_A_TIME, stop)) for at in range(start, stop, _KEYS_AT_A_TIME))
        return np.fromiter((crc32(key) for numbers in steps for key in tables[numbers].keys), "<u4", stop - start)

    def _for_keys(self) -> Tables:
        tables = type(self)(self.index, replace(self._how, selection=replace(self._selection, fields=())))
        tables.goes_forward = True
        return tables


class LineTables(_RowKeys, IndexedTables):
    def __getitem__(self, numbers: np.ndarray) -> Table:
        table, key_column = IndexedTables.__getitem__(self, numbers), self._selection.key_column
        named = np.flatnonzero((table.keys == OWN_KEY) | bool(key_column))
        shards = self.index.shards(numbers)
        for shard in np.unique(shards).tolist():
            rows = np.flatnonzero(shards == shard)
            within = (numbers[rows] - self.index.starts[shard]).tolist()
            table.keys[rows] = objects(self._selection.row_keys(label(self.index.urls[shard]), within))
        for row in np.flatnonzero(~table.sound_rows) if table.faulty else ():
            if isinstance(error := table.layouts[row], SampleError):
                table.layouts[row] = SampleError(error.url, text(table.keys[row]), None, error.args[3])
        if len(named):
            own = self._with_own_keys(table[named])
            table.layouts[named], table.keys[named], table.data[named] = own.layouts, own.keys, own.data
            table.faulty |= own.faulty
        return table

    def _with_own_keys(self, table: Table) -> Table:
        for row, (layout, _, cells) in enumerate(self.fetched(table).rows()):
            if type(layout) is Layout:
                offset, size, line = cells[0]
                try:
                    line = line or self._how.files.read(layout.file, size, offset)  # type: ignore[arg-type]
                    name_row(table, row, line, self._selection.key_column)
                except Unreadable as error:
                    lose(table, row, 0, error, raise_on_error=self._how.raise_on_error)
        return table


class RowGroupTables(_RowKeys):
    """A row group can be read only from its start. So it is held whole if it fits, unless the reader goes forward."""

    holds_bytes = True

    def __init__(self, index: Index, lookup: Lookup) -> None:
        super().__init__(index, lookup)
        self._room, self._held_size = lookup.memory // 4 // lookup.sharers, 0
        self._shards: OrderedDict[int, ParquetShard] = OrderedDict()
        self._open_groups: OrderedDict[int, _Forward] = (
            OrderedDict()
        )  # these two by the row groups' numbers in the index
        self._held: OrderedDict[int, tuple[Table, int]] = OrderedDict()

    def __getitem__(self, numbers: np.ndarray) -> Table:
        if not len(numbers):
            return EMPTY[:]
        distinct, places = np.unique(numbers, return_inverse=True)
        groups, firsts = np.unique(np.searchsorted(self.index.group_starts, distinct, "right") - 1, return_index=True)
        wanted = list(zip(groups.tolist(), np.split(distinct, firsts[1:]), strict=True))
        parts = []
        for start in range(0, len(wanted), _MOST_OPEN // 2):
            some = wanted[start : start + _MOST_OPEN // 2]
            failures = self._begin({group: int(own[0]) for group, own in some if group not in self._held})
            parts += [self._lost(own, failures[g]) if g in failures else self._rows(g, own) for g, own in some]
        return Table.joined(parts)[places]

    def _begin(self, firsts: dict[int, int]) -> dict[int, Unreadable]:
        """Have these row groups ready to go on to their first wanted samples. Their files are fetched side by side."""
        for group in firsts.keys() & self._open_groups.keys():
            self._open_groups.move_to_end(group)
            if firsts[group] < self._open_groups[group].number:
                self._open_groups.pop(group).close()
        lacking = [group for group in firsts if group not in self._open_groups]
        shards = self.index.shards(self.index.group_starts[lacking]).tolist()
        failures = {}
        for group, shard, file in zip(lacking, shards, list(map(self._file, shards)), strict=True):
            try:
                file.enter()
                if file.footer.checksum != self.index.summaries[shard].keys:
                    raise file_changed()
                start, first = self.index.starts[shard], self.index.group_starts[group]
                self._open_groups[group] = _Forward(file, int(start), int(first), self._how)
            except Unreadable as error:
                failures[group] = error
                self._shards.pop(shard, file).close()
        while len(self._open_groups) > _MOST_OPEN:
            self._open_groups.popitem(last=False)[1].close()
        return failures

    def _file(self, shard: int) -> ParquetShard:
        from ..formats.parquet import ParquetShard  # which needs an extra

        if shard not in self._shards:
            url = self.index.urls[shard]
            self._shards[shard] = ParquetShard(url, self._fetcher.access, self._how.files, self._progress)
        self._shards.move_to_end(shard)
        if len(self._shards) > _MOST_OPEN:
            self._shards.popitem(last=False)[1].close()
        return self._shards[shard]

    def _rows(self, group: int, numbers: np.ndarray) -> Table:
        start, stop = self.index.group_starts[group : group + 2].tolist()
        if group in self._held:
            self._held.move_to_end(group)
            return self._held[group][0][numbers - start]
        if group not in self._open_groups and (failures := self._begin({group: start})):  # it was held a moment ago
            return self._lost(numbers, failures[group])
        forward = self._open_groups[group]
        holds = not self.goes_forward and forward.number == start and forward.size <= self._room
        try:
            table = forward.take(np.arange(start, stop) if holds else numbers)
        except Unreadable as error:
            self._open_groups.pop(group).close()
            return self._lost(numbers, error)
        if holds or numbers[-1] == stop - 1 or (len(self._open_groups) > 1 and not self.goes_forward):
            self._open_groups.pop(group).close()
        self.reads_again |= not holds and not self.goes_forward
        return self._hold(group, table)[numbers - start] if holds else table

    def _hold(self, group: int, table: Table) -> Table:
        self._held[group] = table, (size := int(table.footprints.sum()))
        self._held_size += size
        while self._held_size > self._room and len(self._held) > 1:
            self._held_size -= self._held.popitem(last=False)[1][1]
            self.reads_again = True
        return table

    def _lost(self, numbers: np.ndarray, cause: Unreadable) -> Table:
        """As for tars, the shard is to blame, but each loss is listed under its key."""
        shard = int(self.index.shards(numbers[0]))
        url = label(self.index.urls[shard])
        keys = self._selection.row_keys(url, (numbers - self.index.starts[shard]).tolist())
        table = Table.of([(Layout(url, None, ()), key, ()) for key in keys])
        for row in range(len(table)):
            lose(table, row, None, cause, raise_on_error=self._how.raise_on_error)
        return table

    def close(self) -> None:
        for forward in self._open_groups.values():
            forward.close()
        for file in self._shards.values():
            file.close()


class _Forward:
    """The row group that begins at sample number `first`, in a file that begins at number `start`."""

    def __init__(self, file: ParquetShard, start: int, first: int, lookup: Lookup) -> None:
        from ..formats.parquet import RowGroups

        group = int(np.searchsorted(file.footer.starts, first - start, "right")) - 1
        self._reader = RowGroups(file, [group], lookup.selection, min(4 * CHUNK, lookup.memory // 8 // _MOST_OPEN))
        self._chunks, self._start = self._reader.chunks(group), start
        self._chunk: RowChunk | None = None
        self._table: Table | None = None
        self.number, self.size = first, file.footer.groups[group].total_byte_size  # it cannot go back before `number`

    def take(self, numbers: np.ndarray) -> Table:
        """They are in rising order."""
        rows, parts = numbers - self._start, []
        while len(rows):
            while self._chunk is None or self._chunk.stop <= rows[0]:
                self._chunk, self._table = next(self._chunks), None
            self._table = self._table or self._chunk.table()
            own, rows = np.split(rows, [np.searchsorted(rows, self._chunk.stop)])
            parts.append(self._table[own - self._chunk.first])
            self.number = self._start + self._chunk.first
        return Table.joined(parts)

    def close(self) -> None:
        self._chunks.close()
        self._reader.close()
