"""The sample that users' functions see: a view of one row of a table, decoded as it is read."""

from __future__ import annotations

import hashlib
import json
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping
from contextlib import closing, contextmanager, suppress
from functools import cache, cached_property, partial
from types import TracebackType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..errors import LoaderError, ProgramError, SampleError, ShardError, raise_if_shortage
from ..samples.fields import KEY, LABELS, LINE, SOURCE, URL, check_column_names, is_image
from ..samples.lines import has_lines, parse, unpacked
from ..samples.table import PARSED, Layout, Table, is_member, text
from ..storage.access import Access, NotFound, Unreadable
from ..storage.files import OpenFiles
from .collate import for_user
from .members import Codecs, Decoder
from .recipe import Chain, through

if TYPE_CHECKING:
    from ..samples.fetching import TableFetch
    from ..storage.excerpts import Fetcher

Name = tuple[Layout, bytes]  # a sample's shard and key

_HEADER = 1 << 13  # most images and arrays tell their shape within this
_ENCODED = object()  # in place of a member that has not been read


class _Cells(NamedTuple):
    """A table's columns as flat lists, which are quicker to index."""

    members: Members
    offsets: list[int]
    sizes: list[int]
    data: list[Any]
    width: int
    fetch: TableFetch | None


class Members:
    """Reads and decodes the members of tables."""

    def __init__(self, codecs: Codecs, files: OpenFiles, access: Access, identity: tuple[Any, ...] = (0, 0)) -> None:
        """`identity` is the seed and the epoch."""
        self.codecs, self.files, self._access, self.identity = codecs, files, access, identity
        self._decoders: dict[tuple[str, str], Decoder] = {}
        self._fetch: TableFetch | None = None

    @cached_property
    def fetcher(self) -> Fetcher:
        from ..storage.excerpts import Fetcher  # most workers never need the network's code

        return Fetcher(self._access)

    @contextmanager
    def fetching(self, table: Table, waiting: Callable[[], None]) -> Iterator[TableFetch | None]:
        """Within this, the table's samples fetch what they lack from remote and compressed shards."""
        if not table.needs_fetching:
            yield None
            return
        from ..samples.fetching import TableFetch

        with closing(TableFetch(table, self.fetcher, waiting)) as self._fetch:
            try:
                yield self._fetch
            finally:
                self._fetch = None

    def samples(self, table: Table) -> list[Sample | None]:
        """None for a faulty row."""
        return self._views(self.unpacked(table))

    def unpacked(self, table: Table) -> Table:
        """With its rows of JSON Lines parsed. Each call gives new values, since functions may change them."""
        if not has_lines(table):
            return table
        lines = table.data[:, 0].tolist()
        if set(map(type, lines)) == {bytes}:
            return unpacked(table, lines.__getitem__)
        views: list[Any] = self._views(table)
        return unpacked(table, lambda row: _bytes(views[row], LINE))

    def _views(self, table: Table) -> list[Sample | None]:
        offsets, sizes, data = (column.ravel().tolist() for column in (table.offsets, table.sizes, table.data))
        names, width = zip(table.layouts.tolist(), table.keys.tolist(), strict=True), table.data.shape[1]
        cells = _Cells(self, offsets, sizes, data, width, self._fetch)
        return [Sample(cells, row * width, name) if type(name[0]) is Layout else None for row, name in enumerate(names)]

    def decoder(self, field: str, coding: str = "") -> Decoder:
        if (field, coding) not in self._decoders:
            self._decoders[field, coding] = self.codecs.decoder(field, (), coding)
        return self._decoders[field, coding]


