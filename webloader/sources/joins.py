"""Tell what a source's `join` names: tables, or partner shards."""

from __future__ import annotations

import json
import os
import re
import tarfile
import uuid
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from typing import Any, NamedTuple

from ..errors import ShardError, restated
from ..storage.access import TAR, Access, Unreadable, common_folder, format_of, label, scheme
from ..storage.files import probe
from ..storage.specs import Urls, expand, matches
from .manifest import Shards, find_shards, read_manifest
from .source import Source
from .table_join import TableJoin
from .tables import MAX_LINE, OTHER_SUFFIXES, SUFFIXES, check_readable, has_suffix, inflated_chunks

_FORMS = f"join takes shards, or tables whose names end in one of {', '.join(SUFFIXES)}."
_DERIVED = "webloader 1: derived from"
_SUFFIX = re.compile(r"\.\w+(?:\.(?:gz|zstd?|xz|bz2))?$", re.IGNORECASE)


class Joins(NamedTuple):
    tables: tuple[TableJoin, ...]
    shards: dict[str, Shards]  # by each join's name, a partner for each of the source's shards


def named_joins(source: Source) -> dict[str, Urls]:
    joins = source.join if isinstance(source.join, Mapping) else {} if source.join is None else {"": source.join}
    if len({name.lower() for name in joins}) < len(joins):
        raise ValueError(f"The joins {list(joins)} would share fields, since case does not count. Rename one.")
    return {name.lower(): joins[name] for name in sorted(joins)}


def is_table(name: str, access: Access) -> bool:
    """A .json file may be JSON Lines, as NeMo names them, or else a manifest of partner shards."""
    if not has_suffix(name, ".json"):
        return has_suffix(name, SUFFIXES)
    url, head = matches(name, access)[0], b""
    with suppress(Unreadable, ValueError, IndexError), closing(inflated_chunks(url, access)) as chunks:
        while head.lstrip().count(b"\n") < 2 and len(head) <= MAX_LINE and (chunk := next(chunks, b"")):
            head += chunk
        first, *others = head.strip().splitlines()
        if not isinstance(json.loads(first), dict):
            return False
        try:
            return bool(others) or not read_manifest(url, access)
        except ShardError:
            return True
    return False


def find_joins(source: Source, urls: list[str], access: Access) -> Joins:
    key_columns = {str(name).lower(): on for name, on in source.on.items()} if isinstance(source.on, Mapping) else None
    table_joins, shards = [], {}
    for name, spec in named_joins(source).items():
        names = expand(spec)
        if not all(is_table(one, access) for one in names):
            shards[name] = _partners(source, names, urls, access)
            continue
        files = tuple(url for one in names for url in matches(one, access))
        for url in files:
            check_readable(url)
        on: Any = source.on if key_columns is None else key_columns.pop(name, "key")
        table_joins.append(TableJoin(files, on, uuid.uuid4().hex, name, source.expand == "join"))
    if key_columns or (source.on != "key" and not table_joins):
        raise ValueError(
            f"on={source.on!r} finds the key of a table's row, but join names no such table. Leave it out."
        )
    if source.expand == "join" and len(table_joins) != 1:
        raise ValueError(f'expand="join" needs one joined table to take the rows of, and there are {len(table_joins)}.')
    return Joins(tuple(table_joins), shards)


def _partners(source: Source, names: list[str], urls: list[str], access: Access) -> Shards:
    for name in names:
        if has_suffix(name, OTHER_SUFFIXES):
            raise ValueError(f"{_FORMS} Convert {label(name)}.")
    try:
        found = find_shards(names, access)
    except ShardError as error:
        raise restated(error, f"{{}} {_FORMS}") from None
    if format_of(found.urls[0]) != TAR:
        raise ValueError(
            f"{_FORMS} Name {label(found.urls[0])} and those beside it with a pattern, as in folder/*.parquet."
        )
    by_name = {label(url).rpartition("/")[2]: url for url in found.urls}
    if (
        len(by_name) == len(found.urls)
        and names != found.urls
        and by_name.keys() >= set(derived := partner_names(urls))
    ):
        partners = list(map(by_name.__getitem__, derived))
        if format_of(urls[0]) != TAR and not source.key_column:  # such keys would match any file of the same name
            for url, partner in zip(urls, partners, strict=True):
                check_derived_from(url, partner)
        return Shards(partners, None, found.summaries)
    if len(partners := found.urls) != len(urls):
        raise ValueError(
            f"join has {len(partners)} shards from {label(partners[0])}, but the source has {len(urls)} from "
            f"{label(urls[0])}. Joined shards must line up one to one, so let derive finish. "
            "Otherwise join a .parquet or .jsonl table."
        )
    ordered_by_user = names == partners and expand(source.urls) == urls
    return Shards(partners if ordered_by_user else _paired_by_number(urls, partners), None, found.summaries)


def partner_names(urls: Sequence[str]) -> list[str]:
    """As `derive` names them: after their shards, below the folder that those have in common."""
    folder = common_folder(urls)
    names = (_SUFFIX.sub("", label(url).removeprefix(folder)).replace("/", "--") for url in urls)
    return [f"{name}.tar" for name in names]


def fingerprint(url: str) -> str | None:
    """What a partner that `derive` writes records of its shard, if that is local."""
    probed = None if scheme(url) else probe(url)
    return None if probed is None else f"{_DERIVED} {os.path.getsize(url)} {probed:08x}"


def check_derived_from(url: str, partner: str) -> None:
    recorded = ""
    with suppress(OSError, tarfile.TarError), tarfile.open(partner, "r:") as tar:
        recorded = tar.pax_headers.get("comment", "")
    if recorded.startswith(_DERIVED) and fingerprint(url) not in (None, recorded):
        raise ValueError(f"{partner} was derived from another file than {url}. Remove it, or use another folder.")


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
