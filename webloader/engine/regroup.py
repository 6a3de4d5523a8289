"""Make full batches out of tasks that may be short or long."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ..decode.collate import unstack
from ..decode.recipe import Name
from ..order.state import Place
from ..tar.table import unpack
from .flow import Result


class Group(NamedTuple):
    """The rows of one step: as `batch` if a worker could make it, and otherwise in `rows`."""

    size: int
    batch: Any
    rows: list[Any] | None
    names: Sequence[Name]
    place: Place  # of what comes after it


def regroup(results: Iterable[Result], size: int, consumed: int, *, skip: bool) -> Iterator[Group]:
    rows: list[Any] = []
    names: list[Name] = []
    end = Place()
    for chunk, errors, before, after, _ in results:
        # A task that an error cut short has to be read again after a resume.
        end = Place(before, before.task, chunk.size) if errors and not skip else Place(after, after.task)
        if consumed >= chunk.size:
            consumed -= chunk.size
            continue
        named = unpack(chunk.names) if chunk.names else ()
        if chunk.rows is None and not rows and not consumed:
            yield Group(size, chunk.batch, None, named, end)
            continue
        rows += (unstack(chunk.batch) if chunk.rows is None else chunk.rows)[consumed:]
        names += named[consumed:]
        consumed = 0
        while len(rows) >= size:
            left = len(rows) - size  # all of them from this task
            yield Group(
                size,
                None,
                rows[:size],
                names[:size],
                Place(before, before.task, chunk.size - left) if left else end,
            )
            del rows[:size], names[:size]
    if rows:
        yield Group(len(rows), None, rows, names, end)
