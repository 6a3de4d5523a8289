"""`webloader show`: a contact sheet."""

from __future__ import annotations

import math
import os
from typing import Any

import click
from PIL import Image, ImageDraw, ImageFont, ImageOps

from ..decode.video import Video
from ..loader.dataset import ShardDataset
from ..loader.loaders import WebLoader
from ..samples.fields import KEY, LABELS, extension, is_image, member_type
from ..sources.source import KeyRule, Source
from .output import counted, json_option, plain, report, urls_argument, warnings
from .survey import media_decoders, survey

_SIDE, _MARGIN, _LINE = 160, 8, 15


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
    found = list(_fields_of(source, keys) if keys else survey(source, samples).fields)
    clips = {name: choice for name, choice in media_decoders(frames=1).items() if isinstance(choice, Video)}
    drawable = [name for name in found if is_image(name) or extension(name) in clips]
    images = [field] if field else sorted(drawable, key=len)
    if not images or not all(is_image(name) or name in drawable for name in images):
        raise ValueError(f"There is no image or video field to show among {found}.")
    labels = [name for kind in ("integer", "text", "json") for name in found if member_type(name) == kind]
    fields = [KEY, ";".join(images), ";".join(labels or ["cls"]) + "?"]
    options: dict[str, Any] = {"fields": fields, "decode": "PIL", "transforms": [None, _thumbnail, None]}
    options["decoders"] = {extension(name): clips[extension(name)] for name in images if extension(name) in clips}
    if keys:
        tiles, skipped = ShardDataset(urls, key=rule, **options).__getitems__(keys), []
    else:
        loader = WebLoader(source, samples, errors="skip", world_size=1, **options)
        tiles, skipped = list(loader), loader.stats().skipped
    os.makedirs(os.path.dirname(output) or ".", exist_ok=True)
    _sheet(tiles).save(output)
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


def _thumbnail(picture: Any) -> Image.Image:
    image = picture if isinstance(picture, Image.Image) else Image.fromarray(picture[0])  # a video's middle frame
    # Small pictures keep their hard pixels.
    method = Image.Resampling.NEAREST if max(image.size) <= _SIDE // 2 else Image.Resampling.LANCZOS
    scale = _SIDE / max(image.size)
    image = image.resize((max(round(image.width * scale), 1), max(round(image.height * scale), 1)), method)
    return ImageOps.pad(image, (_SIDE, _SIDE), method, "#eeeeee")


def _sheet(tiles: list[Any]) -> Image.Image:
    columns = min(len(tiles), max(8, math.isqrt(len(tiles))))
    width, height = _SIDE + _MARGIN, _SIDE + 2 * _LINE + _MARGIN + 2
    sheet = Image.new("RGB", (columns * width + _MARGIN, -(-len(tiles) // columns) * height + _MARGIN), "white")
    draw = ImageDraw.Draw(sheet)
    draw.font = ImageFont.load_default(12)
    for number, (key, image, label) in enumerate(tiles):
        left, top = _MARGIN + number % columns * width, _MARGIN + number // columns * height
        sheet.paste(image, (left, top))
        draw.text((left, top + _SIDE + 2), _fitted(draw, plain(key), keep_end=True), "#666666")
        draw.text((left, top + _SIDE + 2 + _LINE), _fitted(draw, plain("" if label is None else label)), "black")
    return sheet


def _fitted(draw: ImageDraw.ImageDraw, text: str, *, keep_end: bool = False) -> str:
    text = text.encode("ascii", "backslashreplace").decode()  # Pillow's own font has no other letters
    shown, length = text[:200], min(len(text), 80)
    while draw.textlength(shown) > _SIDE:
        length -= 1
        shown = "..." + text[-length:] if keep_end else text[:length] + "..."
    return shown
