"""What `webloader index` does for one shard. Each result is stored at once, so that a later run need not repeat it."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..errors import ShardError
from ..index.format2 import PREFIX_SIZE, decode_head, head_size, section_offsets
from ..index.shards import index_shard
from ..index.store import cache_folder, hashed_name
from ..index.summary import Summary
from ..sources.manifest import name_in
from ..storage.access import CHUNK, Access, Unreadable
from ..storage.drafts import write_whole
from ..storage.excerpts import checksum
from ..storage.fetch import fetch_ahead, identify
from ..storage.files import OpenFiles, probe
from ..storage.urls import label, scheme
from ..tar.fields import Selection
from ..tar.piece import Piece
from ..tar.reader import Cursor, Reading, Shard, ShardReader

_COUNT_VERSION = 1
Identity = tuple[int | None, str]
Progress = Callable[[], None]


def parts_folder(manifest: str) -> str:
    return f"{manifest[: -len('.json')]}.offsets"


@dataclass(frozen=True)
class ShardJob:
    manifest: str
    access: Access
    last_dot: bool

    def __call__(self, url: str, allocate: object, progress: Callable[[int], None]) -> list[Any] | ShardError:
        """Whether it was done before, the number of samples, and its part's summary if it has one."""
        try:
            return self._result(url, identify(url, self.access, partial(progress, 0)), partial(progress, 0))
        except Unreadable as error:
            return ShardError(label(url), str(error))
        except ShardError as error:  # the other shards are still worth doing
            return error

    def _result(self, url: str, identity: Identity, progress: Progress) -> list[Any]:
        raise NotImplementedError

    def _beside_manifest(self, url: str, suffix: str) -> str:
        """The name follows from the shard's own, so any run on any machine finds it."""
        name = label(name_in(self.manifest, url))
        readable = "".join(c if c.isascii() and (c.isalnum() or c in ".-") else "_" for c in name.rpartition("/")[2])
        return f"{parts_folder(self.manifest)}/{hashed_name([name, self.last_dot])[:12]}-{readable[-100:]}{suffix}"

    def _stored(self, place: str, progress: Progress) -> bytes:
        """Empty if it is not there."""
        with suppress(Unreadable):
            return b"".join(fetch_ahead(place, CHUNK, self.access, progress))
        return b""


class IndexJob(ShardJob):
    def _result(self, url: str, identity: Identity, progress: Progress) -> list[Any]:
        place = self._beside_manifest(url, ".index")
        done = _is_current(part := self._stored(place, progress), identity, None if scheme(url) else probe(url))
        if not done:
            part = index_shard(url, identity[1], self.access, progress, last_dot=self.last_dot, portable=True)
        summary = Summary.of(place, part)
        if summary.damage:
            raise ShardError(label(url), *summary.damage)
        if not done:
            write_whole(place, part, self.access)
        return [done, summary.samples, list(summary)]


@dataclass(frozen=True)
class CountJob(ShardJob):
    """Counts go to the cache, or with `shared` beside the manifest, where other machines find them."""

    shared: bool

    def _result(self, url: str, identity: Identity, progress: Progress) -> list[Any]:
        name = hashed_name([label(url) if scheme(url) else os.path.abspath(url), self.last_dot])
        beside, cached = self._beside_manifest(url, ".count"), str(cache_folder(self.access) / "counts-v1" / name)
        expected = {"version": _COUNT_VERSION, "size": identity[0], "stamp": identity[1]}
        for place in [beside] if self.shared else [cached, beside]:
            with suppress(ValueError, TypeError, KeyError, AttributeError):
                record = json.loads(self._stored(place, progress))
                if type(samples := record.pop("samples")) is int and record == expected and identity[1]:
                    return [True, samples, None]
        samples = self._count(url, progress)
        with suppress(*[] if self.shared else [OSError]):
            write_whole(
                beside if self.shared else cached, json.dumps(expected | {"samples": samples}).encode(), self.access
            )
        return [False, samples, None]

    def _count(self, url: str, progress: Progress) -> int:
        with closing(OpenFiles()) as files:
            reading = Reading(self.access, Selection((), sys.maxsize, self.last_dot), files, 0, read_ahead=8 * CHUNK)
            with closing(ShardReader(Shard(url), Piece(0), Cursor(), reading, progress)) as reader:
                while not reader.done:
                    for error in reader.take(4096, sys.maxsize)[0].errors():
                        raise error
                return reader.cursor.samples


def _is_current(part: bytes, identity: Identity, probed: int | None) -> bool:
    """Whether it is whole, and of this very shard. With no time or ETag, that cannot be known."""
    try:
        head = decode_head(part)
    except ValueError:
        return False
    sections = zip(section_offsets(head, head_size(part[:PREFIX_SIZE])), head.sizes, head.checksums, strict=False)
    whole = all(checksum(part[offset : offset + size]) == expected for offset, size, expected in sections)
    is_same = bool(head.stamp) and (head.size, head.stamp) == identity and head.probe in (None, probed)
    return whole and is_same and not head.has_doubtful_points