class Sample(MutableMapping[str, Any]):
    """A mapping from field to value. `__key__`, `__url__` and `__source__` can always be read."""

    __slots__ = "_assigned", "_cells", "_first", "_made", "_name"

    def __init__(self, cells: _Cells, first: int, name: Name) -> None:
        self._cells, self._first, self._name = cells, first, name
        self._made: dict[str, Any] | None = None  # most samples are never looked at by a user's function
        self._assigned: Collection[str] = ()

    @property
    def _items(self) -> dict[str, Any]:
        if self._made is None:
            layout, key = self._name
            if LINE in layout.fields:
                self._raise_for_its_line()
            self._made = {KEY: text(key), URL: layout.url, **dict.fromkeys(layout.fields, _ENCODED)}
            if layout.source is not None:
                self._made[SOURCE] = layout.source
        return self._made

    def _raise_for_its_line(self) -> None:
        try:
            check_column_names(parse(_bytes(self, LINE)))
        except ValueError as error:
            raise SampleError(self._name[0].url, text(self._name[1]), None, f"{str(error).rstrip('.')}.") from None

    def __getitem__(self, field: str) -> Any:
        layout, key = self._name
        if field in LABELS and field not in self._items:
            return {KEY: text(key), URL: layout.url, SOURCE: layout.source}[field]
        if self._items[field := self._known_as(field)] is _ENCODED:
            decode = self._cells.members.decoder(field, layout.coding(field))
            try:
                self._items[field] = for_user(decode(_bytes(self, field)))
            except Exception as error:
                raise blame(self._name, field, error) from error
        return self._items[field]

    def __setitem__(self, field: str, value: Any) -> None:
        self._items[field], self._assigned = value, {field, *self._assigned}

    def __delitem__(self, field: str) -> None:
        del self._items[self._known_as(field)]

    def __contains__(self, field: object) -> bool:
        return self._known_as(field) in self._items

    def _known_as(self, field: Any) -> Any:
        """Members are named in lower case, and are found in any case, as they are by `fields`. So are alternatives."""
        if isinstance(field, str) and ";" in field and field not in self._items:
            return next((name for name in map(self._known_as, field.split(";")) if name in self._items), field)
        member = isinstance(field, str) and field not in self._items and field.lower() in self._name[0].fields
        return field.lower() if member else field

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return f"<sample {self[KEY]!r} of {self[URL]} with {[name for name in self if name not in LABELS]}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def copy(self) -> Sample:
        other = Sample(self._cells, self._first, self._name)
        other._made, other._assigned = self._items.copy(), self._assigned
        return other

    __copy__ = copy

    def size(self, field: str) -> int:
        """A member's bytes, as stored."""
        layout, field = self._name[0], self._member(field)
        if layout.coding(field) == PARSED:
            value: Any = _bytes(self, field)
            return len((value if type(value) is str else json.dumps(value)).encode(errors="replace"))
        return self._cells.sizes[self._first + layout.fields.index(field)]

    def seconds(self, field: str) -> float:
        """The length of audio or video, from its header."""
        from .audio import seconds

        field = self._member(field)
        try:
            return seconds(_bytes(self, field))
        except Exception as error:
            raise blame(self._name, field, error) from error

    @property
    def epoch(self) -> int:
        return int(self._cells.members.identity[1])

    @property
    def seed(self) -> int:
        """32 bits that follow from the seed, the epoch, the pass, the shard's name and the key alone."""
        layout, key = self._name
        identity = *self._cells.members.identity, layout.pass_number, layout.url.rpartition("/")[2], key
        return int.from_bytes(hashlib.blake2b(repr(identity).encode(), digest_size=4).digest())

    def _member(self, field: str) -> str:
        for name in field.lower().split(";"):
            if name in self._name[0].fields:
                return name
        if LINE in self._name[0].fields:
            self._raise_for_its_line()
        raise KeyError(field)

    def shape(self, field: str) -> tuple[int, ...]:
        """An image's height and width, or an array's shape, from its header."""
        layout, shape, field = self._name[0], self._cells.members.codecs.shape, self._known_as(field)
        if field not in layout.fields or field in self._assigned or not is_member(layout.coding(field)):
            value = self[field]
            if hasattr(value, "getbands"):
                return value.height, value.width
            return tuple(np.shape(value)[: 2 if is_image(field) else None])
        if self.size(field) > _HEADER:
            with suppress(Exception):
                return shape(field, _bytes(self, field, _HEADER))
        try:
            return shape(field, _bytes(self, field))
        except Exception as error:
            raise blame(self._name, field, error) from error


