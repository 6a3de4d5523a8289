"""`webloader index`: count samples and write a manifest."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial

import click

from ..index.store import beside, store_index
from ..sources.manifest import find_shards, write_manifest
from ..storage.access import CHUNK, Access
from ..storage.drafts import check_writable, exists
from ..storage.files import OpenFiles
from ..storage.urls import label, scheme
from ..tar.fields import Selection
from ..tar.piece import Piece
from ..tar.reader import Cursor, Reading, Shard, ShardReader
from ..workers.cores import default_processes
from ..workers.processes import ProcessPool
from .output import counted, json_option, key_option, progress, report, urls_argument


@click.command()
@urls_argument
@click.option("-o", "--output", required=True, type=click.Path(dir_okay=False), help="The manifest, ending in .json.")
@click.option("--processes", type=click.IntRange(1), help="How many shards to count at a time.")
@click.option("--offsets", is_flag=True, help='Also write the index of shuffle="all" beside the manifest.')
@click.option("--overwrite", is_flag=True, help="Replace the manifest if it exists.")
@key_option
@json_option
def index(
    urls: tuple[str, ...], output: str, processes: int | None, offsets: bool, overwrite: bool, key: str, as_json: bool
) -> None:
    """Count samples and write the manifest that gives len()."""
    if not output.lower().endswith(".json"):
        raise ValueError(f"{label(output)} must end in .json, which is how the loader knows a manifest.")
    check_writable(output)
    access = Access()
    if exists(output, access) and not overwrite:
        raise ValueError(f"{label(output)} exists. Pass --overwrite, or choose another name.")
    shards = find_shards(urls, access).urls
    if any(scheme(url) == "pipe" for url in shards):
        raise ValueError("A manifest cannot list pipe: commands. Index the shards under their URLs.")
    if scheme(output) and not all(map(scheme, shards)):
        raise ValueError("A manifest in a bucket cannot list local shards. Write it beside them, and upload both.")
    processes = processes or default_processes()
    if offsets:
        os.makedirs(os.path.dirname(output) or ".", exist_ok=True)
        counts = store_index(beside(output), shards, access, processes).counts
    else:
        counts = list(progress(_counts(shards, access, key == "last_dot", processes), "Counting", len(shards)))
    write_manifest(output, zip(shards, counts, strict=True), access)
    facts = {"samples": sum(counts), "shards": len(shards), "manifest": output}
    facts |= {"index": str(beside(output))} if offsets else {}
    report(as_json, facts, [f"{counted(sum(counts), 'sample')} in {counted(len(shards), 'shard')}, listed in {output}"])


def _counts(shards: list[str], access: Access, last_dot: bool, processes: int) -> Iterator[int]:
    with closing(ProcessPool(min(processes, len(shards)), access.timeout, None, 0)) as pool:
        pool.begin(partial(_count, access, last_dot))
        yield from pool.in_order(shards, len(shards))


def _count(access: Access, last_dot: bool, url: str, allocate: object, progress: Callable[[int], None]) -> int:
    with closing(OpenFiles()) as files:
        reading = Reading(access, Selection((), sys.maxsize, last_dot), files, max_held=0, read_ahead=8 * CHUNK)
        with closing(ShardReader(Shard(url), Piece(0), Cursor(), reading, partial(progress, 0))) as reader:
            while not reader.done:
                for error in reader.take(4096, sys.maxsize)[0].errors():
                    raise error
            return reader.cursor.samples
