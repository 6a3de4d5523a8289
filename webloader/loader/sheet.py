"""Contact sheets: pictures side by side, each with its key and label."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

Tile = tuple[str, Image.Image, Any]  # a key, a thumbnail and a label

_SIDE, _MARGIN, _LINE = 160, 8, 15


def thumbnail(picture: Any) -> Image.Image:
    """Of a PIL image, or of a clip of one frame."""
    image = picture if isinstance(picture, Image.Image) else Image.fromarray(picture[0])
    # Small pictures keep their hard pixels.
    method = Image.Resampling.NEAREST if max(image.size) <= _SIDE // 2 else Image.Resampling.LANCZOS
    scale = _SIDE / max(image.size)
    image = image.resize((max(round(image.width * scale), 1), max(round(image.height * scale), 1)), method)
    return ImageOps.pad(image, (_SIDE, _SIDE), method, "#eeeeee")


def contact_sheet(tiles: Sequence[Tile]) -> Image.Image:
    columns = min(len(tiles), max(8, math.isqrt(len(tiles))))
    width, height = _SIDE + _MARGIN, _SIDE + 2 * _LINE + _MARGIN + 2
    sheet = Image.new("RGB", (columns * width + _MARGIN, -(-len(tiles) // columns) * height + _MARGIN), "white")
    draw = ImageDraw.Draw(sheet)
    draw.font = ImageFont.load_default(12)
    for number, (key, image, label) in enumerate(tiles):
        left, top = _MARGIN + number % columns * width, _MARGIN + number // columns * height
        sheet.paste(image, (left, top))
        draw.text((left, top + _SIDE + 2), _fitted(draw, key, keep_end=True), "#666666")
        draw.text((left, top + _SIDE + 2 + _LINE), _fitted(draw, "" if label is None else str(label)), "black")
    return sheet


def _fitted(draw: ImageDraw.ImageDraw, text: str, *, keep_end: bool = False) -> str:
    text = ascii(text[-200:] if keep_end else text[:200])[1:-1].replace(
        "\\'", "'"
    )  # Pillow's own font has no other letters
    shown, length = text, min(len(text), 80)
    while draw.textlength(shown) > _SIDE:
        length -= 1
        shown = "..." + text[-length:] if keep_end else text[:length] + "..."
    return shown


def text_tile(text: str) -> Image.Image:
    draw = ImageDraw.Draw(tile := Image.new("RGB", (_SIDE, _SIDE), "#eeeeee"))
    lines = textwrap.wrap(text[:400].encode("ascii", "backslashreplace").decode(), 25, max_lines=10, placeholder="...")
    draw.multiline_text((3, 3), "\n".join(lines), "black", ImageFont.load_default(11))
    return tile


def curve_tile(values: np.ndarray) -> Image.Image:
    """Each column of pixels spans the values that fall into it, as a sound editor draws them."""
    draw = ImageDraw.Draw(tile := Image.new("RGB", (_SIDE, _SIDE), "#eeeeee"))
    heights = (1 - values / (abs(values).max() or 1)) * (_SIDE - 1) / 2
    for column, part in enumerate(np.array_split(heights, _SIDE)):
        draw.line((column, part.min(), column, part.max()), "#336699")
    return tile
