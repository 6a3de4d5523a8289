"""Where the members of all samples lie. It is a table on disk, so memory does not grow with the data."""

from __future__ import annotations

import hashlib
import sqlite3
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ..errors import SampleError, ShardError
from ..storage.access import Access, Unreadable
from ..storage.urls import ARCHIVE_SUFFIXES, is_archive, label
from ..tar.links import Links
from ..tar.reader import miscount
from ..tar.table import text
from ..tar.walk import Damaged, walk
from ..tar.writer import Members
from .classes import content, main_content
from .destination import LEFT_OUT, RENAMED, Note
from .extents import Extent, ExtentBuffer, Extents
from .members import split_name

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
class _Archive:
    """A shard, one of several tars that were joined into a shard, or a tar within one."""

    url: str
    extent: Extent
    class_name: str | None = None  # of a tar within a tar


class Catalog:
    """Add every shard, perhaps find classes, shuffle, and then take the samples."""

    def __init__(self, extents: Extents, key_rule: str) -> None:
        self._extents, self._key_rule = extents, key_rule
        self._archives: list[_Archive] = []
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
            numbers = self._scan(_Archive(label(url), self._extents.of_shard(url, access)))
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

    def samples(self, classes: dict[str, int]) -> Iterator[tuple[str, Members]]:
        select = "SELECT suffix, offset, size FROM members WHERE archive = ? AND key = ?"
        for new_key, number, key in self._table.execute("SELECT new_key, archive, key FROM samples ORDER BY place"):
            archive = self._archives[number]
            rows = self._table.execute(select, (number, key))
            members = [(text(suffix), self._extents.read(archive.extent.part(*where))) for suffix, *where in rows]
            if classes and archive.class_name is not None:
                members.append(("cls", b"%d" % classes[archive.class_name]))
            yield text(new_key), members

    def _scan(self, archive: _Archive) -> range:
        """Enter the members. Return the numbers of the archives, which are several if tars were joined."""
        first, links = len(self._archives), None
        for start, name, offset, size, link in walk(ExtentBuffer(self._extents, archive.extent)):
            if name is None:
                self._archives.append(archive)
                continue
            if (parts := split_name(name, self._key_rule)) is None:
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
                self._scan(_Archive(url, extent, name[: -len(ending)].rpartition("/")[2]))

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
