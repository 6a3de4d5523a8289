"""Join a shard with its partner: another that holds more members for the same keys, in the same order."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace

import numpy as np
from zlib_ng.zlib_ng import crc32

from ..errors import ShardError
from ..formats.reader import Cursor, Reading, Shard, ShardReader, ShardSlice
from ..formats.walker import SampleRun
from ..index.tables import Tables
from ..samples.table import Layout, Row, Table, text
from ..storage.access import Unreadable, label
from ..storage.files import OpenFiles
from .plan import Partners
from .source import prefix_of

_AHEAD = 32  # samples of the partner that are looked at, to notice early that it is out of line


def with_partners(
    partner: str, prefix: str, runs: Iterator[SampleRun], url: str, reading: Reading, progress: Callable[[], None]
) -> Iterator[SampleRun]:
    """The partner may lack samples, but may have none that the shard does not."""
    reading = replace(reading, keeps_lost_places=False)
    waiting: OrderedDict[bytes | None, Row] = OrderedDict()

    def members(key: bytes) -> dict[str, bytes] | None:
        while len(waiting) < _AHEAD and not reader.done:
            table, _ = reader.take(1 if waiting else _AHEAD, reading.read_ahead + 1)
            for error in table.errors():
                raise Unreadable(f"the shard that is joined to it cannot be read: {error}")
            waiting.update((row[1], row) for row in table.rows())
        if key not in waiting:
            return None
        first, row = waiting.popitem(last=False)
        if first != key:
            raise out_of_line(partner, first, url)
        return read_members(row, reading.files, prefix)

    with closing(ShardReader(Shard(partner), ShardSlice(0), Cursor(), reading, progress)) as reader:
        for run in runs:
            if run.stray:
                yield run
            for start in range(0, len(run.ends), _AHEAD):  # few at a time, since the partner's bytes come along
                table: Table = run.table[start : start + _AHEAD]
                yield SampleRun(table.extended(list(map(members, table.keys))), run.ends[start : start + _AHEAD])
        members(b"")
        if waiting:
            raise out_of_line(partner, next(iter(waiting)), url)


def read_members(row: Row, files: OpenFiles, prefix: str = "") -> dict[str, bytes]:
    layout, _, cells = row
    return {
        prefix + field: files.read(layout.file, size, offset) if data is None else data
        for field, (offset, size, data) in zip(layout.fields, cells, strict=False)
    }


def out_of_line(partner: str, key: bytes | None, url: str) -> ShardError:
    return ShardError(
        label(partner),
        f"it does not line up with {url}, which lacks key {text(key or b'')!r} or has it elsewhere. "
        "Joined shards need the same keys in the same order; otherwise join a .parquet or .jsonl table.",
    )


# Join samples with their partners' members, where both have an index and so may be in any order.


class IndexedPartners:
    def __init__(self, partners: Partners, theirs: Tables, ours: Tables, files: OpenFiles) -> None:
        self._prefix, self._theirs, self._ours, self._files = prefix_of(partners.name), theirs, ours, files
        self._lined_up: dict[int, bool] = {}  # the shards that are checked, and whether their keys are all alike

    def joined(self, table: Table, own_numbers: np.ndarray) -> Table:
        """Hashes tell which of the partner's samples may have a key, and then the keys themselves are compared."""
        rows, shards = np.flatnonzero(table.sound_rows).tolist(), self._ours.index.shards(own_numbers)
        own_shards, places = shards[rows].tolist(), (own_numbers - self._ours.index.starts[shards]).tolist()
        self._check_lined_up(sorted(set(own_shards) - self._lined_up.keys()))
        asking, numbers = [], []
        for row, shard, hashes in zip(rows, own_shards, self._theirs.hashes(own_shards), strict=True):
            is_complete = self._lined_up[shard]
            for number in [places[row]] if is_complete else np.flatnonzero(hashes == crc32(table.keys[row])).tolist():
                asking.append(row)
                numbers.append(self._theirs.index.starts[shard] + number)
        found = self._theirs.fetched(self._theirs[np.array(numbers, np.int64)])
        members: list[dict[str, bytes] | None] = [None] * len(table)
        for row, partner in zip(asking, found.rows(), strict=True):
            if partner[1] != table.keys[row] or members[row] is not None:
                continue
            if type(partner[0]) is Layout:
                members[row] = read_members(partner, self._files, self._prefix)
            else:
                table.layouts[row], table.faulty = partner[0], True
        for row, shard in zip(rows, own_shards, strict=True):
            if members[row] is None and (damage := self._theirs.index.summaries[shard].damage):  # it may lie beyond
                table.layouts[row], table.faulty = ShardError(label(self._theirs.index.urls[shard]), *damage), True
        return table.extended(members)

    def _check_lined_up(self, shards: list[int]) -> None:
        index = self._theirs.index
        for shard, ours, theirs in zip(shards, self._ours.hashes(shards), self._theirs.hashes(shards), strict=True):
            # Damage has lost keys that the partner still has.
            for number in (
                () if self._ours.index.summaries[shard].damage else np.flatnonzero(~np.isin(theirs, ours))[:1]
            ):
                (key,) = self._theirs.keys(np.array([index.starts[shard] + number]))
                raise out_of_line(index.urls[shard], key, label(self._ours.index.urls[shard]))
            self._lined_up[shard] = np.array_equal(ours, theirs)
