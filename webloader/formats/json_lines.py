"""JSON Lines as a shard: each line that is not blank is a sample."""

from __future__ import annotations

import zlib
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from io import BytesIO
from typing import Any, NamedTuple

import numpy as np

from ..samples.fields import LINE, Selection
from ..samples.lines import NAMES_ITS_KEY, name_row
from ..samples.table import Layout, Table, objects
from ..storage.files import Buffer
from .walker import Damaged, SampleRun, Walker

_STEP = 1 << 18  # bytes; more of short lines would make the tables of all open shards large
_ADVICE = "Save it as JSON Lines in UTF-8, with one whole object on each line."


class Lines(NamedTuple):
    """Lines that follow one another, with their newlines. One that is too long comes alone, as None."""

    offsets: np.ndarray
    sizes: np.ndarray
    data: list[Any]

    @property
    def ends(self) -> list[int | None]:
        return [None] if self.data[0] is None else (self.offsets + self.sizes).tolist()


class LineWalker(Walker):
    def __init__(self, url: str, buffer: Buffer, selection: Selection, progress: Callable[[], None]) -> None:
        self._url, self._buffer, self._selection, self._progress = url, buffer, selection, progress
        self._layout = Layout(url, None, (LINE,), selection.source)

    def runs(self, start: int, first: int = 0) -> Iterator[SampleRun]:
        selection = self._selection
        for lines in self.lines(start, selection.max_member_size):
            count = len(lines.data)
            keys = selection.row_keys(self._url, range(first, first := first + count))
            table = self._table(lines, keys, lines.data)
            for row, line in enumerate(lines.data):
                if line is None or len(line) > selection.max_member_size:
                    limit = selection.max_member_size
                    table.lose(row, None, f"its line is over max_member_size={limit:,}. Raise that if it is real.")
                elif selection.key_column or NAMES_ITS_KEY in line:
                    name_row(table, row, line, selection.key_column)
            yield from SampleRun(table, lines.ends).cut_after_errors()

    def _table(self, lines: Lines, keys: list[bytes], cells: list[Any]) -> Table:
        layouts = np.full(len(keys), self._layout)
        return Table(layouts, objects(keys), lines.offsets[:, None], lines.sizes[:, None], objects(cells)[:, None])

    def mark(self, table: Table, row: int) -> int | None:
        """Its key may tell no more than its place."""
        return zlib.crc32(table.data[row, 0]) if type(table.layouts[row]) is Layout else None

    def lines(self, start: int, longest: int) -> Iterator[Lines]:
        """A line over the limit is reported at once, and is then passed over without being held."""
        begun: list[bytes] | None = []  # the parts so far of the line that begins at `start`
        for offset, chunk in self._chunks(start):
            whole = BytesIO(chunk).readlines()  # which is several times as fast as splitting
            rest = b"" if chunk.endswith(b"\n") else whole.pop()
            if whole:
                if begun is None:
                    start, whole = offset + len(whole[0]), whole[1:]
                else:
                    whole[0] = b"".join([*begun, whole[0]])
                yield from _filled(start, whole)
                start, begun = offset + len(chunk) - len(rest), []
            if begun is not None:
                begun.append(rest)
                if offset + len(chunk) - start > longest:
                    begun = None
                    yield Lines(np.array([start]), np.array([0]), [None])
        yield from _filled(start, [b"".join(begun or ())])

    def _chunks(self, offset: int) -> Iterator[tuple[int, bytes]]:
        """It takes what is at hand, so that every whole line before any damage is read."""
        while True:
            self._progress()
            self.offset = offset
            data, base = self._buffer.window(offset, 1 if offset else 64)
            if not (chunk := data[offset - base : offset - base + _STEP]):
                return
            if not offset:
                _check_start(chunk)
            yield offset, chunk
            offset += len(chunk)


def _filled(start: int, lines: list[bytes]) -> Iterator[Lines]:
    """Those that are not blank, if there are any."""
    sizes = np.fromiter(map(len, lines), np.int64, len(lines))
    offsets = start + np.cumsum(sizes) - sizes
    if (sizes <= len(BOM_UTF8) + 2).any() or any(map(bytes.isspace, lines)):
        rows = [row for row, line in enumerate(lines) if line.removeprefix(BOM_UTF8).strip()]
        offsets, sizes, lines = offsets[rows], sizes[rows], [lines[row] for row in rows]
    if lines:
        yield Lines(offsets, sizes, lines)


def _check_start(head: bytes) -> None:
    """Other kinds of JSON would be a bad sample on every line."""
    head = head[:64].removeprefix(BOM_UTF8).lstrip()
    if b"\0" in head[:4]:
        raise Damaged(0, f"it looks like UTF-16. {_ADVICE}")
    if head.startswith(b"["):
        raise Damaged(0, f"it starts with a JSON array. {_ADVICE}")
    if head.replace(b"\r", b"").startswith(b"{\n"):
        raise Damaged(0, f"its objects take several lines each. {_ADVICE}")
