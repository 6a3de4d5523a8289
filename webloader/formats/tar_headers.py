"""Walk the headers of a tar archive.

`tarfile` is many times slower, and takes a damaged header or a missing end for the archive's end.
"""

from __future__ import annotations

import bisect
import posixpath
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from zlib_ng.zlib_ng import adler32

from ..storage.access import Unreadable
from ..storage.files import Buffer
from .walker import Damaged

BLOCK = 512
MAX_NAME = 4096
MAX_EXTENSIONS = 1 << 20  # bytes of PAX and GNU headers before one member
MAX_OFFSET = 1 << 60

_FIELDS = struct.Struct("100s24x12s12x8sB188xB166x")  # name, size, checksum, type, the prefix's first byte
_ZEROS = bytes(BLOCK)
_END_MARK = 2 * BLOCK
# An archive is padded with zeros to a whole number of records, whose size `tar --blocking-factor` sets.
_RECORD = 20 * BLOCK
_ANY_RECORD = 1 << 20  # up to here every size is believed, and above it only powers of two
_LARGEST_RECORD = 1 << 24
_ADLER_BASE = 65521
_EXTENSIONS = frozenset(b"xXgLK")
_REGULAR = frozenset(b"0\x007")
_WITHOUT_DATA = frozenset(b"123456")
_HARD_LINK, _SYMBOLIC_LINK, _LONG_NAME, _LONG_LINK, _GLOBAL = b"12LKg"
_UNSUPPORTED = frozenset(b"SM")
_OCTAL = re.compile(rb" *([0-7]*) *(?:\0|$)").match
_ZIP = b"PK\3\4"
_AGAIN = "Copy or write the shard again."
_JOIN = "If it is one part of a split tar, join the parts first: `cat NAME.tar.* > NAME.tar`."
_SPARSE = "it holds a sparse or multi-volume member. Pack it again without --sparse or --multi-volume."


class Link(NamedTuple):
    target: bytes
    symbolic: bool


# Where its headers start, its name, where its data starts, the data's size, and the link that it is.
# The end of an archive has no name, and its data starts where the next archive does, if one follows.
Member = tuple[int, bytes | None, int, int, Link | None]


class MissingEnd(Damaged):
    """The data stops where a header would start. Every member so far is whole, but others may be lost."""


def walk(source: Buffer, offset: int = 0, archive: int | None = 0) -> Iterator[Member]:
    """Yield the files and links from `offset` on. The caller may read a member before taking the next.

    `archive` is where the archive at that offset starts, if that is known.
    """
    start = entry = offset
    previous = b""  # the last member's header
    buffer, base = b"", offset
    extended: dict[bytes, bytes] = {}
    unpack = _FIELDS.unpack
    while True:
        header = buffer[offset - base : offset - base + BLOCK]
        if len(header) < BLOCK:
            behind = offset > entry  # the byte before tells a missing end mark from a cut member
            buffer, base = source.window(offset - behind, BLOCK + behind)
            header = buffer[offset - base : offset - base + BLOCK]
            if len(header) < BLOCK:
                raise _cut_short(offset, header, between_members=base + len(buffer) == offset == start)
        name, size_field, checksum, kind, has_prefix = unpack(header)
        # The low half of Adler-32 is the sum of the bytes, computed far faster than sum() can.
        if adler32(header) & 0xFFFF != _expected_adler(checksum) and not _has_signed_checksum(header):
            if header != _ZEROS or offset != start:
                raise _bad_header(offset, header, first=not (entry or previous))
            following = _next_archive(source, offset, archive, previous)
            yield offset, None, following or offset, 0, None
            if following is None:
                return
            archive = start = offset = following
            continue
        size = _number(size_field)
        if size < 0:
            raise Damaged(offset, f"a header's size is not a usable number. {_AGAIN}")
        offset += BLOCK
        if kind in _EXTENSIONS:
            if offset + size - start > MAX_EXTENSIONS:
                problem = f"over {MAX_EXTENSIONS:,} bytes of extended headers, which is a fixed limit."
                raise Damaged(start, f"{problem} Pack it again without --xattrs.")
            data = source.read(offset, size)
            if len(data) == size and (kind in (_LONG_NAME, _LONG_LINK) or _has_useful_record(data)):
                extended.update(_extension(kind, data, start))
            offset += (size + 511) & -BLOCK
            if kind == _GLOBAL and not extended:
                start = offset
            continue
        name = name.partition(b"\0")[0]
        if has_prefix and header[257:263] == b"ustar\0":
            name = header[345:500].partition(b"\0")[0] + b"/" + name
        if extended:
            name, size = _apply(extended, name, size, start)
        if kind in _REGULAR:
            yield start, name, offset, size, None
        elif kind in _WITHOUT_DATA:
            size = 0
            if kind in (_HARD_LINK, _SYMBOLIC_LINK):
                target = extended.get(b"linkpath") or header[157:257].partition(b"\0")[0]
                yield start, name, offset, 0, Link(target, kind == _SYMBOLIC_LINK)
        elif kind in _UNSUPPORTED:
            raise Damaged(start, _SPARSE)
        elif kind not in b"DVN":  # GNU's own bookkeeping aside, POSIX takes an unknown type for a file
            yield start, name, offset, size, None
        if extended:
            extended = {}
        previous = header
        start = offset = offset + ((size + 511) & -BLOCK)


