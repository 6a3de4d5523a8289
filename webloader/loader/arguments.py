"""The checks on arguments that take more than a line, and the forms that they give."""

from __future__ import annotations

import math
import os
import uuid
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Any, NamedTuple

from ..common import checks
from ..decode import images
from ..decode.functions import Chain, PerField, Stage
from ..decode.members import DECODER_NAMES, Codecs
from ..device.convert import NAMED
from ..device.normalize import is_normalize
from ..device.transfer import async_gpu_transfer, sync_gpu_transfer
from ..errors import ShardError, restated
from ..order.shuffles import Shuffle, TrueShuffle, WindowShuffle
from ..sources import tables
from ..sources.manifest import find_shards
from ..sources.plan import SourcePlan
from ..sources.source import Source
from ..sources.table_join import TableJoin
from ..storage.access import Access
from ..storage.specs import expand, matches
from ..storage.urls import label, scheme
from ..tar.fields import Field, Selection, parse_fields

MOST_SOURCES = 1 << 16

_PIPES = {"sync_gpu_transfer": sync_gpu_transfer, "async_gpu_transfer": async_gpu_transfer}


class ItemFields(NamedTuple):
    """The parts of an item."""

    fields: tuple[Field, ...] | None
    names: tuple[str, ...] | None  # if items are dicts


def item_fields(fields: str | Iterable[str] | Mapping[str, str] | None) -> ItemFields:
    if not isinstance(fields, Mapping):
        return ItemFields(None if fields is None else parse_fields(fields), None)
    if not all(isinstance(name, str) and isinstance(field, str) for name, field in fields.items()):
        raise ValueError(f'fields={fields!r} must give a field for each name, as in {{"image": "jpg;png"}}.')
    return ItemFields(parse_fields(list(fields.values())), tuple(fields))


def codecs(decode: Any, decoders: Any, allow_pickle: bool, max_member_size: int, max_pixels: int) -> Codecs:
    checks.one_of("decode", decode, (True, False, *images.MODES), or_function=True)
    if decoders is not None and not isinstance(decoders, Mapping):
        raise TypeError(f'decoders={decoders!r} must be a dict, such as {{"mask.png": "raw"}}.')
    overrides = {
        name: checks.one_of(f"decoders[{names!r}]", choice, DECODER_NAMES, or_function=True)
        for names, choice in (decoders or {}).items()
        for name in names.lower().removesuffix("?").removeprefix("*").lstrip(".").split(";")
    }
    return Codecs(
        mode="rgb" if decode is True else decode if isinstance(decode, str) else None,
        overrides=overrides,
        allow_pickle=allow_pickle,
        max_member_size=checks.whole("max_member_size", max_member_size),
        max_pixels=checks.whole("max_pixels", max_pixels),
    )


def per_field(argument: str, value: Any, parts: ItemFields, *, collated: bool = False) -> PerField:
    """`collated` says that `collate` makes the batch, which may have other names than the fields."""
    fields, names = parts
    if not isinstance(value, list | tuple | Mapping):
        return PerField(_chain(argument, value))
    if isinstance(value, Mapping):
        places = {name: _places(name, parts) for name in value}
        if (unknown := tuple(name for name in value if not places[name])) and fields is not None and not collated:
            known = names or [str(field) for field in fields]
            raise ValueError(f"{argument} has an entry for {unknown[0]!r}, but the fields are {list(known)}.")
        entries = {place: entry for name, entry in value.items() for place in places[name]}
        loose = {name if collated else str(name).lower(): value[name] for name in (value if collated else unknown)}
    elif fields is None or len(value) != len(fields):
        raise ValueError(
            f"{argument} has {len(value)} entries, but fields has {len(fields or ())}. "
            "Give one entry for each field, with None for those to leave alone, and a list for a chain."
        )
    else:
        entries, loose, unknown = dict(enumerate(value)), {}, ()
    chains: dict[int | str, Chain] = {name: _chain(argument, entry) for name, entry in loose.items()}
    for place, entry in entries.items():
        chains[place] = chains[names[place] if names else place] = _chain(argument, entry)
    return PerField((), chains, len(fields) if entries and fields else None, unknown * collated)


def _places(name: Any, parts: ItemFields) -> list[int]:
    """An output's name comes first, then a field as it is written, or one of its alternatives."""
    if parts.names and name in parts.names:
        return [parts.names.index(name)]
    wanted = str(name).lower().removesuffix("?")
    return [n for n, field in enumerate(parts.fields or ()) if wanted == str(field) or wanted in field.names]


