"""`webloader check`: decode everything, and list what is bad."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any

import click
import numpy as np

from ..decode.members import Codecs
from ..errors import LoaderError, SampleError, ShardError
from ..formats.reader import miscount
from ..loader.loaders import MultiWebLoader, run_of
from ..samples.fields import LABELS, parse_fields
from ..samples.table import encoded, text
from ..sources.manifest import find_shards
from ..sources.source import KeyRule, Source
from ..sources.table_join import TableJoin
from ..storage.access import DEFAULT_TIMEOUT, JSON_LINES, Access, label
from .output import counted, json_option, key_option, progress, ray_option, report, some, urls_argument
from .survey import media_decoders


@click.command()
@urls_argument
@click.option("--fields", help='Check these fields only, and that every sample has them, as in "jpg;png cls".')
@click.option("--join", multiple=True, help="A table or partner shards. Reports what has no match, on both sides.")
@click.option("--on", default="key", show_default=True, help="The joined table's key column.")
@click.option("--allow-pickle", is_flag=True, help="Load pickled members, which can run code.")
@click.option("--processes", type=click.IntRange(0), help="Decode workers.")
@ray_option
@key_option
@json_option
def check(
    urls: tuple[str, ...],
    fields: str | None,
    join: tuple[str, ...],
    on: str,
    allow_pickle: bool,
    processes: int | None,
    ray: str | None,
    key: KeyRule,
    as_json: bool,
) -> int:
    """Decode everything, and list each bad shard and sample.

    Exits with 1 if there is any.
    """
    job, matches = CheckJob(fields, allow_pickle, key), None
    if ray and join:
        raise ValueError("--join compares all shards with one table, so it does not go with --ray. Run it by itself.")
    if ray:
        found = examine_on_ray(job, urls, ray, processes)
    else:
        loader = job.loader(Source(urls, key=key, join=join or None, on=on), processes)
        matches = next(map(_Matches, run_of(loader).options.plan.sources[0].table_joins), None)
        found = examine(
            loader, progress(loader, "Checking"), (lambda: matches.add(loader.origins[0][1])) if matches else None
        )
    errors = [
        {"message": str(error), **{name: getattr(error, name, None) for name in ("url", "offset", "key", "field")}}
        for error in found.errors
    ]
    facts: dict[str, Any] = {"samples": found.samples, "errors": errors}
    lines = [*map(str, found.errors), *(f"warning: {note}" for note in found.notes)]
    if found.left_as_bytes:
        facts["not_decoded"] = sorted(found.left_as_bytes)
        lines.append(f"not checked, since there is no decoder for them: {', '.join(sorted(found.left_as_bytes))}")
    if join:
        facts |= {"unmatched": found.unmatched, "warnings": found.notes}
        lines.append(
            f"{counted(found.unmatched, 'sample')} with nothing to join{matches.examples() if matches else ''}"
        )
    if matches:
        for error in found.errors:
            matches.add(getattr(error, "key", None))
        facts["unused_rows"], examples = matches.unused_rows()
        lines.append(f"{counted(facts['unused_rows'], 'row')} with no sample{examples}")
    report(as_json, facts, [*lines, f"{counted(found.samples, 'good sample')}, {counted(len(errors), 'problem')}"])
    return 1 if errors else 0


class _Matches:
    """Which rows of a table the samples have used."""

    def __init__(self, table: TableJoin) -> None:
        self._keys = table._replace(token="check").load(Access(), lambda: None).keys
        self._used = np.zeros(len(self._keys), bool)
        self._without_row: list[str] = []

    def add(self, key: str | None) -> None:
        if key is not None and (found := self._keys.find([encoded(key)])):
            self._used[found[0][1]] = True
        elif key is not None and len(self._without_row) < 6:
            self._without_row.append(key)

    def examples(self) -> str:
        return _listed(self._without_row)

    def unused_rows(self) -> tuple[int, str]:
        rows = np.flatnonzero(~self._used)
        return len(rows), _listed([text(self._keys[row]) for row in rows[:6]])


def _listed(keys: list[str]) -> str:
    return f": {some(list(map(ascii, keys)))}" if keys else ""


# What `webloader check` does: in this process for all shards, or on a cluster for one shard at a time.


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
        if run.options.plan.sources[0].format == JSON_LINES:  # where a column named wav holds a file's name
            run.options = replace(run.options, recipe=replace(run.options.recipe, codecs=Codecs("rgb8", {})))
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
    from ..ray.pool import on_every_core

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
