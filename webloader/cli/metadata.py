"""The table that describes a folder's files, as Hugging Face's `imagefolder` and `audiofolder` have it."""

from __future__ import annotations

import json
import os
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from ..sources.delimited import HEADER
from ..sources.tables import Record, Text, check_readable, read_rows
from ..storage.access import Access
from .folder import Files, field_of

_NAME_COLUMNS = ("file_name", "filename", "file", "path")
_NULLS = ("NaN", "nan", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None")
_VALUE = re.compile(r"-?(0|[1-9]\d{0,17})(\.\d+)?(e[-+]?\d{1,2})?|true|false", re.ASCII | re.IGNORECASE).fullmatch


def is_metadata(path: Path) -> bool:
    return path.name.lower() in ("metadata.jsonl", "metadata.csv", "metadata.tsv", "metadata.parquet")


@dataclass
class Metadata:
    rows: dict[Path, bytes] = field(default_factory=dict)  # as JSON, by the file that each is about
    attached: dict[Path, Files] = field(default_factory=dict)  # the other files that such a row names
    unused: list[str] = field(default_factory=list)  # files that rows name in vain


def read_metadata(folder: Path, tables: list[Path], paths: list[Path]) -> Metadata:
    real, metadata = cache(os.path.realpath), Metadata()

    def comparable(path: Path) -> str:
        return unicodedata.normalize("NFC", os.path.join(real(folder / path.parent), path.name.strip()))

    files = {comparable(path): path for path in paths} if tables else {}

    def file_named(table: Path, cell: Any) -> Path | None:
        may_be_name = isinstance(cell, str) and len(cell) < 4096 and "." in cell[-12:-1] and "\0" not in cell
        return files.get(comparable(table.parent / cell.strip().replace("\\", "/"))) if may_be_name else None

    for table in tables:
        check_readable(str(table))
        try:
            rows = list(read_rows(str(folder / table), Access(), lambda: None).scan(None))
            _add(metadata, rows, table, file_named)
        except ValueError as error:
            raise ValueError(f"{folder / table}: {str(error).rstrip('.')}.") from None
    return metadata


def _add(metadata: Metadata, rows: list[Record], table: Path, file_named: Callable[[Path, Any], Path | None]) -> None:
    columns = sorted({name: None for row in rows for name in row}, key=lambda name: name.lower() not in _NAME_COLUMNS)
    naming = [name for name in columns if any(file_named(table, row.get(name)) for row in rows)]
    if any(file_named(table, name) for name in columns):
        raise ValueError(f"it starts with a row. {HEADER}")
    if not rows:
        raise ValueError("it has no rows. Save it again, or move it away")
    if not naming:
        raise ValueError(
            f"none of its columns {columns[:20]} names the folder's files. {HEADER} Add file_name, or move it away"
        )
    for name in columns:
        _type_column(name, [row for row in rows if row.get(name) is not None and row.get(naming[0])])
    for row in rows:
        own, *others = (file_named(table, row.get(name)) for name in naming)
        if own is None:
            metadata.unused.append(os.path.normpath(table.parent / str(row.get(naming[0]))))
        elif own in metadata.rows:
            raise ValueError(f"{own} has a second row. Keep one of them")
        else:
            metadata.rows[own] = json.dumps(row, default=_as_text).encode()
            named = ((name, path) for name, path in zip(naming[1:], others, strict=True) if path and path != own)
            metadata.attached[own] = {field_of(re.sub(r"_file_name$", "", name), path): path for name, path in named}


def _type_column(name: str, rows: list[Record]) -> None:
    """A column of a CSV file has numbers if all its cells do, apart from those that say that they have none."""
    cells = [row[name] for row in rows if row[name] not in _NULLS]
    if not cells or not all(isinstance(cell, Text) and _VALUE(cell.replace(",", ".", 1)) for cell in cells):
        return
    if doubtful := next((cell for cell in cells if "," in cell), None):
        raise ValueError(
            f"the comma of {doubtful!r} in column {name!r} could mean several things. Write numbers as 1.5"
        )
    for row in rows:
        row[name] = None if row[name] in _NULLS else json.loads(row[name].lower())


def _as_text(value: Any) -> str:
    """For Parquet's dates and decimals."""
    if isinstance(value, bytes):
        raise ValueError("it has a column of bytes, which JSON cannot hold. Leave that out")
    return str(value)
