"""The table that describes a folder's files, as Hugging Face's `imagefolder` and `audiofolder` have it."""

from __future__ import annotations

import json
import os
import unicodedata
from collections.abc import Collection
from pathlib import Path

from ..sources.tables import Record, read_rows
from ..storage.access import Access
from .folder import Files

_NAME_COLUMNS = ("file_name", "filename", "file", "path")


def is_metadata(path: Path) -> bool:
    return path.name.lower() in ("metadata.jsonl", "metadata.csv")


def read_metadata(folder: Path, tables: list[Path], samples: dict[str, Files]) -> tuple[dict[str, bytes], list[str]]:
    """The `json` member of each sample that has a row, by key, and the files that rows name in vain."""
    keys = {_comparable(path): key for key, files in samples.items() for path in files.values()} if tables else {}
    records: dict[str, bytes] = {}
    unused = []
    for table in tables:
        try:
            rows = list(read_rows(str(folder / table), Access(), lambda: None).scan(None))
            column = _name_column(rows, table.parent, keys) if rows else ""
            for row in rows:
                name = _comparable(table.parent / str(row.get(column)))
                if (key := keys.get(name)) is None:
                    unused.append(name)
                elif key in records or "json" in samples[key]:
                    raise ValueError(f"{name} has a second row, or a .json file beside it. Keep one of them")
                else:
                    records[key] = json.dumps(row).encode()
        except ValueError as error:
            raise ValueError(f"{folder / table}: {str(error).rstrip('.')}.") from None
    return records, unused


def _name_column(rows: list[Record], folder: Path, files: Collection[str]) -> str:
    for column in sorted(rows[0], key=lambda name: name.lower() not in _NAME_COLUMNS):
        if any(_comparable(folder / str(row.get(column))) in files for row in rows):
            return column
    raise ValueError(f"none of its columns {list(rows[0])} names the folder's files. Add file_name, or move it away")


def _comparable(path: Path) -> str:
    return unicodedata.normalize("NFC", os.path.normpath(str(path).replace("\\", "/")))
