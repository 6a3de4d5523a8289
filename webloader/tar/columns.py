"""Join samples with the rows of a Parquet or JSON Lines table."""

from __future__ import annotations

import importlib.util
import os
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..errors import ShardError, missing_extra, raise_if_shortage
from ..storage.access import Access, Transfer
from ..storage.urls import label, scheme
from .table import Table, encoded, text

SUFFIXES = (".parquet", ".jsonl", ".jsonl.gz", ".ndjson")

_JSON_BLOCK = 1 << 24  # the longest line
_loaded: dict[object, Columns] = {}  # a reader process keeps its tables from one epoch to the next


class TableJoin(NamedTuple):
    urls: tuple[str, ...]
    on: str | Callable[[dict[str, Any]], Any]
    token: str  # tells one loader's join from another's, since a function cannot be compared

    def load(self, access: Access, progress: Callable[[], None]) -> Columns:
        if self.token not in _loaded:
            _loaded[self.token] = Columns(self, access, progress)
        return _loaded[self.token]

    def forget(self) -> None:
        _loaded.pop(self.token, None)


def require_arrow() -> None:
    """Without importing it, since only the reader needs it."""
    if importlib.util.find_spec("pyarrow") is None:
        raise missing_extra("Joining a table", "parquet")


class Columns:
    def __init__(self, join: TableJoin, access: Access, progress: Callable[[], None]) -> None:
        import pyarrow

        tables, keys = [], []
        for url in join.urls:
            try:
                table = _read(url, access, progress)
                keys.append(_keys(table, join.on, progress))
                tables.append(table.drop_columns(join.on) if isinstance(join.on, str) else table)
                self._table = pyarrow.concat_tables(tables, promote_options="permissive")
            except Exception as error:
                raise_if_shortage(error)
                raise ShardError(label(url), f"it cannot be joined: {error}") from error
        self._table = self._table.combine_chunks()  # taking from many chunks would join them every time
        every = np.concatenate(keys)
        self._rows = np.argsort(every, kind="stable")
        self._keys = every[self._rows]
        for place in np.flatnonzero(self._keys[1:] == self._keys[:-1])[:1]:
            url = join.urls[np.searchsorted(np.cumsum(list(map(len, keys))), self._rows[place + 1], "right")]
            raise ShardError(label(url), f"key {text(self._keys[place])!r} is repeated. Keep one row for each key.")

    def joined(self, table: Table) -> Table:
        """Bytes become members, to be decoded as any are. Other values stay what they are, and nulls are absent."""
        if not len(self._keys) or not table:
            return table
        keys = np.array([key or b"" for key in table.keys])
        places = np.minimum(np.searchsorted(self._keys, keys.astype(self._keys.dtype)), len(self._keys) - 1)
        found = np.flatnonzero(self._keys[places] == keys)
        members: list[dict[str, bytes]] = [{}] * len(table)
        pickled: list[tuple[str, ...]] = [()] * len(table)
        for row, values in zip(found, self._table.take(self._rows[places[found]]).to_pylist(), strict=False):
            values = {name.lower(): value for name, value in values.items() if value is not None}
            members[row] = {name: v if isinstance(v, bytes) else pickle.dumps(v) for name, v in values.items()}
            pickled[row] = tuple(name for name, value in values.items() if not isinstance(value, bytes))
        return table.extended(members, pickled)


def _read(url: str, access: Access, progress: Callable[[], None]) -> Any:
    import pyarrow.json
    import pyarrow.parquet

    from ..storage.compression import inflate
    from ..storage.fetch import fetch

    name = label(url).lower()
    if name.endswith(".parquet") and not scheme(url):
        return pyarrow.parquet.ParquetFile(os.path.join(access.folder, url)).read()
    chunks, data = fetch(url, 0, access, Transfer()), bytearray()
    for chunk in inflate(chunks, "gzip") if name.endswith(".gz") else chunks:
        data += chunk
        progress()
    if name.endswith(".parquet"):
        return pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data)).read()

    def parsed(schema: Any) -> Any:
        options = pyarrow.json.ReadOptions(block_size=_JSON_BLOCK), pyarrow.json.ParseOptions(explicit_schema=schema)
        return pyarrow.json.read_json(pyarrow.BufferReader(data), *options)

    table = parsed(None)
    dates = [(column.name, pyarrow.string()) for column in table.schema if pyarrow.types.is_timestamp(column.type)]
    return parsed(pyarrow.schema(dates)) if dates else table  # JSON has no dates, so a text must stay one


def _keys(table: Any, on: str | Callable[[dict[str, Any]], Any], progress: Callable[[], None]) -> np.ndarray:
    if isinstance(on, str) and on not in table.column_names:
        raise ValueError(f"it has no key column {on!r}, only {table.column_names}. Name one with on=.")
    parts = [np.array([], "S1")]
    for batch in table.to_batches(1 << 14):
        progress()
        keys = batch[on].to_pylist() if isinstance(on, str) else list(map(on, batch.to_pylist()))
        if odd := [key for key in keys if not isinstance(key, str | int)]:
            raise ValueError(f"a row's key is {odd[0]!r}. Keys must be text or whole numbers.")
        parts.append(np.array([encoded(str(key)) for key in keys], "S"))
    return np.concatenate(parts)
