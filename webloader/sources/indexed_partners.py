"""Join samples with their partners' members, where both have an index and so may be in any order."""

from __future__ import annotations

import numpy as np
from zlib_ng.zlib_ng import crc32

from ..errors import ShardError
from ..index.tables import IndexedTables
from ..storage.files import OpenFiles
from ..storage.urls import label
from ..tar.table import Layout, Table
from .partners import out_of_line, read_members
from .plan import Partners
from .source import prefix_of


class IndexedPartners:
    def __init__(self, partners: Partners, theirs: IndexedTables, ours: IndexedTables, files: OpenFiles) -> None:
        self._prefix, self._theirs, self._ours, self._files = prefix_of(partners.name), theirs, ours, files
        self._lined_up: set[int] = set()  # the shards that have been checked

    def joined(self, table: Table, shards: np.ndarray) -> Table:
        """Hashes tell which of the partner's samples may have a key, and then the keys themselves are compared."""
        rows = np.flatnonzero(table.sound_rows).tolist()
        own_shards = shards[rows].tolist()
        self._check_lined_up(sorted(set(own_shards) - self._lined_up))
        asking, numbers = [], []
        for row, shard, hashes in zip(rows, own_shards, self._theirs.hashes(own_shards), strict=True):
            for number in np.flatnonzero(hashes == crc32(table.keys[row])).tolist():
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
            if members[row] is None and (
                damage := self._theirs.index.summaries[shard].damage
            ):  # it may lie beyond that
                table.layouts[row], table.faulty = ShardError(label(self._theirs.index.urls[shard]), *damage), True
        return table.extended(members)

    def _check_lined_up(self, shards: list[int]) -> None:
        index = self._theirs.index
        for shard, ours, theirs in zip(shards, self._ours.hashes(shards), self._theirs.hashes(shards), strict=True):
            if self._ours.index.summaries[shard].damage:  # which has lost keys that the partner still has
                continue
            for number in np.flatnonzero(~np.isin(theirs, ours))[:1]:
                (key,) = self._theirs.keys(np.array([index.starts[shard] + number]))
                raise out_of_line(index.urls[shard], key, label(self._ours.index.urls[shard]))
        self._lined_up.update(shards)
