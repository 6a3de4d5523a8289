"""`webloader check`: decode everything, and list what is bad."""

from __future__ import annotations

from typing import Any

import click
import numpy as np

from ..loader.loaders import run_of
from ..sources.source import KeyRule, Source
from ..sources.table_join import TableJoin
from ..storage.access import Access
from ..tar.table import encoded, text
from .checking import CheckJob, examine, examine_on_ray
from .output import counted, json_option, key_option, progress, ray_option, report, some, urls_argument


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
