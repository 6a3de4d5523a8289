"""`webloader check`: decode everything, and list what is bad."""

from __future__ import annotations

import warnings
from typing import Any

import click
import numpy as np

from ..errors import SampleError, ShardError
from ..loader.loaders import MultiWebLoader, run_of
from ..sources.table_join import TableJoin
from ..storage.access import Access
from ..tar.fields import LABELS, parse_fields
from ..tar.table import encoded, text
from .media import media_decoders
from .output import counted, json_option, key_option, progress, report, some, source_of, urls_argument

_UNUSED_DECODER = "decoders has an entry"


@click.command()
@urls_argument
@click.option("--fields", help='Check these fields only, and that every sample has them, as in "jpg;png cls".')
@click.option("--join", multiple=True, help="A table or partner shards. Reports what has no match, on both sides.")
@click.option("--on", default="key", show_default=True, help="The joined table's key column.")
@click.option("--allow-pickle", is_flag=True, help="Load pickled members, which can run code.")
@click.option("--processes", type=click.IntRange(0), help="Decode workers.")
@key_option
@json_option
def check(
    urls: tuple[str, ...],
    fields: str | None,
    join: tuple[str, ...],
    on: str,
    allow_pickle: bool,
    processes: int | None,
    key: str,
    as_json: bool,
) -> int:
    """Decode everything, and list each bad shard and sample.

    Exits with 1 if there is any.
    """
    warnings.filterwarnings("ignore", _UNUSED_DECODER)
    loader = MultiWebLoader(
        source_of(urls, key, join=join or None, on=on),
        fields=fields and {str(field): str(field) + "?" * field.optional for field in parse_fields(fields)},
        decode="rgb8",
        decoders=media_decoders(frames=8),
        transforms=lambda value: isinstance(value[0] if type(value) is list and value else value, bytes),
        errors="skip",
        max_errors=None,
        allow_pickle=allow_pickle,
        processes=processes,
        world_size=1,
    )
    matches = next(map(_Matches, run_of(loader).options.plan.sources[0].table_joins), None)
    left_as_bytes: set[str] = set()
    with loader, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        warnings.filterwarnings("ignore", _UNUSED_DECODER)
        try:
            for is_bytes in progress(loader, "Checking"):  # the values need not travel
                left_as_bytes.update(name for name, answer in is_bytes.items() if answer and name not in LABELS)
                if matches:
                    matches.add(loader.origins[0][1])
        except (SampleError, ShardError):
            if loader.stats().samples or not loader.stats().skipped:  # with no good sample at all, the list says why
                raise
    stats = loader.stats()
    errors = [
        {"message": str(error), **{name: getattr(error, name, None) for name in ("url", "offset", "key", "field")}}
        for error in stats.skipped
    ]
    notes = [str(warning.message) for warning in caught if warning.category is RuntimeWarning]
    facts: dict[str, Any] = {"samples": stats.samples, "errors": errors}
    lines = [*map(str, stats.skipped), *(f"warning: {note}" for note in notes)]
    if left_as_bytes:
        facts["not_decoded"] = sorted(left_as_bytes)
        lines.append(f"not checked, since there is no decoder for them: {', '.join(sorted(left_as_bytes))}")
    if join:
        facts |= {"unmatched": stats.unmatched, "warnings": notes}
        lines.append(
            f"{counted(stats.unmatched, 'sample')} with nothing to join{matches.examples() if matches else ''}"
        )
    if matches:
        for error in stats.skipped:
            matches.add(getattr(error, "key", None))
        facts["unused_rows"], examples = matches.unused_rows()
        lines.append(f"{counted(facts['unused_rows'], 'row')} with no sample{examples}")
    report(as_json, facts, [*lines, f"{counted(stats.samples, 'good sample')}, {counted(len(errors), 'problem')}"])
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
