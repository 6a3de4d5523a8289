"""The checks on arguments that take more than a line, and the forms that they give."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from numbers import Number
from typing import Any, NamedTuple

from ..batching.mode import BatchingMode
from ..common import checks
from ..decode import images
from ..decode.members import DECODER_NAMES, Codecs
from ..decode.recipe import Chain, PerField, Recipe, Stage
from ..device import convert
from ..device.convert import NAMED, Converters
from ..device.normalize import is_normalize
from ..device.transfer import async_gpu_transfer, sync_gpu_transfer
from ..order.mix import phases
from ..order.plan import Blocks, Plan, Shuffle
from ..samples.fields import LABELS, Field, Selection, extension, is_misspelling, misspelt_extension, parse_fields
from ..sources.footers import read_footers
from ..sources.indexes import check_indexed
from ..sources.joins import find_joins, named_joins
from ..sources.manifest import find_shards
from ..sources.plan import Exclusion, Partners, SourcePlan
from ..sources.source import Source
from ..storage.access import PARQUET, TAR, Access, common_folder, label, scheme

MOST_SOURCES = 1 << 16
DEFAULT_MAX_ERRORS, DEFAULT_SEED = checks.Default(1000), checks.Default(0)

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


def access(timeout: Any, storage_options: Any, cache_dir: Any, cache_size: Any) -> Access:
    if storage_options is not None and not isinstance(storage_options, Mapping):  # its value may be a secret
        raise TypeError(f"storage_options must be a dict, not a {type(storage_options).__name__}.")
    if cache_dir is not None and not isinstance(cache_dir, str | os.PathLike):
        raise TypeError(f"cache_dir={cache_dir!r} must be a path.")
    if cache_dir is not None and scheme(str(cache_dir)):
        raise ValueError(f"cache_dir={label(str(cache_dir))!r} must be a local folder.")
    return Access(
        timeout=checks.seconds("timeout", timeout),
        storage_options=dict(storage_options or {}),
        cache_dir=None if cache_dir is None else os.path.expanduser(cache_dir),
        cache_size=checks.whole("cache_size", cache_size),
    )


def codecs(
    decode: Any, decoders: Any, parts: ItemFields, allow_pickle: Any, max_member_size: Any, max_pixels: Any
) -> Codecs:
    checks.one_of("decode", decode, (True, False, *images.MODES), or_function=True)
    if decoders is not None and not (isinstance(decoders, Mapping) and all(isinstance(n, str) for n in decoders)):
        raise TypeError(f'decoders={decoders!r} must be a dict, such as {{"mask.png": "raw"}}.')
    for choice in (decoders or {}).values():
        _check_is_no_class("decoders", choice)
    overrides = {
        member: checks.one_of(f"decoders[{name!r}]", choice, DECODER_NAMES, or_function=True)
        for name, choice in (decoders or {}).items()
        for member in _decoded_members(name, parts)
    }
    return Codecs(
        mode="rgb" if decode is True else decode if isinstance(decode, str) else None,
        overrides=overrides,
        allow_pickle=checks.flag("allow_pickle", allow_pickle),
        max_member_size=checks.whole("max_member_size", max_member_size),
        max_pixels=checks.whole("max_pixels", max_pixels),
    )


def _decoded_members(name: str, parts: ItemFields) -> list[str]:
    """The fields or extensions that a key of `decoders` stands for. It may be an output's name too."""
    members = name.lower().removesuffix("?").removeprefix("*").lstrip(".").split(";")
    fields, outputs = parts.fields or (), parts.names or ()
    if name not in outputs or any(_is_decoded_as(field, member) for field in fields for member in members):
        return members
    field = fields[outputs.index(name)]
    if field.is_list or any(set(field.names) & set(other.names) for other in fields if other is not field):
        raise ValueError(f"decoders has an entry for the output {name!r}. Name its members instead: {str(field)!r}.")
    return [*members, *field.names]


def _is_decoded_as(field: Field, name: str) -> bool:
    return bool(field.find([name])) or any(fnmatchcase(name, extension(own)) for own in field.names)


def named_members(recipe: Recipe, converters: Converters | None, sources: Sequence[SourcePlan]) -> dict[str, str]:
    """Names in the arguments that only the data can confirm, each with its argument."""
    named = dict.fromkeys(recipe.codecs.overrides.keys() - set(recipe.names or ()), "decoders")
    if all(source.selection.fields is not None for source in sources):
        for name in sorted(named):
            if not any(_is_decoded_as(field, name) for field in recipe.fields or ()):
                _check_is_spare(name, recipe)
        return {}
    if recipe.fields is None and not recipe.reshapes:
        arguments = {"transforms": recipe.transforms}
        if converters and not recipe.collate:
            arguments |= {"batch_transforms": recipe.batch_transforms, "converters": converters.choices}
        for argument, functions in arguments.items():
            named |= {str(name): argument for name in functions.chains if name not in LABELS}
    return named


