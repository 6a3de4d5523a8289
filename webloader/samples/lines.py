"""A row of JSON Lines travels as one cell. It is parsed only where its fields or its key are needed."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from ..errors import LoaderError
from .fields import KEY, LABELS, LINE, check_column_names
from .table import PARSED, Layout, Table, encoded, objects

NAMES_ITS_KEY = f'"{KEY}"'.encode()  # a line without this need not be parsed for its key

_decode = json.JSONDecoder().raw_decode
_SPACE = " \t\r\n\ufeff"
# A parsed row's layout, which of the line's values it has unless it has all, and how many fields were joined to it.
_Form = tuple[Layout, list[str] | None, int]


def parse(line: bytes) -> dict[str, Any]:
    """Without its nulls."""
    try:
        record, end = _decode(text := line.decode().strip(_SPACE))
        if type(record) is not dict or end < len(text):
            raise ValueError(
                f"more follows at column {end + 1}" if end < len(text) else "it is a single value or a list"
            )
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise ValueError(f"its line is no JSON object ({cause}): {line[:60]!r}") from None
    return {name: value for name, value in record.items() if value is not None} if None in record.values() else record


def as_key(value: Any, column: str) -> bytes:
    if isinstance(value, bool) or not isinstance(value, str | int) or value == "":
        raise ValueError(f"its key column {column!r} holds {value!r:.100}. Keys must be text or whole numbers.")
    return encoded(str(value))


def name_row(table: Table, row: int, line: bytes, key_column: str | None) -> None:
    """Give a row the key that its line names. If that cannot be done the row is lost, under the key that it had."""
    try:
        record = {name.lower(): value for name, value in parse(line).items()}
        if key_column or KEY in record:
            table.keys[row] = as_key(record.get(key_column or KEY), key_column or KEY)
    except ValueError as error:
        table.lose(row, None, f"{str(error).rstrip('.')}.")


def has_lines(table: Table) -> bool:
    return any(LINE in getattr(layout, "fields", ()) for layout in set(table.layouts.tolist()))


def unpacked(table: Table, line_of: Callable[[int], bytes]) -> Table:
    """With each line's own fields in its place. A row that cannot be parsed keeps its line, to fail when it is read."""
    forms: dict[tuple[Any, ...], _Form] = {}
    layouts, rows, kept = table.layouts.tolist(), table.data.tolist(), []
    for row, layout in enumerate(layouts):
        if type(layout) is Layout and LINE in layout.fields:
            try:
                record = parse(line_of(row))
                form = forms.get(kind := (layout, *record)) or forms.setdefault(kind, _form(layout, list(record)))
            except (ValueError, LoaderError):
                pass
            else:
                layouts[row], names, joined = form
                own = list(record.values()) if names is None else [record[name] for name in names]
                rows[row] = rows[row][1 : 1 + joined] + own
                if not joined:
                    continue
        kept.append(row)
    width = max(table.data.shape[1], *map(len, rows))
    cells = chain.from_iterable(own + [None] * (width - len(own)) if len(own) < width else own for own in rows)
    data = objects(list(cells)).reshape(-1, width)
    offsets, sizes = np.zeros((2, *data.shape), np.int64)
    for row in kept:
        gone = int(layouts[row] is not table.layouts[row])
        count = table.data.shape[1] - gone
        offsets[row, :count], sizes[row, :count] = table.offsets[row, gone:], table.sizes[row, gone:]
    return Table(objects(layouts), table.keys, offsets, sizes, data, table.faulty)


def _form(layout: Layout, names: list[str]) -> _Form:
    """The line is always a row's first cell. A joined field takes the place of the line's own."""
    check_column_names(names)
    joined, own = layout.fields[1:], [name for name in names if name.lower() not in (*LABELS, *layout.fields)]
    fields, codings = (*joined, *map(str.lower, own)), (*map(layout.coding, joined), *[PARSED] * len(own))
    return replace(layout, fields=fields, codings=codings), None if own == names else own, len(joined)
