"""Join a shard with its partner: another that holds more members for the same keys, in the same order."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace

from ..errors import ShardError
from ..storage.access import Unreadable
from ..storage.files import OpenFiles
from ..storage.urls import label
from ..tar.grouping import Run
from ..tar.piece import Piece
from ..tar.reader import Cursor, Reading, Shard, ShardReader
from ..tar.table import Row, Table, text

_AHEAD = 32  # samples of the partner that are looked at, to notice early that it is out of line


def with_partners(
    partner: str, prefix: str, runs: Iterator[Run], url: str, reading: Reading, progress: Callable[[], None]
) -> Iterator[Run]:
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

    with closing(ShardReader(Shard(partner), Piece(0), Cursor(), reading, progress)) as reader:
        for run in runs:
            if run.stray:
                yield run
            for start in range(0, len(run.ends), _AHEAD):  # few at a time, since the partner's bytes come along
                table: Table = run.table[start : start + _AHEAD]
                yield Run(table.extended(list(map(members, table.keys))), run.ends[start : start + _AHEAD])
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
