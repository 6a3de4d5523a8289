"""`webloader info`: what is in the shards, and how to load it."""

from __future__ import annotations

import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from ..errors import ShardError
from ..sources.manifest import find_shards, read_manifest
from ..sources.source import KeyRule, Source
from ..storage.access import Access, is_archive, label
from .output import counted, json_option, key_option, report, table, urls_argument, warnings
from .survey import OTHER_DECODERS, FieldSurvey, Survey, media_decoders, survey

_NESTED = "If this is a tar of tars, `webloader repack` unpacks it into shards, with a class for each inner tar."
_UNSORTED = (
    "The members of a sample lie apart, so only fields that most samples have are listed, and none can be optional. "
    "`webloader repack` writes sorted shards."
)


@click.command()
@urls_argument
@click.option("--samples", default=1000, show_default=True, type=click.IntRange(1), help="How many to look at.")
@key_option
@json_option
def info(urls: tuple[str, ...], samples: int, key: KeyRule, as_json: bool) -> None:
    """Describe the fields, and print a loader call to paste."""
    found = survey(Source(urls, key=key), samples, OTHER_DECODERS | media_decoders(frames=1))
    fields = {name: _facts(field) for name, field in found.fields.items()}
    rows = [
        [name, f"{facts['count']:,}", _types(facts["types"]), _range(facts["shapes"]), _bytes(facts["bytes"])]
        for name, facts in fields.items()
    ]
    call = _call(urls, key, found)
    errors = list(map(str, found.errors))
    lines = [
        f"{'The first' if found.samples == samples else 'All'} {counted(found.samples, 'sample')}:",
        "",
        *table([["field", "count", "type", "shape", "bytes"], *rows]),
        *[_UNSORTED] * found.unsorted,
        *[_NESTED] * any(is_archive(f".{name}") for name in fields),
        *warnings(errors),
        "",
        *call,
    ]
    facts = {"samples": found.samples, "fields": fields, "unsorted": found.unsorted, "errors": errors}
    report(as_json, {**facts, "code": "\n".join(call)}, lines)


def _facts(field: FieldSurvey) -> dict[str, Any]:
    shapes, sizes = sorted(field.shapes, key=math.prod), field.sizes
    return {
        "count": len(sizes),
        "types": dict(field.types),
        "shapes": shapes if len(shapes) < 2 else [shapes[0], shapes[-1]],  # the smallest and the largest
        "bytes": {"min": min(sizes), "mean": round(sum(sizes) / len(sizes)), "max": max(sizes)},
    }


def _types(counts: dict[str, int]) -> str:
    return ", ".join(f"{kind} ({count:,})" if len(counts) > 1 else kind for kind, count in counts.items())


def _range(shapes: list[tuple[int, ...]]) -> str:
    return " to ".join("×".join(map(str, shape)) or "scalar" for shape in shapes)


def _bytes(sizes: dict[str, int]) -> str:
    return "{mean:,}".format(**sizes) + (" ({min:,} to {max:,})".format(**sizes) if sizes["min"] < sizes["max"] else "")


def _call(urls: tuple[str, ...], key: KeyRule, found: Survey) -> list[str]:
    fields, decoders, crops, tensor_batches = found.suggestion()
    entries = ", ".join(f"{name!r}: {choice}" for name, choice in decoders.items())
    arguments = [
        *[f"fields={(fields if any(' ' in field for field in fields) else ' '.join(fields))!r}"] * bool(fields),
        *[f"decoders={{{entries}}}"] * bool(decoders),
        *[f"transforms=[{', '.join(map(str, crops))}]"] * any(crops),
        *["tensor_batches=False"] * (not tensor_batches),
        *["errors='skip'"] * bool(found.errors),
        "shuffle=True",
        "batch_size=64",
        "converters='torch'",
    ]
    used = {source.partition("(")[0] for source in [*filter(None, crops), *decoders.values()] if "(" in source}
    imports = ", ".join(["from webloader import MultiWebLoader", *sorted(used)])
    shards, remark = _shards(urls)
    if key != "first_dot":
        imports, shards = f"{imports}, Source", f"Source({shards}, key={key!r})"
    lines = [f"{shards},{remark}", *[f"{argument}," for argument in arguments]]
    return [imports, "", "loader = MultiWebLoader(", *[f"    {line}" for line in lines], ")"]


def _shards(urls: tuple[str, ...]) -> tuple[str, str]:
    """The argument, and a remark. A folder's manifest gives a length too, but several may be separate sets."""
    if len(urls) > 1:
        return repr(list(map(label, urls))), ""
    files = sorted(Path(urls[0]).glob("*.json")) if os.path.isdir(urls[0]) else []
    if stats := [path for path in files if path.name.endswith("_stats.json")]:  # as img2dataset leaves them
        counts_videos = b"failed_to_subsample" in stats[0].read_bytes()  # video2dataset, whose samples are clips
        return repr(urls[0] if counts_videos else os.path.join(urls[0], "*_stats.json")), ""
    manifests = {}
    for path in map(str, files):
        with suppress(ShardError):
            manifests[path] = {os.path.abspath(shard.url) for shard in read_manifest(path, Access())}
    if not manifests:
        return repr(label(urls[0])), ""
    if list(manifests.values()) == [set(map(os.path.abspath, find_shards(urls, Access()).urls))]:
        return repr(min(manifests)), ""
    return repr(urls[0]), f"  # every shard in it; for one set, pass one of {list(manifests)[:4]!r}"