def _check_is_spare(name: str, recipe: Recipe) -> None:
    """Of an entry in `decoders` for none of the fields. It is harmless unless it is meant for one."""
    members = [own for field in recipe.fields or () for own in field.names if own not in recipe.codecs.overrides]
    if meant := next((member for member in members if is_misspelling(name, member)), misspelt_extension(name)):
        raise ValueError(f"decoders has an entry for {name!r}, which is none of the fields. Write {meant!r}.")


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


def for_batches(functions: PerField, stacked: bool) -> PerField:
    """`totorch()` and `tonumpy()` must know if they meet batches, whose first axis never moves."""
    if not stacked:
        return functions
    chains = {place: tuple(map(convert.for_batches, chain)) for place, chain in functions.chains.items()}
    return replace(functions, lone=tuple(map(convert.for_batches, functions.lone)), chains=chains)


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
        _check_is_no_class(argument, function)
        if argument == "converters":
            checks.one_of(argument, function, NAMED, or_function=True)
        else:
            checks.function(argument, function)
    return chain


def _check_is_no_class(argument: str, function: Any) -> None:
    """These can be called, but would fail on every sample."""
    if isinstance(function, type) and function.__module__.startswith(("webloader.", "torchvision.")):
        raise TypeError(f"{argument} has the class {function.__name__}. Call it, as in {function.__name__}(...).")
    if type(function).__module__.startswith("datasets.features"):
        raise TypeError(f"{argument} has a feature of `datasets`. Use webloader's Audio or Video, or an image mode.")


def pipe_stage(stage: Any) -> Stage:
    checks.one_of("multi_pipe", stage, _PIPES, or_function=True)
    for name, make in _PIPES.items():
        if stage is make or stage == name:
            return make()
    checked: Stage = stage
    return checked


def shuffle(value: Any) -> Shuffle:
    if value is True or isinstance(value, Blocks):
        blocks = Blocks() if value is True else value
        return Shuffle("blocks", blocks.window, blocks.size)
    if value is Blocks or (isinstance(value, str) and value != "all"):
        raise ValueError(
            f"shuffle={value!r} must be True, a number of samples to shuffle at a time, such as 10_000, "
            '"all" or Blocks().'
        )
    return Shuffle("all") if value == "all" else Shuffle("window", checks.whole("shuffle", value or 0, 0))


def shardshuffle(value: Any, order: Shuffle, *, default: bool) -> bool:
    permutes = default if value is None else checks.flag("shardshuffle", value)
    if order.needs_index and not permutes:
        raise ValueError(
            'shardshuffle=False does not go with shuffle=True, "all" or Blocks(), which draw on all shards at once. '
            "To keep the shards in order, shuffle in a window, as with shuffle=10_000."
        )
    return permutes


def streams_by_ranks(streams: Any, order: Shuffle) -> bool:
    if not isinstance(streams, str):
        return False
    if streams != "ranks":
        raise ValueError(f'streams={streams!r} must be a number, or "ranks".')
    if not order.needs_index:
        raise ValueError('streams="ranks" needs shuffle=True, Blocks() or "all", which know what is unread.')
    return True


def max_errors(value: Any) -> float | None:
    """An int is a count, and a float a fraction."""
    if isinstance(value, float) and value == 1:
        raise ValueError("max_errors=1.0 could mean one error or all samples. Pass 1, or None for no limit.")
    if checks.is_default(value):
        return DEFAULT_MAX_ERRORS
    is_fraction = hasattr(value, "__float__") and 0 < value < 1
    return float(value) if is_fraction else checks.whole_or_none("max_errors", value, 0)


def uneven(value: Any, plan: Plan, mode: BatchingMode) -> str:
    """A loader that does not shuffle is taken to be for evaluation, where a repeated row would count twice."""
    if value is None:
        return "pad" if plan.shuffles else "short" if mode.batched else "allow"
    if value == "short" and not mode.batched:
        raise ValueError('uneven="short" makes batches smaller, so it needs a batch_size.')
    choice: str = checks.one_of("uneven", value, ("pad", "short", "drop", "allow"))
    return choice


def weighs_by_size(given: Mapping[str, Source], epochs: int | None) -> bool:
    """In a finite mix each source is read whole, so a weight could change only where in the epoch its samples come."""
    is_finite_mix = epochs is not None and len(given) > 1
    if is_finite_mix and (name := next((name for name, own in given.items() if own.weight is not None), None)):
        raise ValueError(
            f"Source {name!r} has a weight, but with epochs={epochs} every source is read whole. For weights, pass "
            "epochs=None and batches=N. Without them, the sources are mixed in proportion to their sizes."
        )
    return is_finite_mix


