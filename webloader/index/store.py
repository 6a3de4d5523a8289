"""Find a source's index. What local shards lack of it is built in parallel, once for all who share a cache."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ..common import waiting_for
from ..errors import ShardError, raise_if_shortage
from ..legacy.index import converted
from ..storage.access import Access, Unreadable, label, scheme
from ..storage.compression import SeekPoint
from ..storage.drafts import write_whole
from ..storage.excerpts import Fetcher, Mismatch, read_all, read_local
from ..storage.files import Archive, File, file_changed, locked, probe
from ..workers.pool import InlinePool
from ..workers.processes import ProcessPool
from .building import index_shard
from .format import PREFIX_SIZE, Head, Index, Summary, decode_head, decode_page, head_size, section_offsets

log = logging.getLogger("webloader")
T = TypeVar("T")


_WORTH_PROCESSES = 1 << 25  # bytes; less is walked before workers would have started
_PRIVATE = 0o600  # a part holds keys and small members, which others may have no right to
DOUBTFUL = "an earlier release may have misplaced its seek points"
_MISSING = ["No such file or directory. Check the path.", None]


def cache_folder(access: Access) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "webloader")
    return Path(access.folder, access.cache_dir or default)


class IndexStore:
    def __init__(self, access: Access, *, last_dot: bool, processes: int = 0) -> None:
        self._access, self._last_dot, self._processes = access, last_dot, processes
        self._folder = cache_folder(access) / "index-v2"

    def find(
        self, urls: Sequence[str], given: Mapping[str, Summary], known: Index | None, manifest: str | None
    ) -> Index:
        """`given` are a manifest's summaries, which every remote shard must have. `known` is kept if it is current."""
        files = [self._file(url) for url in urls]
        offered = known.summaries if known is not None else [given.get(url) for url in urls]
        found = [summary if self._fits(summary, file) else None for summary, file in zip(offered, files, strict=True)]
        if known is not None and None not in found:
            return known
        found = [own if own and _has_probe_of(own, file) else None for own, file in zip(found, files, strict=True)]
        lacking = {url: file for url, file, summary in zip(urls, files, found, strict=True) if summary is None}
        if stale := [url for url in lacking if url in given]:
            log.warning(
                "The index of %s is stale, as are %d more: its size, time or bytes differ.", stale[0], len(stale) - 1
            )
        made = self._cached_or_built(lacking, manifest)
        return Index(urls, [summary or made[url] for url, summary in zip(urls, found, strict=True)])

    def replacement(self, url: str, damaged: Summary, progress: Callable[[], None]) -> Summary:
        """For a local shard's part that turned out to be damaged."""
        file = self._file(url)
        cached = self._cached(file)
        return cached if cached and cached.place != damaged.place else self.build(url, file, progress)

    def build(self, url: str, file: File | None, progress: Callable[[], None]) -> Summary:
        stamp = str(file.modified) if file else ""
        part = index_shard(url, stamp, self._access, progress, last_dot=self._last_dot, portable=False)
        return self._kept(url, file, part)

    def _kept(self, url: str, file: File | None, part: bytes) -> Summary:
        """A command's output has no identity, so its part is not stored."""
        try:
            if file:
                write_whole(path := self._path(file), part, self._access, _PRIVATE)
                return _summary(path, part, file)
        except OSError as error:
            raise_if_shortage(error)
            log.warning("The index of %s is kept in memory, since it cannot be stored: %s. Set cache_dir.", url, error)
        return _summary(part, part, file)

    def _file(self, url: str) -> File | None:
        if scheme(url):
            return None
        path = os.path.join(self._access.folder, url)
        try:
            return File.of(path, os.stat(path))
        except OSError:
            return File(path, -1, 0)  # it is indexed as a loss, and again if it appears

    def _fits(self, summary: Summary | None, file: File | None) -> bool:
        """A remote shard is held against its checksums as it is read, so it may have been copied or moved."""
        if summary is None or summary.last_dot != self._last_dot:
            return False
        return file is None or (summary.size, summary.stamp) == (file.size, str(file.modified))

    def _path(self, file: File) -> str:
        """Each copy of a shard has its own, so nodes with copies of different times can share a cache."""
        return str(self._folder / f"{hashed_name([os.path.normpath(file.path), *file[1:], self._last_dot])}.index")

    def _cached(self, file: File | None) -> Summary | None:
        if file is None:
            return None
        if file.size < 0:
            return Summary(b"", 0, 0, 0, -1, 0, "0", self._last_dot, _MISSING)
        try:
            with open(path := self._path(file), "rb") as part:
                if os.fstat(part.fileno()).st_mode & 0o077:
                    with suppress(OSError):
                        os.chmod(path, _PRIVATE)
                prefix = part.read(PREFIX_SIZE)
                start = prefix + part.read(head_size(prefix) - PREFIX_SIZE)
            if decode_head(start).has_doubtful_points:
                raise ValueError(DOUBTFUL)
            if not _has_probe_of(summary := _summary(path, start, file), file):
                raise ValueError("it is of another shard of the same size and time")
            return summary
        except ValueError as error:
            log.warning("The index of %s is built again, since %s.", file.path, error)
        except OSError as error:
            raise_if_shortage(error)
        return None

    def _cached_or_built(self, files: Mapping[str, File | None], manifest: str | None) -> dict[str, Summary]:
        found = {url: summary for url, file in files.items() if (summary := self._cached(file))}
        if len(found) < len(files):
            with ExitStack() as stack:
                # The lock only saves work. Where it does not reach other nodes, each writes the same parts, whole.
                with suppress(OSError):
                    self._folder.mkdir(0o700, parents=True, exist_ok=True)
                    with waiting_for(lambda: f"another process to index {label(next(iter(files)))} and the rest"):
                        stack.enter_context(locked(self._folder / f"{hashed_name(list(files.values()))}.lock"))
                found |= {url: made for url in files.keys() - found.keys() if (made := self._cached(files[url]))}
                lacking = {url: file for url, file in files.items() if url not in found}
                found |= zip(lacking, self._converted(lacking, manifest) or self._built(lacking), strict=True)
        return found

    def _built(self, files: Mapping[str, File | None]) -> Iterator[Summary]:
        worth_processes = sum(file.size for file in files.values() if file) > _WORTH_PROCESSES
        count = min(self._processes, len(files)) * worth_processes
        done = 0
        with (
            closing(ProcessPool(count, self._access.timeout, None, 0) if count > 1 else InlinePool()) as pool,
            waiting_for(lambda: f"the index, which is built once, and has {done:,} of {len(files):,} shards"),
        ):
            tasks = ([url, file and list(file)] for url, file in files.items())
            for done, summary in enumerate(pool.map_in_order(self._job, tasks, 2 * count or 1), 1):
                if sys.stderr and sys.stderr.isatty():
                    end = "\n" * (done == len(files))
                    print(f"\rIndexing shards: {done:,} of {len(files):,}", end=end, file=sys.stderr, flush=True)
                yield Summary(*summary)

    def _job(self, task: list[Any], allocate: object, progress: Callable[[int], None]) -> list[Any]:
        url, file = task
        return list(self.build(url, file and File(*file), partial(progress, 0)))

    def _converted(self, files: Mapping[str, Any], manifest: str | None) -> list[Summary]:
        """From an index that an earlier release left beside the manifest, or in the cache."""
        name = hashed_name([[file and os.path.normpath(file.path) for file in files.values()], self._last_dot])
        paths = [Path(self._access.folder, manifest).with_suffix(".index")] if manifest and not self._last_dot else []
        for path in [*paths, self._folder.with_name("index-v1") / f"{name}.index"] if all(files.values()) else ():
            try:
                parts = converted(path, list(files.values()), last_dot=self._last_dot)
                return [self._kept(url, file, part) for (url, file), part in zip(files.items(), parts, strict=True)]
            except ValueError as error:
                log.warning("The index %s is not used, since %s.", path, error)
            except OSError as error:
                raise_if_shortage(error)
        return []


