"""What `webloader check` does: in this process for all shards, or on a cluster for one shard at a time."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any

from ..errors import LoaderError, SampleError, ShardError
from ..loader.loaders import MultiWebLoader, run_of
from ..sources.manifest import find_shards
from ..sources.source import KeyRule, Source
from ..storage.access import DEFAULT_TIMEOUT, Access
from ..storage.urls import label
from ..tar.fields import LABELS, parse_fields
from ..tar.reader import miscount
from .media import media_decoders
from .output import progress


@dataclass
class Findings:
    samples: int = 0
    unmatched: int = 0
    errors: list[LoaderError] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    left_as_bytes: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class CheckJob:
    fields: str | None
    allow_pickle: bool
    key: KeyRule

    def loader(self, source: Source, processes: int | None) -> MultiWebLoader:
        """Each item says which members are still bytes, since the values need not travel."""
        loader = MultiWebLoader(
            source,
            fields=self.fields and {str(own): str(own) + "?" * own.optional for own in parse_fields(self.fields)},
            decode="rgb8",
            decoders=media_decoders(frames=8),
            transforms=lambda value: isinstance(value[0] if type(value) is list and value else value, bytes),
            errors="skip",
            max_errors=None,
            allow_pickle=self.allow_pickle,
            processes=processes,
            world_size=1,
        )
        run = run_of(loader)
        run.options = replace(run.options, plan=replace(run.options.plan, named_members={}, reports_joins=True))
        return loader

    def __call__(self, shard: tuple[str, int | None], allocate: object, mark: Callable[[int], None]) -> Findings:
        url, counted = shard
        try:
            loader = self.loader(Source([url], key=self.key), 1)
            with ThreadPoolExecutor(1) as thread:
                checking = thread.submit(examine, loader, loader)
                while not wait([checking], 1).done:
                    mark(0)  # the loader has its own timeout, and knows whom to blame
            found = checking.result()
        except ShardError as error:
            return Findings(errors=[error])
        seen = found.samples + len({error.key for error in found.errors if isinstance(error, SampleError)})
        if counted not in (None, seen) and not any(isinstance(error, ShardError) for error in found.errors):
            found.errors.append(miscount(label(url), counted, seen, last_dot=self.key == "last_dot"))
        return found


def examine(loader: MultiWebLoader, items: Iterable[Any], each: Callable[[], None] | None = None) -> Findings:
    """`items` are the loader's."""
    left_as_bytes: set[str] = set()
    with loader, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        try:
            for is_bytes in items:
                left_as_bytes.update(name for name, answer in is_bytes.items() if answer and name not in LABELS)
                if each:
                    each()
        except (SampleError, ShardError):
            if loader.stats().samples or not loader.stats().skipped:  # with no good sample at all, the list says why
                raise
    stats, notes = loader.stats(), [str(warning.message) for warning in caught if warning.category is RuntimeWarning]
    return Findings(stats.samples, stats.unmatched, stats.skipped, notes, left_as_bytes)


def examine_on_ray(job: CheckJob, urls: tuple[str, ...], address: str, processes: int | None) -> Findings:
    from ..ray.workers import on_every_core

    shards, found = find_shards(urls, Access()), Findings()
    tasks = list(zip_longest(shards.urls, shards.counts or ()))
    workers = on_every_core(address, len(tasks), processes)
    with closing(workers.pool(DEFAULT_TIMEOUT, None, 0)) as pool:
        for own in progress(pool.map_in_order(job, tasks, 4 * workers.count), "Checking", len(tasks)):
            found.samples += own.samples
            found.errors += own.errors
            found.notes += [note for note in own.notes if note not in found.notes]
            found.left_as_bytes |= own.left_as_bytes
    return found