def _chain(argument: str, entry: Any) -> Chain:
    chain = tuple(function for function in checks.as_list(entry) if function is not None)
    for function in chain:
        if is_normalize(function):  # where torchvision's would go
            raise ValueError(f"normalize(...) is a stage. Move it from {argument} to multi_pipe.")
        if argument == "converters":
            checks.one_of(argument, function, NAMED, or_function=True)
        else:
            checks.function(argument, function)
    return chain


def pipe_stage(stage: Any) -> Stage:
    checks.one_of("multi_pipe", stage, _PIPES, or_function=True)
    for name, make in _PIPES.items():
        if stage is make or stage == name:
            return make()
    checked: Stage = stage
    return checked


def shuffle(value: Any) -> Shuffle:
    if value is True or (isinstance(value, str) and value != "all"):
        raise ValueError(
            f'shuffle={value!r} must be a number of samples to shuffle at a time, such as 10_000, or "all".'
        )
    return TrueShuffle() if value == "all" else WindowShuffle(checks.whole("shuffle", value or 0, 0))


def max_errors(value: Any) -> float | None:
    """An int is a count, and a float a fraction."""
    is_fraction = hasattr(value, "__float__") and 0 < value < 1
    return float(value) if is_fraction else checks.whole_or_none("max_errors", value, 0)


def sources(urls: Any) -> dict[str, Source]:
    """By name, so that the order of the user's dict does not matter. Outside a mix the name is empty."""
    if isinstance(urls, Mapping):
        if not 0 < len(urls) <= MOST_SOURCES or not all(isinstance(name, str) and name for name in urls):
            raise ValueError(
                f'A mix takes 1 to {MOST_SOURCES:,} named sources, as in {{"web": "web/", "own": "own/"}}.'
            )
    elif isinstance(urls, list | tuple) and any(isinstance(entry, Source) for entry in urls):
        raise TypeError('Sources are mixed in a dict, as in {"web": Source(...), "own": Source(...)}.')
    named = urls if isinstance(urls, Mapping) else {"": urls}
    return {name: source if isinstance(source, Source) else Source(source) for name, source in sorted(named.items())}


def source_plans(
    given: Mapping[str, Source], select: Any, needed: tuple[Field, ...] | None, limit: int, access: Access
) -> tuple[SourcePlan, ...]:
    """`needed` is None where any member may be."""
    total = sum(float(source.weight) for source in given.values())
    # Whole weights in their lowest terms keep the mix's cycle short.
    shares = [Fraction(float(source.weight) / total) for source in given.values()]
    shares = [share.limit_denominator(10**6) or share for share in shares]
    scale = math.lcm(*(share.denominator for share in shares))
    plans: list[SourcePlan] = []
    for (name, source), share in zip(given.items(), shares, strict=True):
        shards = find_shards(source.urls, access)
        selects = tuple(function for function in (source.select, select) if function is not None)
        fields = None if selects or source.join is not None else needed
        selection = Selection(fields, limit, source.key == "last_dot", name or None)
        first = sum(len(plan.urls) for plan in plans)
        subset = source.subset and (source.subset[0], source.subset[1])
        join = _join(source, shards.urls, access)
        plans.append(
            SourcePlan(name, int(share * scale), shards.urls, shards.counts, selection, first, subset, selects, *join)
        )
    return tuple(plans)


def _join(source: Source, urls: list[str], access: Access) -> tuple[TableJoin | None, list[str] | None]:
    if source.join is None:
        return None, None
    names = expand(source.join)
    if all(label(name).lower().endswith(tables.SUFFIXES) for name in names):
        files = tuple(url for name in names for url in matches(name, access))
        for url in files:
            tables.check_readable(url)
        return TableJoin(files, source.on, uuid.uuid4().hex), None
    forms = f"join takes shards, or tables whose names end in one of {', '.join(tables.SUFFIXES)}."
    if label(names[0]).lower().removesuffix(".gz").endswith(tables.OTHER_SUFFIXES):
        raise ValueError(f"{forms} Convert {label(names[0])}.")
    try:
        partners = find_shards(names, access).urls
    except ShardError as error:
        raise restated(error, f"{{}} {forms}") from None
    if len(partners) != len(urls):
        raise ValueError(
            f"join has {len(partners)} shards from {label(partners[0])}, but the source has {len(urls)} from "
            f"{label(urls[0])}. Joined shards must line up one to one; otherwise join a .parquet or .jsonl table."
        )
    return None, partners


def manifest(source: Source) -> str | None:
    """The local manifest that is all of a source's `urls`, if one is."""
    given = source.urls[0] if isinstance(source.urls, list | tuple) and len(source.urls) == 1 else source.urls
    name = os.path.expanduser(given) if isinstance(given, str | os.PathLike) else ""
    return name if name.endswith(".json") and not scheme(name) else None
