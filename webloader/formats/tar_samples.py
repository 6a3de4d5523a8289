"""Group the members of one shard into samples."""

from __future__ import annotations

import sys
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass

import numpy as np

from .. import kernels
from ..errors import MissingField, SampleError
from ..samples.fields import Field, Selection, split_name
from ..samples.table import EMPTY, OVERHEAD, Cell, Layout, Row, Table, objects, text
from ..storage.access import Unreadable
from ..storage.files import Buffer, FileBuffer
from .tar_headers import Link, Links, Member, MissingEnd, walk
from .walker import SampleRun, Walker

_KEYS_REMEMBERED = 1 << 17
_PROOF_OF_SORTING = 3  # samples in a row whose members are adjacent; it decides the order
_MOST_KINDS = 8  # of samples that the kernel knows, each by its members' suffixes
_MOST_ROWS, _MOST_BYTES = 32, 1 << 20  # that are gathered singly before they are passed on
_SORT = "If the shard was packed unsorted, pack it again with `tar --sort=name`"


class NeedsHistory(Exception):
    """An incomplete sample may be the straggling part of one that left before the walk began."""


@dataclass(slots=True)
class _Partial:
    members: dict[str, Cell]
    offsets: dict[str, int]  # of every member's header, selected or not

    @property
    def in_memory(self) -> int:
        return OVERHEAD + sum(size for _, size, data in self.members.values() if data is not None)


