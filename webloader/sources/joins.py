"""Tell what a source's `join` names: tables, or partner shards."""

from __future__ import annotations

import re
import uuid
from collections.abc import Sequence

from ..errors import ShardError, restated
from ..storage.access import Access
from ..storage.specs import expand, matches
from ..storage.urls import label
from . import tables
from .manifest import Shards, find_shards
from .source import Source
from .table_join import TableJoin

_FORMS = f"join takes shards, or tables whose names end in one of {', '.join(tables.SUFFIXES)}."


def find_join(source: Source, urls: list[str], access: Access) -> tuple[TableJoin | None, Shards | None]:
    """The tables, or else a partner for each of the source's shards."""
    names = [] if source.join is None else expand(source.join)
    if names and all(tables.is_table(name, access) for name in names):
        files = tuple(url for name in names for url in matches(name, access))
        for url in files:
            tables.check_readable(url)
        return TableJoin(files, source.on, uuid.uuid4().hex), None
    if source.on != "key":
        raise ValueError(f"on={source.on!r} finds the key of a table's row, but join names no table. Leave it out.")
    if not names:
        return None, None
    for name in names:
        if tables.has_suffix(name, tables.OTHER_SUFFIXES):
            raise ValueError(f"{_FORMS} Convert {label(name)}.")
    try:
        found = find_shards(names, access)
    except ShardError as error:
        raise restated(error, f"{{}} {_FORMS}") from None
    if len(partners := found.urls) != len(urls):
        raise ValueError(
            f"join has {len(partners)} shards from {label(partners[0])}, but the source has {len(urls)} from "
            f"{label(urls[0])}. Joined shards must line up one to one; otherwise join a .parquet or .jsonl table."
        )
    ordered_by_user = names == partners and expand(source.urls) == urls
    return None, Shards(partners if ordered_by_user else _paired_by_number(urls, partners), None, found.summaries)


def _paired_by_number(urls: Sequence[str], partners: list[str]) -> list[str]:
    """A listing sorts 10 before 2, and a range does not. If both sides have the same numbers, those say."""
    ours, theirs = _numbers(urls), _numbers(partners)
    by_number = dict(zip(theirs, partners, strict=True))
    if len(by_number) == len(partners) and set(ours) == by_number.keys():
        return [by_number[numbers] for numbers in ours]
    return partners


def _numbers(urls: Sequence[str]) -> list[tuple[int, ...]]:
    """The numbers in each name, less those that all the names share."""
    found = [[int(digits) for digits in re.findall(r"\d{1,30}", label(url))] for url in urls]
    if len(set(map(len, found))) > 1:
        return list(map(tuple, found))
    varying = [place for place, column in enumerate(zip(*found, strict=True)) if len(set(column)) > 1]
    return [tuple(numbers[place] for place in varying) for numbers in found]
