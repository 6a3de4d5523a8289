"""Group the members of one shard into samples."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from itertools import repeat
from typing import Any

from ..errors import MissingField, SampleError
from ..storage.buffers import Buffer
from ..storage.files import FileBuffer
from .bulk import Stretch, find_stretch
from .fields import Selection
from .links import Links
from .table import Layout, Member, Sample, text
from .walk import Link, walk

# A sample or what is wrong with it, its weight in bytes, and an offset from which the rest of the
# shard can be read with nothing lost, if there is one. None is part of a loss already reported.
Group = tuple[Sample | SampleError | None, int, int | None]

OVERHEAD = 400  # what Python spends on a sample, so that empty members fill the memory bound too
LATE = -1  # the weight of a group that is no sample, only the straggling part of one

_INLINE = 1024  # up to here a member is cheaper to send than to read again
_KEYS_REMEMBERED = 1 << 17
_WORTH_BULK = 12  # samples; for fewer, NumPy's fixed costs exceed the loop's
_CLUTTER = (b"Thumbs.db", b"desktop.ini")
_SORT = "If the shard was packed unsorted, pack it again with `tar --sort=name`"


class NeedsHistory(Exception):
    """An incomplete sample may be the straggling part of one that left before the walk began."""


@dataclass(slots=True)
class _Partial:
    members: dict[str, Member]
    offsets: dict[str, int]  # of every member, selected or not
    weight: int = OVERHEAD

    @property
    def in_memory(self) -> int:
        return OVERHEAD + sum(len(member) for member in self.members.values() if isinstance(member, bytes))


class Grouper:
    """A sample is complete when the key changes and its required fields are there. Others are held."""

    def __init__(
        self, url: str, source: Buffer, selection: Selection, max_held: int, progress: Callable[[], None]
    ) -> None:
        self._url, self._source, self._selection = url, source, selection
        self._max_held, self._progress = max_held, progress
        self._required = [(frozenset(field.names), field) for field in selection.required]
        self._inline = _INLINE if source.file else selection.max_member_size
        self._fields: dict[bytes, tuple[str, bool]] = {}
        self._layouts: dict[tuple[str, ...], Layout] = {}
        self._links: Links | None = None
        self._held: dict[bytes, _Partial] = {}
        self._held_weight = 0
        self._gone: dict[bytes, bool] = {}  # keys that have left, and whether as a whole sample
        self._gone_earlier: dict[bytes, bool] = {}
        self._from_the_middle = False
        self.offset = 0  # of the member being read

    def groups(self, start: int) -> Iterator[Group]:
        self._from_the_middle = start > 0
        rest = 0  # samples to take singly before bulk is tried again
        while found := (yield from self._singly(start, rest)):
            start, suffixes = found
            buffer, base = self._source.window(start, 0)
            stretch = find_stretch(buffer, start - base, suffixes)
            groups = stretch and self._in_bulk(stretch, buffer, base, suffixes)
            rest = 0 if stretch and groups and len(stretch.keys) >= _WORTH_BULK else 2 * rest + _WORTH_BULK
            del buffer
            if stretch and groups:
                self._source.passed(start := base + int(stretch.ends[-1]))
                yield from groups

    def _singly(self, start: int, least: int) -> Generator[Group, None, tuple[int, list[bytes]] | None]:
        """Go member by member. After `least` samples, stop where the buffer may hold more like the last."""
        source, held, limit = self._source, self._held, self._selection.max_member_size
        key: bytes | None = None
        sample, gone = _Partial({}, {}), False
        suffixes: list[bytes] = []
        for self.offset, name, offset, size, link in walk(source, start):
            new_key, suffix = (None, b"") if name is None else _split(name)
            if name is not None and new_key is None:
                continue
            if new_key != key:
                if key is not None and not gone:
                    if self._lacking(sample):
                        yield from self._hold(key, sample)
                    else:
                        self._gone[key] = True
                        whole = self._layout(tuple(sample.members)), key, tuple(sample.members.values())
                        yield whole, sample.weight, None if held else self.offset
                        least -= 1
                        room = source.buffered(self.offset) >= _WORTH_BULK * (self.offset - start)
                        if least < 0 and room and not held and len(suffixes) == len(sample.offsets):
                            return self.offset, suffixes
                key, start, suffixes = new_key, self.offset, []
                if len(self._gone) > _KEYS_REMEMBERED:
                    self._gone_earlier, self._gone = self._gone, {}
                gone = key in self._gone or key in self._gone_earlier
                sample = self._release(key) if key and key in held else _Partial({}, {})
            if name is None or key is None:
                yield from self._end_archive()
                continue
            suffixes.append(suffix)
            field, wanted = self._fields.get(suffix) or self._learn(suffix)
            if wanted and gone:
                yield self._late(key, field)
            elif wanted:
                if link or size > limit or field in sample.members:
                    found = self._unusual(name, field, size, link, sample)
                    if isinstance(found, str):
                        gone, self._gone[key] = True, False
                        yield SampleError(self._url, text(key), field, found), OVERHEAD, None
                        continue
                    offset, size = found
                sample.members[field] = (size, offset) if link or size > self._inline else source.read(offset, size)
                sample.weight += size
            sample.offsets[field] = self.offset
        return None

    def _in_bulk(self, stretch: Stretch, buffer: bytes, base: int, suffixes: list[bytes]) -> Iterator[Group] | None:
        keys = stretch.keys
        fields = [self._learn(suffix) for suffix in suffixes]
        columns = [column for column, (_, wanted) in enumerate(fields) if wanted]
        sizes = stretch.sizes[:, columns]
        if not (self._gone.keys().isdisjoint(keys) and self._gone_earlier.keys().isdisjoint(keys)):
            return None
        if sizes.max(initial=0) > self._selection.max_member_size:
            return None
        members: list[Any] = []
        for lengths, offsets in zip(sizes.T, stretch.offsets.T[columns], strict=True):
            if lengths.max() <= self._inline:
                members.append(
                    [buffer[a:b] for a, b in zip(offsets.tolist(), (offsets + lengths).tolist(), strict=True)]
                )
            else:
                members.append(zip(lengths.tolist(), (offsets + base).tolist(), strict=True))
        self._gone.update(zip(keys, repeat(True)))
        layout = self._layout(tuple(fields[column][0] for column in columns))
        samples = zip(repeat(layout), keys, zip(*members, strict=True) if members else repeat(()))
        return zip(samples, (sizes.sum(1) + OVERHEAD).tolist(), (stretch.ends + base).tolist(), strict=True)

    def _lacking(self, sample: _Partial) -> Any:
        """The first required field that a sample lacks, if any."""
        for names, field in self._required:
            if names.isdisjoint(sample.members):
                return field
        return None

    def _layout(self, fields: tuple[str, ...]) -> Layout:
        if fields not in self._layouts:
            self._layouts[fields] = Layout(self._url, self._source.file, fields)
        return self._layouts[fields]

    def _learn(self, suffix: bytes) -> tuple[str, bool]:
        if len(self._fields) > 1024:  # names with dots in them make every suffix a new one
            self._fields.clear()
            self._layouts.clear()
        field = text(suffix[1:]).lower()
        self._fields[suffix] = field, self._selection.wants(field)
        return self._fields[suffix]

    def _unusual(
        self, name: bytes, field: str, size: int, link: Link | None, sample: _Partial
    ) -> tuple[int, int] | str:
        """Where a link's data lies, or why the member is refused."""
        if field in sample.offsets:
            return f"the member occurs twice, at bytes {sample.offsets[field]} and {self.offset}. Remove one."
        limit = self._selection.max_member_size
        if link is not None:
            if self._source.file and self._links is None:
                self._links = Links(FileBuffer(self._source.file[0], self._progress))
            found = self._links.resolve(name, link, self.offset) if self._links else None
            if found is None:
                return (
                    f"it is a link to {text(link.target)!r}, and links are followed only within a local "
                    "plain tar. Pack it again with `tar --dereference --hard-dereference`."
                )
            if (size := found[1]) <= limit:
                return found
        return f"its header declares {size:,} bytes, over max_member_size={limit:,}. Raise that if it is real."

    def _late(self, key: bytes, field: str) -> Group:
        if not self._gone.get(key, self._gone_earlier.get(key)):
            return None, LATE, None
        problem = f"the member at byte {self.offset} comes after its sample has left. {_SORT}."
        return SampleError(self._url, text(key), field, problem), LATE, None

    def _hold(self, key: bytes, sample: _Partial) -> Iterator[Group]:
        if self._from_the_middle:
            raise NeedsHistory
        self._held[key] = sample
        self._held_weight += sample.in_memory
        while self._held_weight > self._max_held:
            yield self._give_up(next(iter(self._held)), f" {_SORT}, or raise max_memory.")

    def _release(self, key: bytes) -> _Partial:
        self._held_weight -= self._held[key].in_memory
        return self._held.pop(key)

    def _give_up(self, key: bytes, advice: str = "") -> Group:
        sample = self._release(key)
        self._gone[key] = False
        field = self._lacking(sample)
        problem = field.absent_from(sample.offsets, text(key)) + advice
        return MissingField(self._url, text(key), str(field), problem), OVERHEAD, None

    def _end_archive(self) -> Iterator[Group]:
        for key in list(self._held):
            yield self._give_up(key)
        self._gone, self._gone_earlier, self._from_the_middle = {}, {}, False


def _split(name: bytes) -> tuple[bytes | None, bytes]:
    """A member's key and its suffix, dot included. The key is None if the member is part of no sample."""
    while name[:2] == b"./":
        name = name[2:]
    base = name.rfind(b"/") + 1
    dot = name.find(b".", base)
    if dot <= base or name[base:] in _CLUTTER or (base and b"__MACOSX/" in name):
        return None, b""
    return name[:dot], name[dot:]
