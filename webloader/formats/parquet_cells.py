"""From Arrow's columns to a table's cells."""

from __future__ import annotations

import json
import pickle
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ..samples.fields import is_image
from ..samples.table import MEMBERS, PICKLED, PROBLEM, TEXT, Layout, Table, objects

_USUAL_EXTENSIONS = {"Image": "image", "Audio": "wav", "Video": "mp4"}
_SIGNATURES = {b"\xff\xd8\xff": "jpg", b"\x89PN": "png", b"fLa": "flac", b"Ogg": "ogg", b"ID3": "mp3"}
_ONLY_A_PATH = "it holds only the path {!r}. Embed the files as docs/datasets.md shows, or `webloader pack` them"


class Cells(NamedTuple):
    """One column's. Where a row has none, its data is None."""

    data: Sequence[bytes | None]
    coding: str | Sequence[str]  # for all, or for each


def features_of(schema: pa.Schema) -> dict[str, Any]:
    """What Hugging Face's `datasets` says of each column, if it wrote the file."""
    try:
        return dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    except (TypeError, LookupError, ValueError):
        return {}


def media_kind(kind: pa.DataType, feature: Any) -> str | None:
    """Image, Audio or Video if a column holds such files or lists of them. It is empty if the kind is unknown."""
    if _is_list(kind):
        kind, feature = kind.value_type, _inner(feature)
    if not pa.types.is_struct(kind) or {field.name for field in kind} != {"bytes", "path"}:
        return None
    return _type_of(feature) if _type_of(feature) in _USUAL_EXTENSIONS else ""


def cells_of(array: pa.Array, feature: Any) -> Cells:
    if isinstance(array.type, pa.ExtensionType):  # one of `datasets`, if that happens to be imported
        array = array.storage
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    kind, types = array.type, pa.types
    if types.is_string(kind) or types.is_large_string(kind):
        if _type_of(feature) != "Json":
            return Cells(_binary(array.view(pa.binary() if types.is_string(kind) else pa.large_binary())), TEXT)
    elif types.is_binary(kind) or types.is_large_binary(kind) or types.is_fixed_size_binary(kind):
        return Cells(_binary(array), "")
    elif (media := media_kind(kind, feature)) is not None:
        return _lists_of_members(array, media) if _is_list(kind) else _members(array, media)
    elif _is_list(kind) and (types.is_integer(kind.value_type) or types.is_floating(kind.value_type)):
        return _vectors(array)
    values = array.to_pylist()
    if _needs_restoring(feature):
        values = [_restored(value, feature) for value in values]
    if types.is_binary_view(kind):
        return Cells(values, "")
    return Cells([None if value is None else pickle.dumps(value, 5) for value in values], PICKLED)


def table_of(url: str, source: str | None, keys: Sequence[bytes], columns: Mapping[str, Cells]) -> Table:
    """A null is an absent field."""
    count, names = len(keys), list(columns)
    data, sizes = np.empty((count, len(names)), object), np.zeros((count, len(names)), np.int64)
    layouts = np.empty(count, object)
    stored = [objects(cells.data) for cells in columns.values()]
    for codings, rows in _rows_by_codings(list(columns.values()), count).items():
        present = [column for column, coding in enumerate(codings) if coding is not None]
        own = tuple(codings[column] for column in present)
        layouts[rows] = Layout(url, None, tuple(names[column] for column in present), source, own)
        for place, column in enumerate(present):
            data[rows, place] = cells = stored[column][rows]
            sizes[rows, place] = np.fromiter(map(len, cells.tolist()), np.int64, len(cells))
    return Table(layouts, objects(keys), np.zeros_like(sizes), sizes, data)


def _rows_by_codings(columns: list[Cells], count: int) -> Mapping[tuple[Any, ...], Any]:
    if all(isinstance(coding, str) and None not in data for data, coding in columns):
        return {tuple(coding for _, coding in columns): slice(None)}
    rows, each = defaultdict(list), []
    for data, coding in columns:
        codings = [coding] * count if isinstance(coding, str) else coding
        each.append([None if cell is None else own for cell, own in zip(data, codings, strict=True)])
    for row, own in enumerate(zip(*each, strict=True)):
        rows[own].append(row)
    return rows


