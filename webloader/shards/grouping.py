"""Group the members of one shard into samples."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ..errors import MissingField, SampleError
from .fields import Selection
from .links import Links
from .sources import FileSource, Source
from .tar import Link, walk

# A member is its bytes or, in a local plain tar, their offset and size.
Members = dict[str, bytes | tuple[int, int]]
# A key, its members or what is wrong with them, their weight in bytes, and an offset from which the
# rest of the shard can be read with nothing lost, if there is one.
Group = tuple[bytes, Members | SampleError, int, int | None]

OVERHEAD = 400  # what Python spends on a sample, so that empty members fill the memory bound too
LATE = -1  # the weight of a group that is no sample, only the straggling part of one

_INLINE = 1024  # up to here a member is cheaper to send than to read again
_KEYS_REMEMBERED = 1 << 17
_CLUTTER = (b"Thumbs.db", b"desktop.ini")
_SORT = "If the shard was packed unsorted, pack it again with `tar --sort=name`"


def text(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")


@dataclass(slots=True)
class _Partial:
    members: Members
    offsets: dict[str, int]  # of every member, selected or not
    weight: int


class Grouper:
    """A sample is complete when the key changes and its required fields are there. Others are held."""

    def __init__(
        self, url: str, source: Source, selection: Selection, max_held: int, progress: Callable[[], None]
    ) -> None:
        self._url, self._source, self._selection = url, source, selection
        self._max_held, self._progress = max_held, progress
        self._required = [(frozenset(field.names), field) for field in selection.required]
        self._fields: dict[bytes, tuple[str, bool]] = {}
        self._links: Links | None = None
        self._held: dict[bytes, _Partial] = {}
        self._held_weight = 0
        self._gone: dict[bytes, bool] = {}  # keys that have left, and whether as a whole sample
        self._gone_earlier: dict[bytes, bool] = {}
        self.offset = 0  # of the member being read

    def groups(self, start: int) -> Iterator[Group]:
        """The hot loop of the reader: what is rare happens in the methods below."""
        source, fields, held, required = self._source, self._fields, self._held, self._required
        limit = self._selection.max_member_size
        inline = _INLINE if source.file else limit
        key: bytes | None = None
        members: Members = {}
        offsets: dict[str, int] = {}
        weight = 0
        gone = False  # whether `key` has left already
        for self.offset, name, offset, size, link in walk(source, start):
            if name is None:
                new_key = None
            else:
                while name[:2] == b"./":
                    name = name[2:]
                base = name.rfind(b"/") + 1
                dot = name.find(b".", base)
                if dot <= base:
                    continue
                new_key = name[:dot]
            if new_key != key:
                if name is not None and (name.endswith(_CLUTTER) or name.find(b"__MACOSX/") >= 0):
                    continue
                if key is not None and not gone:
                    for names, _ in required:
                        if names.isdisjoint(members):
                            yield from self._hold(key, _Partial(members, offsets, weight))
                            break
                    else:
                        self._gone[key] = True
                        yield key, members, weight, None if held else self.offset
                key = new_key
                members, offsets, weight = {}, {}, OVERHEAD
                if len(self._gone) > _KEYS_REMEMBERED:
                    self._gone_earlier, self._gone = self._gone, {}
                gone = key in self._gone or key in self._gone_earlier
                if held and key in held:
                    members, offsets, weight = self._release(key)
            if name is None or key is None:
                yield from self._end_archive()
                continue
            field, wanted = fields.get(name[dot + 1 :]) or self._learn(name[dot + 1 :])
            if not wanted:
                offsets[field] = self.offset
            elif gone:
                yield from self._late(key, field)
            elif link is None and size <= limit and field not in members:
                members[field] = source.read(offset, size) if size <= inline else (offset, size)
                offsets[field] = self.offset
                weight += size
            else:
                found = self._unusual(name, field, size, link, offsets)
                if isinstance(found, str):
                    gone, self._gone[key] = True, False
                    yield key, SampleError(self._url, text(key), field, found), OVERHEAD, None
                else:
                    members[field], offsets[field] = found, self.offset
                    weight += found[1]

    def _learn(self, suffix: bytes) -> tuple[str, bool]:
        if len(self._fields) > 1024:  # names with dots in them make every suffix a new one
            self._fields.clear()
        field = text(suffix).lower()
        self._fields[suffix] = field, self._selection.wants(field)
        return self._fields[suffix]

    def _unusual(
        self, name: bytes, field: str, size: int, link: Link | None, offsets: dict[str, int]
    ) -> tuple[int, int] | str:
        """Where a link's data lies, or why the member is refused."""
        if field in offsets:
            return f"the member occurs twice, at bytes {offsets[field]} and {self.offset}. Remove one."
        limit = self._selection.max_member_size
        if link is not None:
            if self._source.file and self._links is None:
                self._links = Links(FileSource(self._source.file[0], self._progress))
            found = self._links.resolve(name, link) if self._links else None
            if found is None:
                return (
                    f"it is a link to {text(link.target)!r}, and links are followed only within a local "
                    "plain tar. Pack it again with `tar --dereference --hard-dereference`."
                )
            if (size := found[1]) <= limit:
                return found
        return f"its header declares {size:,} bytes, over max_member_size={limit:,}. Raise that if it is real."

    def _late(self, key: bytes, field: str) -> Iterator[Group]:
        if self._gone.get(key, self._gone_earlier.get(key)):
            problem = f"the member at byte {self.offset} comes after its sample has left. {_SORT}."
            yield key, SampleError(self._url, text(key), field, problem), LATE, None
        else:
            yield key, {}, LATE, None  # the sample's loss has been reported

    def _hold(self, key: bytes, partial: _Partial) -> Iterator[Group]:
        self._held[key] = partial
        self._held_weight += _in_memory(partial)
        while self._held_weight > self._max_held:
            yield self._give_up(next(iter(self._held)), f" {_SORT}, or raise max_memory.")

    def _release(self, key: bytes) -> tuple[Members, dict[str, int], int]:
        partial = self._held.pop(key)
        self._held_weight -= _in_memory(partial)
        return partial.members, partial.offsets, partial.weight

    def _give_up(self, key: bytes, advice: str = "") -> Group:
        members, offsets, _ = self._release(key)
        self._gone[key] = False
        field = next(field for names, field in self._required if names.isdisjoint(members))
        problem = field.absent_from(offsets, text(key)) + advice
        return key, MissingField(self._url, text(key), str(field), problem), OVERHEAD, None

    def _end_archive(self) -> Iterator[Group]:
        for key in list(self._held):
            yield self._give_up(key)
        self._gone, self._gone_earlier = {}, {}


def _in_memory(partial: _Partial) -> int:
    return OVERHEAD + sum(len(member) for member in partial.members.values() if isinstance(member, bytes))
