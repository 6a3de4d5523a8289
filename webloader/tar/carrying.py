"""Put the members of local shards into a table, for a worker on a machine that does not have those files."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

import numpy as np

from ..storage.access import Unreadable
from ..storage.excerpts import Fetcher
from ..storage.files import File, OpenFiles
from ..storage.urls import scheme
from .fetching import TableFetch
from .table import Table, objects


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