def _binary(array: pa.Array) -> list[Any]:
    """Slicing the buffer is several times as fast as Arrow's own ways, which also import pandas."""
    if array.null_count or pa.types.is_fixed_size_binary(array.type):
        return list(array.to_pylist())
    return _slices(array.buffers()[2], _bounds(array))


def _bounds(array: pa.Array) -> np.ndarray:
    """Where each of its byte strings or lists begins, and where the last ends."""
    width = np.int32 if pa.types.is_binary(array.type) or pa.types.is_list(array.type) else np.int64
    return np.frombuffer(array.buffers()[1], width)[array.offset :][: len(array) + 1].astype(np.int64)


def _slices(data: pa.Buffer | None, bounds: np.ndarray) -> list[Any]:
    edges, view = bounds.tolist(), memoryview(data or b"")
    return [view[start:stop].tobytes() for start, stop in pairwise(edges)]


def _vectors(array: pa.Array) -> Cells:
    """One that holds a null stays a list."""
    kind = array.type.value_type
    letter = "f" if pa.types.is_floating(kind) else "i" if pa.types.is_signed_integer(kind) else "u"
    dtype, values = np.dtype(f"<{letter}{kind.byte_width}"), array.values
    if array.null_count or values.null_count or pa.types.is_fixed_size_list(array.type):
        rows = array.to_pylist()
        codings = [PICKLED if row and None in row else dtype.str for row in rows]
        data = [
            None if row is None else pickle.dumps(row, 5) if coding == PICKLED else np.array(row, dtype).tobytes()
            for row, coding in zip(rows, codings, strict=True)
        ]
        return Cells(data, codings)
    return Cells(_slices(values.buffers()[1], (_bounds(array) + values.offset) * dtype.itemsize), dtype.str)


def _members(array: pa.Array, media: str) -> Cells:
    parts = dict(zip((field.name for field in array.type), array.flatten(), strict=True))
    data = _binary(parts["bytes"]) if pa.types.is_binary(parts["bytes"].type) else parts["bytes"].to_pylist()
    members = [_member(*pair, media) for pair in zip(data, parts["path"].to_pylist(), strict=True)]
    return Cells([data for _, data in members], [coding for coding, _ in members])


def _lists_of_members(array: pa.Array, media: str) -> Cells:
    def pickled(files: list[Any]) -> bytes:
        return pickle.dumps([_member(own["bytes"], own["path"], media) if own else ("", None) for own in files], 5)

    return Cells([None if files is None else pickled(files) for files in array.to_pylist()], MEMBERS)


def _member(data: bytes | None, path: str | None, media: str) -> tuple[str, bytes | None]:
    """Its coding and its bytes. A path is never followed."""
    if data is None:
        return PROBLEM, None if path is None else _ONLY_A_PATH.format(path.partition("?")[0]).encode()
    _, dot, extension = (path or "").rpartition(".")
    if not (dot and extension.isalnum()):
        extension = _SIGNATURES.get(data[:3]) or _USUAL_EXTENSIONS.get(media, "")
    if media == "Image" and not is_image(extension.lower()):
        extension = "image"
    return extension and f".{extension.lower()}", data


def _is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def _type_of(feature: Any) -> str:
    return str(feature.get("_type", "")) if isinstance(feature, dict) else ""


def _inner(feature: Any) -> Any:
    """Of a list."""
    return (
        feature[0] if isinstance(feature, list) and feature else feature.get("feature") if _type_of(feature) else None
    )


def _needs_restoring(feature: Any) -> bool:
    described = json.dumps(feature)
    return '"_type": "Json"' in described or '"_type": "Array' in described


def _restored(value: Any, feature: Any) -> Any:
    """`datasets` stores values of mixed types as JSON text, and arrays of several axes as nested lists."""
    if isinstance(value, str) and _type_of(feature) == "Json":
        return json.loads(value)
    if isinstance(value, list):
        if _type_of(feature).startswith("Array"):
            return np.array(value, feature["dtype"])
        return [_restored(item, _inner(feature)) for item in value]
    if isinstance(value, dict) and isinstance(feature, dict):
        return {name: _restored(item, feature.get(name)) for name, item in value.items()}
    return value