def _has_probe_of(summary: Summary, file: File | None) -> bool:
    return file is None or summary.probe is None or summary.probe == probe(file.path)


def _summary(place: str | bytes, start: bytes, file: File | None) -> Summary:
    """A damaged shard may not have been read to its end."""
    summary = Summary.of(place, start)
    return summary._replace(size=file.size) if file else summary


def hashed_name(identity: object) -> str:
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()


# Read the heads and sections of an index's parts, many at a time.

_PART_SIZE, _SECTION_SIZE = 3000, 150  # about how many bytes of Python's objects each takes


@dataclass(eq=False, slots=True)
class ShardIndex:
    shard: int
    head: Head
    offsets: list[int]  # of its sections
    hashes: np.ndarray | None = None


class Parts:
    """Nothing is used before it has met its checksum. A local shard's part that does not is built again."""

    def __init__(self, index: Index, fetcher: Fetcher, progress: Callable[[], None]) -> None:
        self._index, self._fetcher, self._progress = index, fetcher, progress
        self._rebuilt: dict[int, Summary] = {}
        self.clear()

    def clear(self) -> None:
        self._open: dict[int, ShardIndex] = {}
        self.size = 0  # in bytes

    def of(self, shards: Sequence[int]) -> list[ShardIndex]:
        lacking = sorted(set(shards).difference(self._open))
        for shard, data in zip(lacking, self._read([(shard, None) for shard in lacking]), strict=True):
            try:
                self._open[shard] = self._opened(shard, data)
            except (ValueError, Unreadable) as error:
                self._open[shard] = self._built_again(shard, error)
        return list(map(self._open.__getitem__, shards))

    def pages(self, pages: Sequence[tuple[ShardIndex, int]]) -> list[tuple[np.ndarray, SeekPoint | None]]:
        return self._sections(pages, decode_page)

    def hashes(self, shards: Sequence[int]) -> list[Any]:
        """Of each shard's keys."""
        filled = [shard for shard in set(shards) if self._index.counts[shard]]
        lacking = [(part, len(part.head.firsts) - 1) for part in self.of(filled) if part.hashes is None]
        for (part, _), data in zip(lacking, self._sections(lacking, lambda data, *_: data), strict=True):
            part.hashes, self.size = np.frombuffer(data, "<u4"), self.size + len(data)
        return [self._open[shard].hashes if self._index.counts[shard] else np.zeros(0, "<u4") for shard in shards]

    def _summary(self, shard: int) -> Summary:
        return self._rebuilt.get(shard) or self._index.summaries[shard]

    def _read(self, sections: Sequence[tuple[int, int | None]]) -> list[Any]:
        """Each is a shard, and a section's number or None for the head. A failure is a result like any other."""
        found: list[Any] = []
        remote = {}
        for shard, number in sections:
            place = (summary := self._summary(shard)).place
            if number is None:
                offset, size, checksum = 0, summary.head_size, summary.head_checksum
            else:
                part = self._open[shard]
                offset, size, checksum = part.offsets[number], part.head.sizes[number], part.head.checksums[number]
            if isinstance(place, bytes):
                found.append(place[offset : offset + size])
            elif scheme(place):
                remote[len(found)] = Archive(place), (offset, size, checksum, 0, None)
                found.append(None)
            else:
                found.append(read_local(place, offset, size, checksum))
        for at, data in zip(remote, read_all(self._fetcher, list(remote.values()), self._progress), strict=True):
            found[at] = data
        return found

    def _opened(self, shard: int, data: bytes | Unreadable) -> ShardIndex:
        head = decode_head(_bytes(data))
        if head.has_doubtful_points and not scheme(self._index.urls[shard]):
            raise ValueError(DOUBTFUL)
        if head.samples != self._index.counts[shard]:
            raise ValueError(f"it has {head.samples:,} samples, and not {self._index.counts[shard]:,}")
        self.size += _PART_SIZE + _SECTION_SIZE * len(head.firsts)
        return ShardIndex(shard, head, section_offsets(head, self._summary(shard).head_size))

    def _sections(self, sections: Sequence[tuple[ShardIndex, int]], decode: Callable[[bytes, Head, int], T]) -> list[T]:
        decoded, mended = [], set()
        for (part, number), data in zip(sections, self._read([(p.shard, n) for p, n in sections]), strict=True):
            try:
                decoded.append(decode(_bytes(data), part.head, number))
            except (ValueError, Unreadable) as error:
                if part not in mended:
                    mended.add(part)
                    if (new := self._built_again(part.shard, error)).head.firsts != part.head.firsts:
                        raise self._unusable(part.shard, error) from None
                    part.head, part.offsets = new.head, new.offsets
                decoded.append(decode(_bytes(*self._read([(part.shard, number)])), part.head, number))
        return decoded

    def _built_again(self, shard: int, cause: Exception) -> ShardIndex:
        url, summary = self._index.urls[shard], self._summary(shard)
        if scheme(url):
            raise self._unusable(shard, cause)
        log.warning("The index of %s is built again, since %s.", url, _reason(cause))
        new = IndexStore(self._fetcher.access, last_dot=summary.last_dot).replacement(url, summary, self._progress)
        if (new.samples, new.size, new.stamp) != (summary.samples, summary.size, summary.stamp):
            raise ShardError(url, str(file_changed()))
        self._rebuilt[shard] = new
        return self._opened(shard, *self._read([(shard, None)]))

    def _unusable(self, shard: int, cause: Exception) -> ShardError:
        place = self._summary(shard).place
        return ShardError(
            label(self._index.urls[shard]),
            f"its index {label(place) if isinstance(place, str) else ''} cannot be used, since {_reason(cause)}. "
            "Copy that with the manifest, or run `webloader index --offsets --overwrite` again.",
        )


def _bytes(data: bytes | Unreadable) -> bytes:
    if isinstance(data, Unreadable):
        raise data
    return data


def _reason(error: Exception) -> str:
    if isinstance(error, Mismatch):
        return "it is damaged, or is not the one that was listed"
    return f"it cannot be read ({str(error).rstrip('.')})" if isinstance(error, Unreadable) else str(error)
