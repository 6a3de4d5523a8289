"""`webloader show`: a contact sheet."""

from __future__ import annotations

import os
from typing import Any

import click
from PIL import Image

from ..decode.video import Video
from ..loader.dataset import ShardDataset
from ..loader.loaders import WebLoader
from ..loader.sheet import contact_sheet, thumbnail
from ..samples.fields import KEY, LABELS, extension, is_image, member_type
from ..sources.source import KeyRule, Source
from .output import counted, json_option, report, urls_argument, warnings
from .survey import media_decoders, survey


@click.command()
@urls_argument
@click.option("-o", "--output", required=True, type=click.Path(dir_okay=False), help="The picture, such as sheet.png.")
@click.option("--samples", default=32, show_default=True, type=click.IntRange(1, 1024), help="How many to show.")
@click.option(
    "--key",
    "keys",
    multiple=True,
    help="Show this sample. Repeat it for several. The value last_dot says where keys end.",
)
@click.option("--field", help="The image or video field to show.")
@click.option("--overwrite", is_flag=True, help="Replace the picture if it exists.")
@json_option
def show(
    urls: tuple[str, ...],
    output: str,
    samples: int,
    keys: tuple[str, ...],
    field: str | None,
    overwrite: bool,
    as_json: bool,
) -> None:
    """Draw the first samples, or chosen ones, with their keys and labels."""
    if os.path.splitext(output)[1].lower() not in Image.registered_extensions():
        raise ValueError(f"{output} must end in a picture's extension, such as .png.")
    if os.path.exists(output) and not overwrite:
        raise ValueError(f"{output} exists. Pass --overwrite, or choose another name.")
    rule: KeyRule = "last_dot" if "last_dot" in keys else "first_dot"
    source, keys = Source(urls, key=rule), tuple(key for key in keys if key not in ("first_dot", "last_dot"))
    clips = {name: choice for name, choice in media_decoders(frames=1).items() if isinstance(choice, Video)}
    surveyed = survey(source, samples, clips).fields
    found = list(_fields_of(source, keys) if keys else surveyed)
    columns = [name for name, own in surveyed.items() if name in found and (own.image or own.video)]
    drawable = [name for name in found if is_image(name) or extension(name) in clips or name in columns]
    images = [field] if field else sorted(drawable, key=len)
    if not images or not all(is_image(name) or name in drawable for name in images):
        raise ValueError(f"There is no image or video field to show among {found}.")
    labels = [name for kind in ("integer", "text", "json") for name in found if member_type(name) == kind]
    labels += [name for kind in ("int", "str") for name, own in surveyed.items() if kind in own.types]
    fields = [KEY, ";".join(images), ";".join(labels or ["cls"]) + "?"]
    options: dict[str, Any] = {"fields": fields, "decode": "PIL", "transforms": [None, thumbnail, None]}
    options["decoders"] = clips if any(name in clips or not is_image(name) for name in images) else None
    if keys:
        tiles, skipped = ShardDataset(urls, key=rule, **options).__getitems__(keys), []
    else:
        loader = WebLoader(source, samples, errors="skip", world_size=1, **options)
        tiles, skipped = list(loader), loader.stats().skipped
    os.makedirs(os.path.dirname(output) or ".", exist_ok=True)
    contact_sheet(tiles).save(output)
    report(
        as_json,
        {"output": output, "keys": [key for key, _, _ in tiles], "errors": list(map(str, skipped))},
        [f"{counted(len(tiles), 'sample')} in {output}", *warnings(skipped)],
    )


def _fields_of(source: Source, keys: tuple[str, ...]) -> dict[str, None]:
    dataset = ShardDataset(source.urls, key=source.key, decode=False)
    try:
        return {field: None for key in keys for field in dataset[key] if field not in LABELS}
    except KeyError as error:
        raise ValueError(error.args[0] if error.args[0] not in keys else f"No sample has the key {error}.") from None
