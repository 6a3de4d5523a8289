"""Where the members of all samples lie. It is a table on disk, so memory does not grow with the data."""

from __future__ import annotations

import hashlib
import os
import sqlite3
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..errors import SampleError, ShardError
from ..formats.reader import Cursor, Reading, miscount, open_buffer
from ..formats.tar_headers import Links, walk
from ..formats.walker import Damaged
from ..formats.writer import EncodedMembers
from ..samples.fields import Selection, split_name
from ..samples.table import text
from ..storage.access import ARCHIVE_SUFFIXES, CHUNK, Access, Unreadable, is_archive, label
from ..storage.compression import MAGIC_SIZE, detect, inflate
from ..storage.files import Buffer, File, FileBuffer, OpenFiles
from .classes import content, main_content
from .destination import LEFT_OUT, RENAMED, Note

# A sample is the members of one archive that have one key. `field` is in lower case, and `suffix` as it is stored.
_TABLES = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE members (
        archive, key, field, suffix, offset, size, content, is_tar, PRIMARY KEY (archive, key, field)
    ) WITHOUT ROWID;
    CREATE TABLE samples (new_key PRIMARY KEY, archive, key, place) WITHOUT ROWID;
"""
_SAMPLES = "SELECT DISTINCT archive, key FROM members ORDER BY archive, key"
_REPEATS = """
    SELECT archive, key, 1 + row_number() OVER (PARTITION BY key ORDER BY archive)
    FROM (SELECT archive, key FROM members EXCEPT SELECT archive, key FROM samples)
"""
_CONTENTS = "SELECT key, suffix, max(content) FROM members WHERE archive = ? GROUP BY key"
_LONE_TARS = """
    SELECT key, suffix, offset, size FROM members
    WHERE archive = ?1 AND key IN (SELECT key FROM members WHERE archive = ?1 GROUP BY key HAVING min(is_tar))
    ORDER BY offset
