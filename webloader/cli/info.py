"""`webloader info`: what is in the shards, and how to load it."""

from __future__ import annotations

import math
from typing import Any

import click

from ..shards.urls import label
from .output import counted, json_option, report, table, urls_argument
from .survey import FieldSurvey, Survey, survey


@click.command()
@urls_argument
@click.option("--samples", default=1000, show_default=True, type=click.IntRange(1), help="How many to look at.")
@json_option
def info(urls: tuple[str, ...], samples: int, as_json: bool) -> None:
    """Describe the fields, and print a loader call to paste."""
    found = survey(urls, samples)
    fields = {name: _facts(field) for name, field in found.fields.items()}
    rows = [
        [name, f"{facts['count']:,}", ", ".join(facts["types"]), _range(facts["shapes"]), _bytes(facts["bytes"])]
        for name, facts in fields.items()
    ]
    call = _call(urls, found)
    errors = list(map(str, found.errors))
    lines = [
        f"{'The first' if found.samples == samples else 'All'} {counted(found.samples, 'sample')}:",
        "",
        *table([["field", "count", "type", "shape", "bytes"], *rows]),
        *[f"warning: {error}" for error in errors[:3]],
        "",
        *call,
    ]
    report(as_json, {"samples": found.samples, "fields": fields, "errors": errors, "code": "\n".join(call)}, lines)


def _facts(field: FieldSurvey) -> dict[str, Any]:
    shapes, sizes = sorted(field.shapes, key=math.prod), field.sizes
    return {
        "count": len(sizes),
        "types": dict(field.types),
        "shapes": shapes if len(shapes) < 2 else [shapes[0], shapes[-1]],  # the smallest and the largest
        "bytes": {"min": min(sizes), "mean": round(sum(sizes) / len(sizes)), "max": max(sizes)},
    }


def _range(shapes: list[tuple[int, ...]]) -> str:
    return " to ".join("×".join(map(str, shape)) or "scalar" for shape in shapes)


def _bytes(sizes: dict[str, int]) -> str:
    return "{mean:,}".format(**sizes) + (" ({min:,} to {max:,})".format(**sizes) if sizes["min"] < sizes["max"] else "")


def _call(urls: tuple[str, ...], found: Survey) -> list[str]:
    suggested, names = found.arguments(), list(map(label, urls))
    crops = ", ".join("RandomResizedCrop(224)" if crop else "None" for crop in suggested["cropped"])
    arguments = [
        repr(names[0] if len(names) == 1 else names),
        *[f"fields={suggested['fields']!r}"] * bool(suggested["fields"]),
        *[f"transforms=[{crops}]"] * any(suggested["cropped"]),
        *["tensor_batches=False"] * (not suggested["tensor_batches"]),
        "shuffle=10_000",
        "batch_size=64",
        "converters='torch'",
    ]
    imports = "from webloader import MultiWebLoader" + ", RandomResizedCrop" * any(suggested["cropped"])
    return [imports, "", "loader = MultiWebLoader(", *[f"    {argument}," for argument in arguments], ")"]