def name_of(sample: Sample) -> Name:
    return sample._name


def signature(sample: Sample) -> object:
    """Equal for samples that have the same fields."""
    return sample._name[0].fields if sample._made is None else tuple(sample._made)


def replaced(sample: Sample, items: Mapping[str, Any], name: Name | None = None) -> Sample:
    """What a function made of a sample, as a sample again."""
    if type(items) is Sample:
        return items
    other = Sample(sample._cells, sample._first, name or sample._name)
    other._made = other._assigned = dict(items)
    return other


def getter(codecs: Codecs, field: str, chain: Chain) -> Callable[..., Any]:
    """Gives a field's value with `chain` applied. For a member that is still encoded, the two are fused.

    A crop of an image may be given the `room` for its result.
    """
    fused, is_stored = cache(partial(codecs.decoder, str(field), chain)), field not in LABELS

    def get(sample: Sample, *room: np.ndarray) -> Any:
        if is_stored if sample._made is None else sample._made.get(field) is _ENCODED:
            return fused(sample._name[0].coding(field))(_bytes(sample, field), *room)
        value = sample[field]
        return None if value is None else through(chain, value)

    return get


def _bytes(sample: Sample, field: str, most: int | None = None) -> bytes:
    """A cell's, or the value in one that is parsed."""
    (members, offsets, sizes, data, width, fetch), layout = sample._cells, sample._name[0]
    cell = sample._first + (column := layout.fields.index(field))
    if type(stored := data[cell]) is bytes or (layout.codings and layout.codings[column] == PARSED):
        return stored  # type: ignore[no-any-return]
    try:
        if stored is None:
            return members.files.read(layout.file, most or sizes[cell], offsets[cell])  # type: ignore[arg-type]
        if type(stored) is str:
            raise Unreadable(stored)
        return fetch.get(*divmod(cell, width)) if fetch and type(stored) is tuple else bytes(stored)
    except Unreadable as error:
        raise ShardError(layout.url, str(error), None if isinstance(error, NotFound) else offsets[cell]) from None


def blame(name: Name, field: str | None, error: Exception, prefix: str = "") -> LoaderError:
    """The error that names the sample. A shortage is not the sample's fault, and is raised instead."""
    raise_if_shortage(error)
    if isinstance(error, SampleError) and error.key == text(name[1]):
        return error
    if isinstance(error, ShardError) and error.url == name[0].url:
        return error
    problem = f"{prefix}{type(error).__name__}: {str(error).rstrip('.')}."
    if isinstance(error, KeyError) and field is None and name[0].fields:
        problem += f" The sample's members are {', '.join(map(repr, name[0].fields))}."
    if isinstance(error, TypeError) and "ndarray" in problem and ("PIL" in problem or "Unexpected type" in problem):
        problem += ' For torchvision\'s transforms, pass decode="PIL".'
    is_bug = isinstance(error, NameError | ImportError) or type(error).__name__ == "BdbQuit"  # a debugger's quit
    kind = ProgramError if is_bug else SampleError
    error.__traceback__ = _from_first_foreign(error.__traceback__)
    blamed = kind(name[0].url, text(name[1]), field, problem, "".join(traceback.format_exception(error)))
    blamed.__cause__ = error
    return blamed


def _from_first_foreign(frames: TracebackType | None) -> TracebackType | None:
    """Without the frames of ours that lead to a user's function or a library."""
    while frames and frames.tb_next and frames.tb_frame.f_globals.get("__name__", "").startswith("webloader."):
        frames = frames.tb_next
    return frames