"""


@dataclass(frozen=True)
class InputTar:
    """A shard, one of several tars that were joined into a shard, or a tar within one."""

    url: str
    extent: Extent
    class_name: str | None = None  # of a tar within a tar


class Catalog:
    """Add every shard, perhaps find classes, shuffle, and then take the samples."""

    def __init__(self, extents: Extents, key_rule: str) -> None:
        self._extents, self._key_rule = extents, key_rule
        self._archives: list[InputTar] = []
        self._outer: list[int] = []  # the archives that are tars of tars
        self._table = sqlite3.connect("")  # a temporary file without a name, and a small cache
        self._table.executescript(_TABLES)
        self.left_out = Note(LEFT_OUT)
        self.renamed = Note(f"given a new key, since an earlier shard has theirs, {RENAMED}")

    def close(self) -> None:
        self._table.close()

    def add(self, url: str, count: int | None, access: Access) -> None:
        """`count` is how many samples a manifest says that the shard has."""
        with _blaming(label(url)):
            numbers = self._scan(InputTar(label(url), self._extents.of_shard(url, access)))
        found = sum(self._value("SELECT count(DISTINCT key) FROM members WHERE archive = ?", n) for n in numbers)
        if count not in (None, found):
            raise miscount(label(url), count, found, last_dot=self._key_rule == "last_dot")
        for number in numbers:
            self._unpack(number)

    def find_classes(self) -> set[str]:
        """Take inner tars for classes unless samples have their own, and leave out side files as `pack` does."""
        inner = {n: name for n, archive in enumerate(self._archives) if (name := archive.class_name) is not None}
        if not inner or self._value("SELECT count(*) FROM members WHERE field = 'cls'"):
            return set()
        least = main_content(Counter(row[-1] for n in inner for row in self._table.execute(_CONTENTS, (n,))))
        for number in *self._outer, *inner:
            for key, suffix, level in self._table.execute(_CONTENTS, (number,)).fetchall():
                if number not in inner or level < least:
                    self._remove(number, key)
                    self.left_out.add(f"{self._archives[number].url}/{text(key)}.{text(suffix)}")
        return set(inner.values())

    def shuffle(self, seed: int) -> int:
        """Give each sample a key of its own and a random place. Return how many there are."""

        def enter(new_key: bytes, number: int, key: bytes) -> bool:
            place = hashlib.blake2b(b"%d %d %s" % (seed, number, key), digest_size=12).digest()
            insert = "INSERT OR IGNORE INTO samples VALUES (?, ?, ?, ?)"
            return self._table.execute(insert, (new_key, number, key, place)).rowcount == 1

        for number, key in self._table.execute(_SAMPLES):
            enter(key, number, key)
        # Repeats come second, so that none takes the key of a sample that could have kept it.
        for number, key, copy in self._table.execute(_REPEATS):
            while not enter(new_key := b"%s~%d" % (key, copy), number, key):
                copy += 1
            self.renamed.add(text(new_key))
        return self._value("SELECT count(*) FROM samples")

    def samples(self, classes: dict[str, int]) -> Iterator[tuple[str, EncodedMembers]]:
        select = "SELECT suffix, offset, size FROM members WHERE archive = ? AND key = ?"
        for new_key, number, key in self._table.execute("SELECT new_key, archive, key FROM samples ORDER BY place"):
            archive = self._archives[number]
            rows = self._table.execute(select, (number, key))
            members = [(text(suffix), self._extents.read(archive.extent.part(*where))) for suffix, *where in rows]
            if classes and archive.class_name is not None:
                members.append(("cls", b"%d" % classes[archive.class_name]))
            yield text(new_key), members

    def _scan(self, archive: InputTar) -> range:
        """Enter the members. Return the numbers of the archives, which are several if tars were joined."""
        first, links = len(self._archives), None
        for start, name, offset, size, link in walk(ExtentBuffer(self._extents, archive.extent)):
            if name is None:
                self._archives.append(archive)
                continue
            if (parts := key_and_field(name, self._key_rule)) is None:
                continue
            key, suffix = parts
            if not suffix:
                self.left_out.add(f"{archive.url}/{text(key)}")
                continue
            field = suffix.decode("utf-8", "backslashreplace").lower()
            if link:
                links = links or Links(ExtentBuffer(self._extents, archive.extent))
                if (target := links.resolve(name, link, start)) is None:
                    problem = f"it is a link to {text(link.target)!r}, which the tar does not hold."
                    raise SampleError(archive.url, text(key), field, f"{problem} Pack it with `tar --dereference`.")
                offset, size = target
            row = len(self._archives), key, field, suffix, offset, size, int(content(field)), is_archive(f".{field}")
            if not self._table.execute("INSERT OR IGNORE INTO members VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row).rowcount:
                problem = f"the member occurs a second time at byte {start}. Remove one."
                raise SampleError(archive.url, text(key), field, problem)
        return range(first, len(self._archives))

    def _unpack(self, number: int) -> None:
        """If an archive is mostly tars, enter their members instead. A tar with other fields beside it is data."""
        tars = self._table.execute(_LONE_TARS, (number,)).fetchall()
        total = self._value("SELECT total(size) FROM members WHERE archive = ?", number)
        if 2 * sum(size for *_, size in tars) <= total:
            return
        self._outer.append(number)
        outer = self._archives[number]
        for key, suffix, offset, size in tars:
            self._remove(number, key)
            name = f"{text(key)}.{text(suffix)}"
            url, ending = f"{outer.url}/{name}", next(filter(name.lower().endswith, ARCHIVE_SUFFIXES))
            with _blaming(url):
                extent = self._extents.inflated(outer.extent.part(offset, size))
                self._scan(InputTar(url, extent, name[: -len(ending)].rpartition("/")[2]))

    def _remove(self, number: int, key: bytes) -> None:
        self._table.execute("DELETE FROM members WHERE archive = ? AND key = ?", (number, key))

    def _value(self, query: str, *values: object) -> int:
        return int(self._table.execute(query, values).fetchone()[0])


@contextmanager
def _blaming(url: str) -> Iterator[None]:
    try:
        yield
    except Unreadable as error:
        raise ShardError(url, str(error), error.offset if isinstance(error, Damaged) else None) from None


# Read any part of any shard: of a local plain tar in place, and of the others from a scratch copy.

_HEADER_READ = 1 << 14  # holds the headers of many small members, and wastes little on a large one


class Extent(NamedTuple):
    file: File | None  # None is the scratch file
    offset: int
    size: int

    def part(self, offset: int, size: int) -> Extent:
        return Extent(self.file, self.offset + offset, max(min(size, self.size - offset), 0))


class Extents:
    def __init__(self, folder: Path) -> None:
        # It has no name, so not even a kill leaves it behind.
        self._scratch = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._files = OpenFiles()
        self._files.limit = 1  # however many shards there are

    def of_shard(self, url: str, access: Access) -> Extent:
        with open_shard(url, access) as source:
            return (
                Extent(source.file, 0, source.file.size)
                if isinstance(source, FileBuffer)
                else self._copy(_chunks(source))
            )

    def inflated(self, extent: Extent) -> Extent:
        kind = detect(self.read(extent.part(0, MAGIC_SIZE)))
        return self._copy(inflate(_chunks(ExtentBuffer(self, extent)), kind)) if kind else extent

    def read(self, extent: Extent) -> bytes:
        if extent.file is None:
            self._scratch.seek(extent.offset)
            return self._scratch.read(extent.size)
        self._files.check_again()
        try:
            return self._files.read(extent.file, extent.size, extent.offset)
        except Unreadable as error:
            raise ShardError(extent.file.path, str(error)) from None

    def close(self) -> None:
        self._scratch.close()
        self._files.close()

    def _copy(self, chunks: Iterable[bytes]) -> Extent:
        start = end = self._scratch.seek(0, os.SEEK_END)
        for chunk in chunks:  # which may come from this very file
            self._scratch.seek(end)
            end += self._scratch.write(chunk)
        return Extent(None, start, end - start)


class ExtentBuffer(Buffer):
    """An archive that lies in an extent."""

    def __init__(self, extents: Extents, extent: Extent) -> None:
        super().__init__(0)
        self._extents, self._extent = extents, extent

    def _load(self, offset: int, need: int) -> bytes:
        return self._extents.read(self._extent.part(offset, max(need, _HEADER_READ)))

    def close(self) -> None:
        pass


def _chunks(source: Buffer) -> Iterator[bytes]:
    offset = 0
    while chunk := source.read(offset, CHUNK):
        yield chunk
        offset += len(chunk)


# Shards member by member, for the commands that cannot count on a sample's members being adjacent.

_READ_AHEAD = 8 * CHUNK


@contextmanager
def open_shard(url: str, access: Access) -> Iterator[Buffer]:
    with closing(OpenFiles()) as files:
        reading = Reading(access, Selection(None, 0), files, 0, _READ_AHEAD)
        with closing(open_buffer(url, Cursor(), reading, lambda: None)) as buffer:
            yield buffer


def key_and_field(name: bytes, key_rule: str) -> tuple[bytes, bytes] | None:
    """A member's key and its field, which is empty if it has no extension. None is clutter."""
    bare = b"." not in name.rpartition(b"/")[2]
    key, suffix = split_name(name + b"." * bare, key_rule == "last_dot")
    return None if key is None else (key, suffix[1:])
