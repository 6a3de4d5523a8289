"""`webloader index`: count samples and write a manifest, and on request an index."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import click

from ..errors import ShardError, restated
from ..index.summary import Summary
from ..sources.manifest import Listed, find_shards, write_manifest
from ..storage.access import Access
from ..storage.drafts import check_writable, exists
from ..storage.urls import label, scheme, without_secrets
from ..workers.cores import default_processes
from ..workers.processes import ProcessPool
from .indexing import CountJob, IndexJob, ShardJob, parts_folder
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
        from ..ray.workers import on_every_core

        workers = on_every_core(ray, len(shards), processes)
        count, pool = workers.count, workers.pool(job.access.timeout, None, 0)
    else:
        count = min(processes or default_processes(), len(shards))
        pool = ProcessPool(count, job.access.timeout, None, 0)
    with closing(pool):
        yield from progress(pool.map_in_order(job, shards, 4 * count), "Reading", len(shards))


def _done(shards: list[str], results: Iterator[Any]) -> tuple[list[Listed], int]:
    """The shards for the manifest, and how many were done before. A failure is raised after the others are done."""
    listed, failures, done_before = [], [], 0
    with closing(results):  # type: ignore[type-var]
        for url, result in zip(shards, results, strict=True):
            if isinstance(result, ShardError):
                failures.append(result)
            else:
                done, samples, summary = result
                listed.append(Listed(url, samples, summary and Summary(*summary)))
                done_before += done
            if len(failures) == _MOST_FAILURES:
                break
    if failures:
        others = f" {counted(len(failures) - 1, 'more shard')} failed." * (len(failures) > 1)
        kept = f" The work on {counted(len(listed), 'shard')} is kept for the next run." * bool(listed)
        raise restated(failures[0], f"{{}}{others}{kept}")
    return listed, done_before
