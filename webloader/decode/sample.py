"""The sample that users' functions see: a view of one row of a table, decoded as it is read."""

from __future__ import annotations

import pickle
import traceback
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ..errors import LoaderError, SampleError, ShardError, raise_if_shortage
from ..storage.access import Unreadable
from ..storage.files import OpenFiles
from ..tar.fields import KEY, LABELS, SOURCE, URL, is_image
from ..tar.table import Layout, Table, text
from .collate import for_user
from .functions import Chain, through
from .members import Codecs, Decoder

Name = tuple[Layout, bytes]  # a sample's shard and key

_HEADER = 1 << 13  # most images and arrays tell their shape within this


@dataclass(frozen=True, slots=True)
class _Encoded:
    column: int


class Members:
    """Reads and decodes the members of tables."""

    def __init__(self, codecs: Codecs, files: OpenFiles) -> None:
        self.codecs, self.files = codecs, files
        self._decoders: dict[str, Decoder] = {}

    def samples(self, table: Table) -> Iterator[Sample | None]:
        """None for a faulty row."""
        kinds: dict[tuple[str, ...], dict[str, _Encoded]] = {}
        columns = table.layouts, table.keys, table.offsets, table.sizes, table.data
        for row in zip(*[column.tolist() for column in columns], strict=True):
            if type(layout := row[0]) is not Layout:
                yield None
                continue
            if (stored := kinds.get(layout.fields)) is None:
                stored = kinds[layout.fields] = {field: _Encoded(n) for n, field in enumerate(layout.fields)}
            items = {KEY: text(row[1]), URL: layout.url, **stored}
            if layout.source is not None:
                items[SOURCE] = layout.source
            yield Sample(self, row, stored, items)

    def decoder(self, field: str) -> Decoder:
        if field not in self._decoders:
            self._decoders[field] = self.codecs.decoder(field)
        return self._decoders[field]


class Sample(MutableMapping[str, Any]):
    """A mapping from field to value. `__key__`, `__url__` and `__source__` can always be read."""

    __slots__ = "_items", "_members", "_row", "_stored"

    def __init__(self, members: Members, row: Any, stored: Mapping[str, _Encoded], items: dict[str, Any]) -> None:
        self._members, self._row, self._stored, self._items = members, row, stored, items

    def __getitem__(self, field: str) -> Any:
        if field in LABELS and field not in self._items:
            layout, key = name_of(self)
            return {KEY: text(key), URL: layout.url, SOURCE: layout.source}[field]
        value = self._items[field]
        if type(value) is _Encoded:
            decode = pickle.loads if field in self._row[0].pickled else self._members.decoder(field)
            try:
                value = self._items[field] = for_user(decode(_bytes(self, value.column)))
            except Exception as error:
                raise blame(name_of(self), field, error) from error
        return value

    def __setitem__(self, field: str, value: Any) -> None:
        self._items[field] = value
        self._stored = {name: member for name, member in self._stored.items() if name != field}

    def __delitem__(self, field: str) -> None:
        self[field] = self._items[field]
        del self._items[field]

    def __contains__(self, field: object) -> bool:
        return field in self._items

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return f"<sample {self[KEY]!r} of {self[URL]} with {[name for name in self if name not in LABELS]}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def copy(self) -> Sample:
        return Sample(self._members, self._row, self._stored, self._items.copy())

    __copy__ = copy

    def size(self, field: str) -> int:
        """A member's bytes, as stored."""
        size: int = self._row[3][self._stored[field].column]
        return size

    def shape(self, field: str) -> tuple[int, ...]:
        """An image's height and width, or an array's shape, from its header."""
        if field not in self._stored or field in self._row[0].pickled:
            value = self[field]
            if hasattr(value, "getbands"):
                return value.height, value.width
            return tuple(value.shape[: 2 if is_image(field) else None]) if hasattr(value, "shape") else (len(value),)
        column, shape = self._stored[field].column, self._members.codecs.shape
        if self.size(field) > _HEADER and self._row[4][column] is None:
            with suppress(Exception):
                return shape(field, _bytes(self, column, _HEADER))
        try:
            return shape(field, _bytes(self, column))
        except Exception as error:
            raise blame(name_of(self), field, error) from error


def name_of(sample: Sample) -> Name:
    name: Name = sample._row[:2]
    return name


def replaced(sample: Sample, items: Mapping[str, Any], name: Name | None = None) -> Sample:
    """What a function made of a sample, as a sample again."""
    return items if type(items) is Sample else Sample(sample._members, name or name_of(sample), {}, dict(items))


def getter(codecs: Codecs, field: str, chain: Chain) -> Callable[[Sample], Any]:
    """Gives a field's value with `chain` applied. For a member that is still encoded, the two are fused."""
    fused = codecs.decoder(str(field), chain)

    def get(sample: Sample) -> Any:
        member = sample._items.get(field)
        if type(member) is _Encoded and field not in sample._row[0].pickled:
            return fused(_bytes(sample, member.column))
        value = sample[field]
        return None if value is None else through(chain, value)

    return get


def _bytes(sample: Sample, column: int, most: int | None = None) -> bytes:
    layout, _, offsets, sizes, data = sample._row
    if data[column] is not None:
        return bytes(data[column])
    try:
        return sample._members.files.read(layout.file, most or sizes[column], offsets[column])
    except Unreadable as error:
        raise ShardError(layout.url, str(error), offsets[column]) from None


def blame(name: Name, field: str | None, error: Exception, prefix: str = "") -> LoaderError:
    """The error that names the sample. A shortage is not the sample's fault, and is raised instead."""
    raise_if_shortage(error)
    if isinstance(error, SampleError) and error.key == text(name[1]):
        return error
    if isinstance(error, ShardError) and error.url == name[0].url:
        return error
    problem = f"{prefix}{type(error).__name__}: {str(error).rstrip('.')}."
    return SampleError(name[0].url, text(name[1]), field, problem, "".join(traceback.format_exception(error)))
