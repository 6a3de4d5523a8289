"""`webloader index`: count samples and write a manifest, and on request an index."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import click

from ..errors import ShardError, restated
from ..formats.reader import Cursor, Reading, Shard, ShardReader, ShardSlice
from ..index.building import index_shard
from ..index.format import PREFIX_SIZE, Summary, decode_head, head_size, section_offsets
from ..index.store import cache_folder, hashed_name
from ..samples.fields import Selection
from ..sources.footers import read_footers
from ..sources.manifest import ManifestEntry, find_shards, name_in, write_manifest
from ..storage.access import CHUNK, PARQUET, Access, Unreadable, format_of, label, scheme, without_secrets
from ..storage.drafts import check_writable, exists, write_whole
from ..storage.excerpts import checksum
from ..storage.fetch import fetch_ahead, identify
from ..storage.files import OpenFiles, probe
from ..workers.pool import default_processes
from ..workers.processes import ProcessPool
from .output import counted, json_option, key_option, progress, ray_option, report, urls_argument

_MOST_FAILURES = 20  # so many mean that something is wrong with all of them


@click.command()
@urls_argument
@click.option("-o", "--output", required=True, type=click.Path(dir_okay=False), help="The manifest, ending in .json.")
@click.option("--processes", type=click.IntRange(1), help="How many shards to read at a time.")
@click.option("--offsets", is_flag=True, help='Also write the index that shuffle="all" and Blocks need.')
@click.option("--part", metavar="I/N", help="Do only part I of N, counted from 0, and write no manifest.")
@click.option("--overwrite", is_flag=True, help="Replace the manifest if it exists.")
@ray_option
@key_option
@json_option
def index(
    urls: tuple[str, ...],
    output: str,
    processes: int | None,
    offsets: bool,
    part: str | None,
    overwrite: bool,
    ray: str | None,
    key: str,
    as_json: bool,
) -> None:
    """Count samples and write the manifest that gives len().

    A run reads only the shards that no earlier run has done, or that have changed since.
    """
    if not output.lower().endswith(".json"):
        raise ValueError(f"{label(output)} must end in .json, which is how the loader knows a manifest.")
    check_writable(output)
    access, own = Access(), _own_shards(part)
    if not part and not overwrite and exists(output, access):
        raise ValueError(f"{label(output)} exists. Pass --overwrite, or choose another name.")
    shards = find_shards(urls, access).urls[own]
    if any(scheme(url) == "pipe" for url in shards):
        raise ValueError("A manifest cannot list pipe: commands. Index the shards under their URLs.")
    if scheme(output) and not all(map(scheme, shards)):
        raise ValueError("A manifest in a bucket cannot list local shards. Write it beside them, and upload both.")
    if len(set(map(without_secrets, shards))) < len(set(shards)):
        raise ValueError("These shards differ only in their queries, which may be signatures, and so cannot be listed.")

    settings = output, access, key == "last_dot"
    job = IndexJob(*settings) if offsets else CountJob(*settings, shared=bool(part))
    listed, done_before = _done(shards, _results(job, shards, processes, ray))
    parts = [str(shard.summary.place) for shard in listed if shard.summary] if ray and not scheme(output) else []
    if not all(map(os.path.exists, parts)):
        raise ValueError(
            "The nodes wrote the index to disks of their own. Give -o a bucket, or a folder that all share."
        )
    samples = sum(shard.samples or 0 for shard in listed)
    facts: dict[str, Any] = {"samples": samples, "shards": len(shards), "done_before": done_before}
    line = f"{counted(samples, 'sample')} in {counted(len(shards), 'shard')}"
    line += f" ({done_before:,} done before)" if done_before else ""
    if part:
        line += ". When all parts are done, run the command without --part."
    else:
        write_manifest(output, listed, access)
        facts["manifest"], line = label(output), f"{line}, listed in {label(output)}"
        if any(without_secrets(url) != url for url in shards):
            line += " without their signatures or logins. Put it beside the shards, and sign its URL as you did theirs."
    report(as_json, facts | ({"index": label(parts_folder(output))} if offsets else {}), [line])


def _own_shards(part: str | None) -> slice:
    if part is None:
        return slice(None)
    if not (match := re.fullmatch(r"(\d{1,9})/(\d{1,9})", part)) or int(match[1]) >= int(match[2]):
        raise ValueError(f"--part {part} must be I/N with I below N, such as 0/4 to 3/4.")
    return slice(int(match[1]), None, int(match[2]))


def _results(job: ShardJob, shards: list[str], processes: int | None, ray: str | None) -> Iterator[Any]:
    if ray:
        from ..ray.pool import on_every_core

        workers = on_every_core(ray, len(shards), processes)
        count, pool = workers.count, workers.pool(job.access.timeout, None, 0)
    else:
        count = min(processes or default_processes(), len(shards))
        pool = ProcessPool(count, job.access.timeout, None, 0)
    with closing(pool):
        yield from progress(pool.map_in_order(job, shards, 4 * count), "Reading", len(shards))


def _done(shards: list[str], results: Iterator[Any]) -> tuple[list[ManifestEntry], int]:
    """The shards for the manifest, and how many were done before. A failure is raised after the others are done."""
    listed, failures, done_before = [], [], 0
    with closing(results):  # type: ignore[type-var]
        for url, result in zip(shards, results, strict=True):
            if isinstance(result, ShardError):
                failures.append(result)
            else:
                done, samples, summary = result
                listed.append(ManifestEntry(url, samples, summary and Summary(*summary)))
                done_before += done
            if len(failures) == _MOST_FAILURES:
                break
    if failures:
        others = f" {counted(len(failures) - 1, 'more shard')} failed." * (len(failures) > 1)
        kept = f" The work on {counted(len(listed), 'shard')} is kept for the next run." * bool(listed)
        raise restated(failures[0], f"{{}}{others}{kept}")
    return listed, done_before


# What `webloader index` does for one shard. Each result is stored at once, so that a later run need not repeat it.

_COUNT_VERSION = 1
ShardVersion = tuple[int | None, str]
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

    def _result(self, url: str, identity: ShardVersion, progress: Progress) -> list[Any]:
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
    def _result(self, url: str, identity: ShardVersion, progress: Progress) -> list[Any]:
        if format_of(url) == PARQUET:  # its footer is its index
            return [False, _rows_in(url, self.access), None]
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

    def _result(self, url: str, identity: ShardVersion, progress: Progress) -> list[Any]:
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
        if format_of(url) == PARQUET:
            return _rows_in(url, self.access)
        with closing(OpenFiles()) as files:
            reading = Reading(self.access, Selection((), sys.maxsize, self.last_dot), files, 0, read_ahead=8 * CHUNK)
            with closing(ShardReader(Shard(url), ShardSlice(0), Cursor(), reading, progress)) as reader:
                while not reader.done:
                    for error in reader.take(4096, sys.maxsize)[0].errors():
                        raise error
                return reader.cursor.samples


def _rows_in(url: str, access: Access) -> int:
    summary = read_footers([url], access).summaries[url]
    if summary.damage:
        raise ShardError(label(url), *summary.damage)
    return summary.samples


def _is_current(part: bytes, identity: ShardVersion, probed: int | None) -> bool:
    """Whether it is whole, and of this very shard. With no time or ETag, that cannot be known."""
    try:
        head = decode_head(part)
    except ValueError:
        return False
    sections = zip(section_offsets(head, head_size(part[:PREFIX_SIZE])), head.sizes, head.checksums, strict=False)
    whole = all(checksum(part[offset : offset + size]) == expected for offset, size, expected in sections)
    is_same = bool(head.stamp) and (head.size, head.stamp) == identity and head.probe in (None, probed)
    return whole and is_same and not head.has_doubtful_points
