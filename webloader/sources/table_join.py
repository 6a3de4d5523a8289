"""Join samples with the rows of tables, whose columns become fields."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..errors import ShardError, raise_if_shortage
from ..storage.access import Access
from ..storage.urls import label
from ..tar.table import Table, encoded, text
from .tables import Record, read_rows

KeyOf = str | Callable[[Record], Any]

_PATIENCE = 1000  # samples without a row, after which the keys are likely to be written differently
_loaded: dict[object, Columns] = {}  # a reader process keeps its tables from one epoch to the next


class TableJoin(NamedTuple):
    urls: tuple[str, ...]
    on: KeyOf
    token: str  # tells one loader's join from another's, since a function cannot be compared

    def load(self, access: Access, progress: Callable[[], None]) -> Columns:
        if self.token not in _loaded:
            _loaded[self.token] = Columns(self, access, progress)
        return _loaded[self.token]

    def forget(self) -> None:
        _loaded.pop(self.token, None)

    def mismatch(self, *, ended: bool) -> str | None:
        """A warning if no sample has had a row. `ended` says that no more will come."""
        columns = _loaded.get(self.token)
        if columns is None or columns.matched or columns.asked < (1 if ended else _PATIENCE):
            return None
        return (
            f"None of the first {columns.asked:,} samples has a row in {label(self.urls[0])}. Their keys are like "
            f"{text(columns.last_asked)!r}, and its keys are like {[*map(text, columns.keys[:2])]}. "
            "If they should match, pass a function that gives the key as on=."
        )


class Columns:
    def __init__(self, join: TableJoin, access: Access, progress: Callable[[], None]) -> None:
        self._files, keys = [], []
        self._key_column = join.on if isinstance(join.on, str) else None
        for url in join.urls:
            try:
                self._files.append(rows := read_rows(url, access, progress))
                keys.append(np.array(list(_keys(rows.scan(self._key_column), join.on, progress)), "S"))
            except Exception as error:
                raise_if_shortage(error)
                raise ShardError(label(url), f"it cannot be joined: {error}") from error
        every, self._starts = np.concatenate(keys), np.cumsum([0, *map(len, keys)])
        self._rows = np.argsort(every, kind="stable")
        self.keys = every[self._rows]
        for place in np.flatnonzero(self.keys[1:] == self.keys[:-1])[:1]:
            url = join.urls[self._file_of(self._rows[place + 1])]
            raise ShardError(label(url), f"key {text(self.keys[place])!r} is repeated. Keep one row for each key.")
        self.asked, self.last_asked, self.matched = 0, b"", False

    def joined(self, table: Table) -> Table:
        """Bytes become members, to be decoded as any are. Other values stay what they are, and nulls are absent."""
        members: list[dict[str, bytes]] = [{}] * len(table)
        pickled: list[tuple[str, ...]] = [()] * len(table)
        for row, record in self._records([key or b"" for key in table.keys]):
            values = {name.lower(): v for name, v in record.items() if v is not None and name != self._key_column}
            members[row] = {name: v if isinstance(v, bytes) else pickle.dumps(v) for name, v in values.items()}
            pickled[row] = tuple(name for name, value in values.items() if not isinstance(value, bytes))
            self.matched = True
        return table.extended(members, pickled) if any(members) else table

    def _records(self, wanted: list[bytes]) -> Iterator[tuple[int, Record]]:
        """The row of each key that has one, with that key's place in the list."""
        self.asked, self.last_asked = self.asked + len(wanted), wanted[-1] if wanted else self.last_asked
        if not len(self.keys):
            return
        keys = np.array(wanted, "S")
        places = np.minimum(np.searchsorted(self.keys, keys.astype(self.keys.dtype)), len(self.keys) - 1)
        found = np.flatnonzero(self.keys[places] == keys)
        files = self._file_of(rows := self._rows[places[found]])
        for file in set(files.tolist()):
            records = self._files[file].take((rows[files == file] - self._starts[file]).tolist())
            yield from zip(found[files == file].tolist(), records, strict=True)

    def _file_of(self, rows: Any) -> Any:
        return np.searchsorted(self._starts, rows, "right") - 1


def _keys(records: Iterable[Record], on: KeyOf, progress: Callable[[], None]) -> Iterator[bytes]:
    for number, record in enumerate(records, 1):
        progress()
        if isinstance(on, str) and on not in record:
            raise ValueError(f"row {number} has no key column {on!r}, only {list(record)}. Name one with on=.")
        if not isinstance(key := record[on] if isinstance(on, str) else on(record), str | int):
            raise ValueError(f"a row's key is {key!r:.100} (row {number}). Keys must be text or whole numbers.")
        yield encoded(str(key))