def sources(urls: Any) -> dict[str, Source]:
    """By name, so that the order of the user's dict does not matter. Outside a mix the name is empty."""
    if isinstance(urls, Mapping):
        if not 0 < len(urls) <= MOST_SOURCES or not all(isinstance(name, str) and name for name in urls):
            raise ValueError(
                f'A mix takes 1 to {MOST_SOURCES:,} named sources, as in {{"web": "web/", "own": "own/"}}.'
            )
    elif isinstance(urls, list | tuple) and any(isinstance(entry, Source) for entry in urls):
        raise TypeError('Sources are mixed in a dict, as in {"web": Source(...), "own": Source(...)}.')
    for name, entry in urls.items() if isinstance(urls, Mapping) else ():
        if isinstance(entry, Mapping | Number):
            raise TypeError(
                f"A mix gives each name its shards or a Source, but {label(name)!r} has a {type(entry).__name__}. "
                'Options go into a Source, as in {"web": Source("web/", weight=2)}.'
            )
    named = urls if isinstance(urls, Mapping) else {"": urls}
    return {name: source if isinstance(source, Source) else Source(source) for name, source in sorted(named.items())}


def source_plans(
    given: Mapping[str, Source],
    select: Any,
    recipe: Recipe,
    access: Access,
    *,
    sorts: bool,
    indexed: bool,
    may_index: bool = False,
) -> tuple[SourcePlan, ...]:
    plans: list[SourcePlan] = []
    first_shard = 0
    for name, source in given.items():
        shards = find_shards(source.urls, access)
        selects = tuple(function for function in (source.select, select) if function is not None)
        joins = find_joins(source, shards.urls, access)
        summaries = dict(shards.summaries)
        if indexed:
            check_indexed(shards, source.urls, source.key)
        for join, partners in joins.shards.items():
            if indexed:
                check_indexed(partners, named_joins(source)[join], source.key)
            summaries |= partners.summaries
        given_weight = 1 if source.weight is None else source.weight
        schedule = given_weight if isinstance(given_weight, Mapping) else {0: given_weight}
        functions = selects, source.expand, recipe.decode, recipe.pipeline, recipe.maps[name or None]
        sees_whole_sample = sorts or source.join or any(functions)
        own_fields = None if sees_whole_sample else recipe.fields
        fields = None if recipe.reshapes else own_fields
        selection = Selection(fields, recipe.codecs.max_member_size, source.key == "last_dot", name or None)
        plan = SourcePlan(
            name=name,
            weights=tuple(sorted((int(start), float(weight)) for start, weight in schedule.items())),
            urls=shards.urls,
            counts=shards.counts,
            selection=selection,
            first_shard=first_shard,
            subset=source.subset and (source.subset[0], source.subset[1]),
            selects=selects,
            table_joins=joins.tables,
            partners=tuple(Partners(join, partners.urls) for join, partners in joins.shards.items()),
            expand=source.expand,
            own_fields=own_fields,
            manifest=_manifest(source),
            summaries=summaries if indexed or may_index else {},
        )
        plans.append(_for_its_format(plan, source, access, may_index=indexed or may_index))
        first_shard += len(shards.urls)
    for start, weights in phases([plan.weights for plan in plans]):
        if not any(weights):
            raise ValueError(f"From sample {start:,} on, every source has weight 0. End the run with batches instead.")
    return tuple(plans)


def _for_its_format(plan: SourcePlan, source: Source, access: Access, *, may_index: bool) -> SourcePlan:
    if plan.format == TAR:
        if source.key_column:
            raise ValueError("key_column is for Parquet and JSON Lines. In a tar, the members' names give the keys.")
        return plan
    key_column = source.key_column and source.key_column.lower()
    plan = replace(plan, selection=replace(plan.selection, key_column=key_column, folder=common_folder(plan.urls)))
    if plan.format != PARQUET:
        return plan
    is_counted = plan.counts is not None and not may_index  # then a manifest saves reading all the footers
    footers = read_footers(plan.urls[:1] if is_counted else plan.urls, access)
    counts = plan.counts or [footers.summaries[url].samples for url in plan.urls]
    summaries = {**plan.summaries, **footers.summaries} if may_index else {}
    return replace(plan, counts=counts, summaries=summaries, media=footers.media, open_size=footers.open_size)


def with_media(converters: Converters, sources: Sequence[SourcePlan]) -> Converters:
    """Columns of pictures and videos are converted as such members are, whatever their names."""
    media = [(field, kind) for source in sources for field, kind in source.media.items()]
    clips = converters.clips and converters.clips | {field for field, kind in media if kind == "Video"}
    pictures = frozenset(field for field, kind in media if kind in ("Image", "") and field not in clips)
    return replace(converters, clips=clips, pictures=pictures)


def exclusion(exclude: Any, sources: Sequence[SourcePlan]) -> Exclusion | None:
    if exclude is None:
        return None
    expanded = {source.name or None for source in sources if source.expand}
    return Exclusion(exclude, {label(url) for source in sources for url in source.urls}, expanded) or None


def _manifest(source: Source) -> str | None:
    """The local manifest that is all of a source's `urls`, if one is."""
    given = source.urls[0] if isinstance(source.urls, list | tuple) and len(source.urls) == 1 else source.urls
    name = os.path.expanduser(given) if isinstance(given, str | os.PathLike) else ""
    return name if name.lower().endswith(".json") and not scheme(name) else None
