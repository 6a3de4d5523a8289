"""Number classes, and tell a class's samples from the notes that lie among them."""

from __future__ import annotations

import difflib
import unicodedata
from collections import Counter
from collections.abc import Collection
from enum import IntEnum
from pathlib import Path

import click

from ..tar.fields import LEFT_AS_BYTES, extension, is_image
from .output import plain, some

_OTHER_PICTURES = {"heic", "heif", "jxl", *(name for name, decoder in LEFT_AS_BYTES.items() if decoder == "rgb8")}
_NOTES = frozenset("txt text md rst csv tsv json jsonl xml yaml yml html pdf log nfo py sh".split())
_HEADINGS = frozenset("class classes classname classnames label labels name names category categories".split())
_FORMAT = "The list must be UTF-8 text with one class name on each line, and nothing else."


class Content(IntEnum):
    """What a field holds. A sample counts as the highest among its fields."""

    NOTE = 0
    DATA = 1
    PICTURE = 2


def content(field: str) -> Content:
    if is_image(field) or extension(field) in _OTHER_PICTURES:
        return Content.PICTURE
    return Content.NOTE if extension(field) in _NOTES else Content.DATA


def main_content(samples: Counter[Content]) -> Content:
    """What the dataset is made of: the highest content that a third of its samples reach. Below it are side files."""
    return max(
        level for level in Content if 3 * sum(n for kind, n in samples.items() if kind >= level) >= samples.total()
    )


def number_classes(present: Collection[str], given: Path | None) -> dict[str, int]:
    """Each class's number: in sorted order, or as the `given` list has it."""
    names = _listed(given, present) if given else sorted(present)
    return {name: number for number, name in enumerate(names)}


def _listed(given: Path, present: Collection[str]) -> list[str]:
    spellings = {_comparable(name): name for name in present}
    lines = given.read_text("utf-8-sig", "surrogateescape").splitlines()
    typed = [line if line in present else spellings.get(_comparable(line), line.strip()) for line in lines]
    names = [name for name in typed if name in present or name.partition(" ")[0] not in ("", "#")]
    if unlisted := set(present) - set(names):
        similar = difflib.get_close_matches(min(unlisted), names, 1, 0)
        nearest = f" Its nearest line is {similar[0][:60]!r}." if similar else ""
        raise ValueError(f"{given} does not list the class {min(unlisted)!r}.{nearest} Add it. {_FORMAT}")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"{given} lists the class {repeated[0]!r} twice, so it has no one number. Remove one line.")
    empty = [name for name in names if name not in present]
    if names[0] in empty and "".join(filter(str.isalpha, names[0].lower())) in _HEADINGS:
        raise ValueError(f"{given} starts with the heading {names[0]!r}, which would be class 0. {_FORMAT}")
    if empty:  # usual in a validation set, but a stray line would shift every number after it
        numbers = [f"{name!r} is class {number}" for number, name in enumerate(names) if name not in present]
        click.echo(plain(f"warning: {given} lists classes that have no samples here: {some(numbers)}"), err=True)
    return names


def _comparable(name: str) -> str:
    """macOS stores the accents of a folder's name apart from their letters, and keyboards do not."""
    return unicodedata.normalize("NFC", name.strip())
