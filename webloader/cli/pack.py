"""`webloader pack`: from a folder to shuffled shards."""

from __future__ import annotations

import json
import os
import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import click

from ..formats.writer import EncodedMembers, encode
from ..order.seeds import permutation
from ..sources.tables import HEADER, Record, Text, check_readable, read_rows
from ..storage.access import Access
from .classes import class_of, number_classes, read_classes
from .conversion import unzipped
from .destination import LEFT_OUT, RENAMED, Destination, Note, packing_options
from .folder import (
    Files,
    class_samples,
    download_reports,
    empty_folders,
    field_of,
    flat_samples,
    incomplete,
    list_files,
    looks_classified,
    named_after_others,
    renamed,
)
from .output import plain, some

_SPLITS = frozenset("train training val valid validation dev test testing".split())
_PARTS = frozenset("images imgs labels masks annotations captions".split())


@click.command()
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@packing_options
def pack(
    folder: Path,
    pattern: str,
    maxcount: int,
    maxsize: int,
    seed: int,
    given: Path | None,
    no_classes: bool,
    overwrite: bool,
    key: str,
    as_json: bool,
) -> None:
    """Pack a folder into shuffled shards, such as out-%03d.tar.

    FOLDER, which may be a zip, has a subfolder for each class, or files that share a stem (0.jpg, 0.txt). Bytes are
    copied as they are. Beside the shards go a manifest, out.json, and the class names, out.classes.txt.
    """
    destination = Destination(pattern, maxcount, maxsize)
    destination.check_free(overwrite=overwrite)
    if not folder.is_dir():
        folder = unzipped(folder, click.get_current_context().with_resource(destination.scratch()))
    earlier = {path.resolve() for path in destination.earlier}
    found = [path for path in list_files(folder) if not earlier or (folder / path).resolve() not in earlier]
    tables = [path for path in found if is_metadata(path)]
    reports = download_reports(found)
    paths = [path for path in found if path.suffix[1:] and not is_metadata(path) and path not in reports]
    if not paths:
        raise ValueError(f"{folder} holds no files to pack.")
    metadata, attached = read_metadata(folder, tables, paths), named_after_others(paths)
    for path, files in metadata.attached.items():
        attached[path] = files or attached.get(path, {})
    members = {path for files in attached.values() for path in files.values()}
    paths = [path for path in paths if path not in members or path in metadata.rows]
    subfolders = {path.parts[0] for path in paths if len(path.parts) > 1}
    holds_all = bool(tables) and len(subfolders) == 1  # such as images/, which is no class
    by_class = not (no_classes or reports or holds_all) and looks_classified(paths)
    if given and not by_class:
        raise ValueError(
            "--classes numbers subfolders, so it needs a subfolder for each class, no .cls files and no --no-classes. "
            f"Sort the files of {folder} into such folders, or leave it out."
        )
    _warn_of_layout(subfolders, by_class=by_class)
    if by_class:
        samples = class_samples(paths, attached, last_dot=key == "last_dot")
    else:
        samples = flat_samples(paths, attached, metadata.rows, last_dot=key == "last_dot")
    rows = ((key, next(filter(None, map(metadata.rows.get, files.values())), None)) for key, files in samples.items())
    records = {key: row for key, row in rows if row}
    if clash := next((samples[key]["json"] for key in records if "json" in samples[key]), None):
        raise ValueError(
            f"{folder / clash} would be the same member as its sample's row of metadata. Keep one of them."
        )
    listed = set(map(str.strip, read_classes(given))) if given else set()
    class_names = {key: class_of(key, listed) for key in samples} if by_class else {}
    empty = {
        name
        for name in empty_folders(folder)
        if (folder / name).resolve() not in destination.manifest.resolve().parents
    }
    classes = number_classes(set(class_names.values()), given, empty) if by_class else {}
    labels = {key: classes[name] for key, name in class_names.items()}
    destination.fill(_shuffled(folder, samples, records, labels, seed), len(samples), classes)
    left_out = set(found).difference(tables, *(files.values() for files in samples.values()))
    without_row = [min(files.values()) for key, files in samples.items() if tables and key not in records]
    destination.report(
        as_json,
        left_out=Note(LEFT_OUT, left_out),
        incomplete=Note("packed without a file that most samples have", incomplete(samples)),
        renamed=Note(f"given a key that is not their file's name, {RENAMED}", renamed(samples)),
        without_row=Note("packed without a row of metadata", without_row),
        unused_rows=Note("named in the metadata, but not packed", metadata.unused),
    )


def _warn_of_layout(subfolders: set[str], *, by_class: bool) -> None:
    names, listed = {name.lower() for name in subfolders}, some(sorted(subfolders))
    if by_class and names and names <= _SPLITS:
        click.echo(plain(f"warning: {listed} look like splits, but become the classes. Pack each by itself."), err=True)
    elif len(names) > 1 and names <= _PARTS:
        advice = "Only files that lie side by side and share a stem, as 0.jpg and 0.mask.png do, make one sample."
        click.echo(plain(f"warning: the files of {listed} are not paired. {advice}"), err=True)


def _shuffled(
    folder: Path, samples: dict[str, Files], records: dict[str, bytes], labels: dict[str, int], seed: int
) -> Iterator[tuple[str, EncodedMembers]]:
    keys = list(samples)
    for number in permutation(len(keys), ("pack", seed)):
        key = keys[number]
        label = [("cls", b"%d" % labels[key])] if labels else []
        record = [("json", records[key])] if key in records else []
        files = [(field, encode(field, (folder / path).read_bytes())) for field, path in samples[key].items()]
        yield key, label + record + files


# The table that describes a folder's files, as Hugging Face's `imagefolder` and `audiofolder` have it.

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