class Grouper(Walker):
    """A sample is complete when the key changes and its required fields are there. Others are held."""

    def __init__(
        self, url: str, buffer: Buffer, selection: Selection, max_held: int, progress: Callable[[], None]
    ) -> None:
        self._url, self._buffer, self._selection = url, buffer, selection
        self._max_held, self._progress = max_held, progress
        self._file = buffer.file if isinstance(buffer, FileBuffer) else None
        self._inline = selection.inline if self._file else selection.max_member_size
        self._fields: dict[bytes, tuple[str, bool]] = {}
        self._layouts: dict[tuple[str, ...], Layout] = {}
        self._lacks: dict[tuple[str, ...], Field | None] = {}
        self._kinds: dict[tuple[tuple[bytes, bool], ...], Layout] = {}
        self._archive: int | None = None  # where it starts, if the walk has passed there
        self._links: Links | None = None
        self._held: dict[bytes, _Partial] = {}
        self._held_bytes = 0
        self._gone: dict[bytes, bool] = {}  # keys that have left, and whether as a whole sample
        self._gone_earlier: dict[bytes, bool] = {}
        self._whole_in_a_row = 0
        self._from_the_middle = False
        self._rows: list[Row] = []
        self._ends: list[int | None] = []
        self._gathered = 0  # bytes read for those rows

    def runs(self, start: int, first: int = 0) -> Iterator[SampleRun]:
        self._from_the_middle, self._archive = start > 0, None if start else 0
        try:
            run = yield from self._singly(start)
            while run:
                start = self.offset = run.ends[-1] or 0
                yield from self._flush()
                yield run
                run = self._by_kernel(start) or (yield from self._singly(start))
        except (Unreadable, NeedsHistory):
            yield from self._flush()
            raise
        yield from self._flush()

    def _singly(self, start: int) -> Generator[SampleRun, None, SampleRun | None]:
        """Go member by member, to the end or until the kernel can take a run of samples."""
        held, selection = self._held, self._selection
        key: bytes | None = None
        sample, gone = _Partial({}, {}), False
        suffixes: list[bytes] = []
        for header, name, offset, size, link in self._walk(start):
            self.offset = header
            new_key, suffix = (None, b"") if name is None else split_name(name, selection.last_dot)
            if name is not None and new_key is None:
                continue
            if new_key != key:
                if key is not None and not gone:
                    if selection.scattered or self._lacking(sample):
                        yield from self._hold(key, sample)
                    else:
                        self._whole_in_a_row += 1
                        if held and self._whole_in_a_row == _PROOF_OF_SORTING:
                            yield from self._let_go_without_wildcard()
                        yield from self._leave(key, sample, None if held or name is None else self.offset)
                        if kernels.instructions and name and not held:
                            self._learn_kind(suffixes, sample)
                            if run := self._by_kernel(self.offset):
                                return run
                key, suffixes = new_key, []
                self._forget_old_keys()
                gone = key in self._gone or key in self._gone_earlier
                if key and key in held:
                    sample, self._whole_in_a_row = self._release(key), -1
                else:
                    sample = _Partial({}, {})
            if name is None or key is None:
                self._archive = offset
                yield from self._end_archive()
                continue
            suffixes.append(suffix)
            field, wanted = self._fields.get(suffix) or self._learn(suffix)
            if wanted and gone:
                yield from self._late(key, field)
            elif wanted:
                if link or size > selection.max_member_size or field in sample.members:
                    found = self._unusual(name, field, size, link, sample)
                    if isinstance(found, str):
                        gone = True
                        yield from self._lose(key, SampleError(self._url, text(key), field, found))
                        continue
                    offset, size = found
                inline = not link and size <= self._inline
                sample.members[field] = offset, size, self._member(offset, size) if inline else None
            sample.offsets[field] = self.offset
            self._gathered += size if size <= self._inline else 0
        return None

    def _member(self, offset: int, size: int) -> bytes:
        return self._buffer.read(offset, size)

    def _walk(self, start: int) -> Iterator[Member]:
        try:
            yield from walk(self._buffer, start, self._archive)
        except MissingEnd as error:
            if self._selection.keep_last_sample:  # as if the end mark were there, which lets the last sample leave
                yield error.offset, None, error.offset, 0, None
            raise

    def _learn_kind(self, suffixes: list[bytes], sample: _Partial) -> None:
        """Any sample with the same suffixes as this complete one is complete too."""
        fields = [self._fields.get(suffix) or self._learn(suffix) for suffix in suffixes]
        if [field for field, _ in fields] != list(sample.offsets):  # it came in parts, or has a member twice
            return
        kind = tuple((suffix, wanted) for suffix, (_, wanted) in zip(suffixes, fields, strict=True))
        if kind not in self._kinds:
            if len(self._kinds) == _MOST_KINDS:
                del self._kinds[next(iter(self._kinds))]
            self._kinds[kind] = self._layout(tuple(sample.members))

    def _by_kernel(self, start: int) -> SampleRun | None:
        """The samples from here on that are of known kinds, as far as they are at hand."""
        if not self._kinds:
            return None
        descriptor, memory, base, stop = self._buffer.at_hand(start)
        limits = min(self._inline, sys.maxsize), min(self._selection.max_member_size, sys.maxsize)
        found = kernels.native.walk_samples(descriptor, memory, base, start, stop, tuple(self._kinds), *limits)
        if found is None:
            return None
        keys, data, *numbers = found
        kinds, ends, offsets, sizes = (np.frombuffer(column, np.int64).copy() for column in numbers)
        shape, layouts = (len(keys), len(data) // len(keys)), objects(list(self._kinds.values()))[kinds]
        table = Table(
            layouts, objects(keys), offsets.reshape(shape), sizes.reshape(shape), objects(data).reshape(shape)
        )
        if not (count := self._note_new_keys(keys)):
            return None
        self._whole_in_a_row += count
        self._buffer.passed(int(ends[count - 1]))
        return SampleRun(table if count == len(keys) else table[:count], ends[:count].tolist())

    def _note_new_keys(self, keys: list[bytes]) -> int:
        """Note that these have left, up to the first that had left before. Return how many that is."""
        self._forget_old_keys()
        new = dict.fromkeys(keys, True)
        if len(new) < len(keys) or any(not gone.keys().isdisjoint(keys) for gone in (self._gone, self._gone_earlier)):
            new = {}
            for key in keys:
                if key in new or key in self._gone or key in self._gone_earlier:
                    break
                new[key] = True
        self._gone.update(new)
        return len(new)

    def _forget_old_keys(self) -> None:
        if len(self._gone) > _KEYS_REMEMBERED:
            self._gone_earlier, self._gone = self._gone, {}

    def _leave(self, key: bytes, sample: _Partial, end: int | None) -> Iterator[SampleRun]:
        self._gone[key] = True
        self._rows.append((self._layout(tuple(sample.members)), key, tuple(sample.members.values())))
        self._ends.append(end)
        return self._flush() if len(self._rows) >= _MOST_ROWS or self._gathered >= _MOST_BYTES else iter(())

    def _lose(self, key: bytes, error: SampleError) -> Iterator[SampleRun]:
        self._gone[key] = False
        yield from self._flush()
        yield SampleRun(Table.of([(error, key, ())]), [None])

    def _late(self, key: bytes, field: str) -> Iterator[SampleRun]:
        problem = f"the member at byte {self.offset} comes after its sample has left. {_SORT}."
        news = self._gone.get(key, self._gone_earlier.get(key))
        yield from self._flush()
        yield SampleRun(
            Table.of([(SampleError(self._url, text(key), field, problem), None, ())]) if news else EMPTY, [], True
        )

    def _flush(self) -> Iterator[SampleRun]:
        runs = [SampleRun(Table.of(self._rows), self._ends)] if self._rows else []
        self._rows, self._ends, self._gathered = [], [], 0
        return iter(runs)

    def _lacking(self, sample: _Partial) -> Field | None:
        """The first required field that a sample lacks, if any."""
        if (present := tuple(sample.members)) not in self._lacks:
            self._lacks[present] = next((field for field in self._selection.required if not field.find(present)), None)
        return self._lacks[present]

    def _layout(self, fields: tuple[str, ...]) -> Layout:
        if fields not in self._layouts:
            self._layouts[fields] = Layout(self._url, self._file, fields, self._selection.source)
        return self._layouts[fields]

    def _learn(self, suffix: bytes) -> tuple[str, bool]:
        if len(self._fields) > 1024:  # names with dots in them make every suffix a new one
            self._fields, self._layouts, self._lacks = {}, {}, {}
        field = text(suffix[1:]).lower()
        self._fields[suffix] = field, self._selection.wants(field)
        return self._fields[suffix]

    def _unusual(
        self, name: bytes, field: str, size: int, link: Link | None, sample: _Partial
    ) -> tuple[int, int] | str:
        """Where a link's data lies, or why the member is refused."""
        if field in sample.offsets:
            return f"the member occurs twice, at bytes {sample.offsets[field]} and {self.offset}. Remove one."
        if link is not None:
            if isinstance(self._buffer, FileBuffer) and self._links is None:
                self._links = Links(FileBuffer(self._buffer.file, self._buffer.files, self._progress))
            found = self._links.resolve(name, link, self.offset) if self._links else None
            if found is None:
                return (
                    f"it is a link to {text(link.target)!r}, and links are followed only within a local "
                    "plain tar. Pack it again with `tar --dereference --hard-dereference`."
                )
            if (size := found[1]) <= self._selection.max_member_size:
                return found
        return self._selection.too_large(size)

    def _hold(self, key: bytes, sample: _Partial) -> Iterator[SampleRun]:
        if self._from_the_middle:
            raise NeedsHistory
        self._held[key] = sample
        self._held_bytes += sample.in_memory
        if self._whole_in_a_row >= _PROOF_OF_SORTING:
            yield from self._let_go_without_wildcard()
        if self._held:
            self._whole_in_a_row = 0
        while self._held_bytes > self._max_held:
            yield from self._let_go(next(iter(self._held)), f" {_SORT}, or raise max_memory.")

    def _let_go_without_wildcard(self) -> Iterator[SampleRun]:
        """Waiting is of little use to a `*` field, whose later members would come after the sample has left."""
        for key, sample in list(self._held.items()) if self._selection.wildcards_fail_early else ():
            if (field := self._lacking(sample)) and field.is_list:
                yield from self._let_go(key)

    def _release(self, key: bytes) -> _Partial:
        self._held_bytes -= self._held[key].in_memory
        return self._held.pop(key)

    def _let_go(self, key: bytes, advice: str = "") -> Iterator[SampleRun]:
        sample = self._release(key)
        if (field := self._lacking(sample)) is None:
            return self._leave(key, sample, None)
        problem = field.absent_from(sample.offsets, text(key)) + advice
        return self._lose(key, MissingField(self._url, text(key), str(field), problem))

    def _end_archive(self) -> Iterator[SampleRun]:
        for key in list(self._held):
            yield from self._let_go(key)
        self._gone, self._gone_earlier, self._from_the_middle = {}, {}, False
