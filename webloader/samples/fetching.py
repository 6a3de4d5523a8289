"""Fill in the members that a table only points to, since their shards are remote or compressed."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import SampleError, ShardError
from ..storage.access import NotFound, Unreadable, scheme
from ..storage.excerpts import Fetch, Fetcher
from ..storage.files import File, OpenFiles
from .fields import LINE
from .table import Layout, Table, objects, text


class TableFetch:
    """Cells are numbered row by row."""

    def __init__(self, table: Table, fetcher: Fetcher, waiting: Callable[[], None]) -> None:
        self._table, self._fetcher, self._waiting = table, fetcher, waiting
        self._fetches: list[tuple[Fetch, list[int]]] = []
        self._started: dict[int, tuple[Fetch, int]] = {}

    def start(self, column: int | None = None, *, rows: int | None = None, ahead: bool = False) -> None:
        """Begin on one column or on all, in the first `rows` or in all. Of a compressed sample all comes anyway."""
        table, width = self._table, self._table.data.shape[1]
        files = [layout.file if type(layout) is Layout else None for layout in table.layouts.tolist()]
        columns = (np.ravel(values[:rows]).tolist() for values in (table.offsets, table.sizes, table.data))
        cells, wanted = [], []
        for cell, (offset, size, where) in enumerate(zip(*columns, strict=True)):
            archive = files[cell // width]
            if type(where) is not tuple or not archive or cell in self._started:
                continue
            if column is None or cell % width == column or where[2]:
                cells.append(cell)
                wanted.append((archive, (offset, size, *where)))
        if cells:
            fetch = Fetch(self._fetcher, wanted, ahead=ahead)
            self._fetches.append((fetch, cells))
            self._started.update((cell, (fetch, number)) for number, cell in enumerate(cells))

    def get(self, row: int, column: int) -> bytes:
        """Raises `Unreadable`. The rest of its column is fetched meanwhile, since it is likely to be wanted next."""
        if (cell := row * self._table.data.shape[1] + column) not in self._started:
            self.start(column)
        fetch, number = self._started[cell]
        if isinstance(data := fetch.get(number, self._waiting), Unreadable):
            raise data
        self._table.data[row, column] = data
        return data

    @property
    def unfinished(self) -> int:
        """How many requests."""
        return sum(fetch.unfinished for fetch, _ in self._fetches)

    def finish(self) -> dict[int, Unreadable]:
        """Wait for all that was begun. Return the cells that failed, which still only point."""
        failures: dict[int, Any] = {}
        for fetch, cells in self._fetches:
            results = fetch.all(self._waiting)
            if set(map(type, results)) != {bytes}:
                failures |= {
                    cell: error for cell, error in zip(cells, results, strict=True) if type(error) is not bytes
                }
                results = [data for data in results if type(data) is bytes]
                cells = [cell for cell in cells if cell not in failures]
            self._table.data.flat[cells] = objects(results)
        return failures

    def finish_or_lose(self, *, raise_on_error: bool) -> Table:
        """The table, in which each sample that cannot be had is a faulty row."""
        table = self._table
        for cell, error in self.finish().items():
            row, column = divmod(cell, table.data.shape[1])
            lose(table, row, column, error, raise_on_error=raise_on_error)
        return table

    def close(self) -> None:
        for fetch, _ in self._fetches:
            fetch.close()


def lose(table: Table, row: int, column: int | None, cause: Unreadable, *, raise_on_error: bool) -> None:
    """The shard is to blame, but a loss is listed under its key."""
    if type(layout := table.layouts[row]) is not Layout:
        return
    field, offset = (None, None) if column is None else (layout.fields[column], int(table.offsets[row, column]))
    if isinstance(cause, NotFound):
        table.layouts[row] = ShardError(layout.url, str(cause))
    elif raise_on_error:
        table.layouts[row] = ShardError(layout.url, str(cause), offset)
    else:
        table.layouts[row] = SampleError(
            layout.url, text(table.keys[row]), None if field == LINE else field, str(cause)
        )
    table.faulty = True


# Put the members of local shards into a table, for a worker on a machine that does not have those files.


def with_local_members(table: Table, files: OpenFiles, fetcher: Fetcher, progress: Callable[[], None]) -> Table:
    """A member that cannot be read is the text of its problem, which the worker raises if it wants that member."""
    layouts = table.layouts.tolist()
    local = {
        own: replace(own, file=None) for own in set(layouts) if (file := getattr(own, "file", None)) and _is_local(file)
    }
    rows = np.flatnonzero([layout in local for layout in layouts])
    own, data = table[rows], table.data.copy()
    for row, (layout, _, cells) in enumerate(own.rows()):
        progress()
        for column, (offset, size, member) in enumerate(cells[: len(layout.fields)]):
            if member is None:
                try:
                    own.data[row, column] = files.read(layout.file, size, offset)
                except Unreadable as error:
                    own.data[row, column] = str(error)
    if own.needs_fetching:
        with closing(TableFetch(own, fetcher, progress)) as fetch:
            fetch.start(ahead=True)
            for cell, failure in fetch.finish().items():
                own.data.flat[cell] = str(failure)
    data[rows] = own.data
    return replace(table, layouts=objects([local.get(layout, layout) for layout in layouts]), data=data)


def _is_local(file: tuple[str, ...]) -> bool:
    return isinstance(file, File) or scheme(file[0]) in ("", "pipe")
