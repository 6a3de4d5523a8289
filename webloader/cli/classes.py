"""Number classes, and tell a class's samples from the notes that lie among them."""

from __future__ import annotations

import difflib
import re
import unicodedata
from collections import Counter
from collections.abc import Collection
from enum import IntEnum
from itertools import dropwhile
from pathlib import Path, PurePosixPath

import click

from ..samples.fields import LEFT_AS_BYTES, extension, is_image
from ..sources.tables import read_list, read_whole
from ..storage.access import Access, Unreadable
from .output import plain, some

_OTHER_PICTURES = {"heic", "heif", "jxl", *(name for name, decoder in LEFT_AS_BYTES.items() if decoder == "rgb8")}
_NOTES = frozenset("txt text md rst csv tsv json jsonl xml yaml yml html pdf log nfo py sh".split())
_HEADING = re.compile(r":$|(\b|_)(class|classes|labels?|(class)?names?|category|categories|list)\b", re.I).search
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


def class_of(key: str, listed: Collection[str]) -> str:
    """A sample's top folder, or the deepest of its folders that a list names."""
    return next((str(f) for f in PurePosixPath(key).parents if str(f) in listed), key.partition("/")[0])


def read_classes(given: Path) -> list[str]:
    try:
        return read_list(read_whole(str(given.absolute()), Access(), lambda: None))
    except (ValueError, Unreadable) as error:
        raise ValueError(f"{given}: {error}") from None


def number_classes(present: Collection[str], given: Path | None, empty: Collection[str] = ()) -> dict[str, int]:
    """Each class's number: in sorted order, or as the `given` list has it. An `empty` folder keeps its place."""
    names = _listed(given, present) if given else _sorted({*present, *empty})
    if absent := [f"{name!r} is class {number}" for number, name in enumerate(names) if name not in present]:
        click.echo(plain(f"warning: some classes have no samples here: {some(absent)}"), err=True)
    return {name: number for number, name in enumerate(names)}


def _sorted(names: Collection[str]) -> list[str]:
    if not all(name.isascii() and name.isdigit() for name in names):
        return sorted(names)
    by_number = sorted(names, key=int)
    numbers = list(map(int, by_number))
    if numbers != list(range(len(names))) and (by_number != sorted(names) or not numbers[0]):
        raise ValueError(
            f"The classes {some(by_number)} are numbers, but not 0 to {len(names) - 1}, so their labels are unclear. "
            "Pass --classes with a list of them all, in the order of their labels."
        )
    return by_number


def _listed(given: Path, present: Collection[str]) -> list[str]:
    spellings = {_comparable(name): name for name in present}
    typed = [
        line if line in present else spellings.get(_comparable(line), line.strip()) for line in read_classes(given)
    ]
    below_comments = dropwhile(lambda name: name.startswith("#") and name not in present, typed)
    names = [name for name in below_comments if name in present or name.partition(" ")[0] != "#"]
    if unlisted := set(present) - set(names):
        similar = difflib.get_close_matches(min(unlisted), names, 1, 0)
        nearest = f" Its nearest line is {similar[0][:60]!r}." if similar else ""
        raise ValueError(f"{given} does not list the class {min(unlisted)!r}.{nearest} Add it. {_FORMAT}")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"{given} lists the class {repeated[0]!r} twice, so it has no one number. Remove one line.")
    if names[0] not in present and _HEADING(names[0]):
        raise ValueError(f"{given} starts with the heading {names[0]!r}, which would be class 0. {_FORMAT}")
    return names


def _comparable(name: str) -> str:
    """macOS stores the accents of a folder's name apart from their letters, and keyboards do not."""
    return unicodedata.normalize("NFC", name.strip())
