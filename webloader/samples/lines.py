"""A row of JSON Lines travels as one cell. It is parsed only where its fields or its key are needed."""

from __future__ import annotations

import json
from codecs import BOM_UTF8
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import LoaderError
from .fields import KEY, LABELS, LINE, check_column_names
from .table import PARSED, Layout, Table, encoded, objects

NAMES_ITS_KEY = f'"{KEY}"'.encode()  # a line without this need not be parsed for its key

_decode = json.JSONDecoder().decode
_Form = tuple[Layout, list[str], list[int]]  # of a parsed row: its layout, its own fields, and its other cells


def parse(line: bytes) -> dict[str, Any]:
    """Without its nulls."""
    try:
        if type(record := _decode(line.removeprefix(BOM_UTF8).decode())) is not dict:
            raise ValueError(f"it is a {type(record).__name__}")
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
            with suppress(ValueError, LoaderError):
                record = parse(line_of(row))
                if (form := forms.get(kind := (layout, *record))) is None:
                    form = forms[kind] = _form(layout, list(record))
                layouts[row], names, others = form
                rows[row] = [rows[row][column] for column in others] + [record[name] for name in names]
                if not others:
                    continue
        kept.append(row)
    width = max(table.data.shape[1], *map(len, rows))
    data = objects([cell for cells in rows for cell in (*cells, *[None] * (width - len(cells)))]).reshape(-1, width)
    offsets, sizes = np.zeros((2, *data.shape), np.int64)
    result = Table(objects(layouts), table.keys, offsets, sizes, data, table.faulty)
    for row in kept:
        _copy_places(table, result, row)
    return result


def _form(layout: Layout, names: list[str]) -> _Form:
    """A joined field takes the place of the line's own."""
    check_column_names(names)
    others = [column for column, field in enumerate(layout.fields) if field != LINE]
    own = [name for name in names if name.lower() not in (*LABELS, *layout.fields)]
    fields = *(layout.fields[column] for column in others), *map(str.lower, own)
    codings = *(layout.coding(field) for field in fields[: len(others)]), *[PARSED] * len(own)
    return replace(layout, fields=fields, codings=codings), own, others


def _copy_places(table: Table, result: Table, row: int) -> None:
    """The line is always a row's first cell, so its going moves the others by one."""
    gone = int(result.layouts[row] is not table.layouts[row])
    width = table.data.shape[1] - gone
    result.offsets[row, :width], result.sizes[row, :width] = table.offsets[row, gone:], table.sizes[row, gone:]