def _has_useful_record(records: bytes) -> bool:
    """Most PAX headers hold only a time, and need not be parsed."""
    return records.find(b"path=") >= 0 or records.find(b"size=") >= 0 or records.find(b"sparse") >= 0


@lru_cache(4096)
def _number(field: bytes) -> int:
    """An octal or base-256 field, or -1."""
    if field[0] == 0x80:
        value = int.from_bytes(field[1:])
        return value if value < MAX_OFFSET else -1
    match = _OCTAL(field)
    return int(match[1] or b"0", 8) if match else -1


@lru_cache(4096)
def _expected_adler(checksum: bytes) -> int:
    stored = _number(checksum)
    # The stored sum counts its own field as eight spaces, and Adler-32 starts from one.
    return (stored - 8 * 32 + sum(checksum) + 1) % _ADLER_BASE if stored > 0 else -1


def _has_signed_checksum(header: bytes) -> bool:
    """Some old programs summed signed bytes, which differs for names that are not ASCII."""
    return 0 < _number(header[148:156]) == 8 * 32 + sum(struct.unpack("148b8x356b", header))


def _extension(kind: int, data: bytes, start: int) -> dict[bytes, bytes]:
    if kind in (_LONG_NAME, _LONG_LINK):
        return {b"path" if kind == _LONG_NAME else b"linkpath": data.partition(b"\0")[0]}
    records, at = {}, 0
    while at < len(data) and data[at]:
        digits, space, _ = data[at : at + 12].partition(b" ")
        end = at + int(digits) if space and digits.isdigit() else at
        key, equals, value = data[at + len(digits) + 1 : end].partition(b"=")
        if not equals or end > len(data) or not value.endswith(b"\n"):
            raise Damaged(start, f"a PAX header is malformed. {_AGAIN}")
        records[key], at = value[:-1], end
    return {} if kind == _GLOBAL else records


def _apply(extended: dict[bytes, bytes], name: bytes, size: int, start: int) -> tuple[bytes, int]:
    if any(key.startswith(b"GNU.sparse.") for key in extended):
        raise Damaged(start, _SPARSE)
    name = extended.get(b"path") or name
    if max(len(name), len(extended.get(b"linkpath", b""))) > MAX_NAME:
        raise Damaged(start, f"a name is longer than {MAX_NAME} bytes, which is a fixed limit. Shorten it.")
    if declared := extended.get(b"size"):
        digits = declared.lstrip(b"0") or b"0"
        if not digits.isdigit() or len(digits) > 20 or int(digits) >= MAX_OFFSET:
            raise Damaged(start, f"a PAX header's size is not a usable number. {_AGAIN}")
        size = int(digits)
    return name, size


def _next_archive(source: Buffer, end: int, archive: int | None, header: bytes) -> int | None:
    """Pass the zeros that end an archive. Return where the next starts, if tars were joined.

    Zeros are also what a torn write or an unfinished download leaves, so they must look like padding.
    """
    offset = end + BLOCK
    while (block := source.read(offset, BLOCK)) == _ZEROS and offset - end <= _LARGEST_RECORD + _END_MARK:
        offset += BLOCK
    padding, last = offset - end - _END_MARK, not block.strip(b"\0")
    if last and padding < _RECORD:
        return None
    if padding == 0:
        return offset
    if padding > 0 and not (last and block):
        any_record = end != archive and not _written_by_tarfile(header)
        if _fills_a_record(padding, offset, archive, any_record=any_record):
            return None if last else offset
    problem = f"there are zeros where members should be, as after an unfinished download. {_AGAIN}"
    raise Damaged(end, problem if end else f"{problem} {_JOIN}")


def _written_by_tarfile(header: bytes) -> bool:
    """Python writes most shards and has no blocking factor. It shows in a POSIX header without device numbers."""
    return header[257:263] == b"ustar\0" and not header[329]


def _fills_a_record(padding: int, stop: int, archive: int | None, *, any_record: bool) -> bool:
    """Whether an archive that stops at `stop` is a whole number of records that are each longer than `padding`."""
    length = stop - (archive or 0)
    if any_record and padding < _ANY_RECORD:
        records = range(padding + BLOCK, _ANY_RECORD + 1, BLOCK)
        return archive is None or any(length % record == 0 for record in records)
    record = _RECORD if padding < _RECORD else 1 << padding.bit_length()
    return length % record == 0 and record <= (_LARGEST_RECORD if any_record else _ANY_RECORD)


def _cut_short(offset: int, rest: bytes, *, between_members: bool) -> Damaged:
    if offset == 0 and not rest:
        return Damaged(0, f"the file is empty. {_AGAIN}")
    if offset == 0 and (b"\0" not in rest[:100] or rest.startswith(_ZIP)):
        return _bad_header(0, rest, first=True)
    kind = MissingEnd if between_members else Damaged
    return kind(offset, f"the shard is cut short: a header or the end mark should be here. {_AGAIN} {_JOIN}")


def _bad_header(offset: int, header: bytes, *, first: bool) -> Damaged:
    if offset or header[257:262] == b"ustar":
        problem = f"a header's checksum is wrong. {_AGAIN}"
        return Damaged(offset, f"{problem} {_JOIN}" if first else problem)
    if header.startswith(_ZIP):
        remedy = "It is a zip: run `webloader pack` on it."
    elif header.startswith((b"PAR1", b'{"')):
        remedy = "Parquet and JSON Lines are known by their names: end it in .parquet or .jsonl."
    elif header.startswith(b"version https://git-lfs"):
        remedy = "It is a Git LFS pointer: run `git lfs pull`."
    else:
        remedy = f"Check what was downloaded or named. {_JOIN}"
    return Damaged(0, f"not a tar archive: it starts with {header[:48]!r}. {remedy}")


# Resolve hard and symbolic links inside a local plain tar, never on the host.

_MAX_HOPS = 40


class Links:
    """Indexes the whole archive, which is why it is built only when a selected link turns up."""

    def __init__(self, source: Buffer) -> None:
        self._archives: list[dict[bytes, Link | tuple[int, int]]] = [{}]  # joined tars may reuse names
        self._ends: list[int] = []
        # Damage is reported by the main walk when it gets there.
        with suppress(Unreadable):
            for _, name, offset, size, link in walk(source):
                if name is None:
                    self._archives.append({})
                    self._ends.append(offset)
                else:
                    self._archives[-1].setdefault(posixpath.normpath(name), link or (offset, size))

    def resolve(self, name: bytes, link: Link, offset: int) -> tuple[int, int] | None:
        """The offset and size of the data that the link at `offset` stands for."""
        members = self._archives[bisect.bisect(self._ends, offset)]
        for _ in range(_MAX_HOPS):
            folder = posixpath.dirname(name) if link.symbolic else b""
            name = posixpath.normpath(posixpath.join(folder, link.target))
            found = members.get(name)
            if not isinstance(found, Link):
                return found
            link = found
        return None
