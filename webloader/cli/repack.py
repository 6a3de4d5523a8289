"""`webloader repack`: from any shards to plain, shuffled ones."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Iterable
from contextlib import ExitStack, closing
from pathlib import Path

import click

from ..errors import LoaderError
from ..sources.manifest import find_shards
from ..storage.access import Access
from ..storage.specs import expand
from .catalog import Catalog
from .classes import number_classes
from .destination import Destination, Note, packing_options
from .extents import Extents
from .output import progress, urls_argument
from .shrink import shrunk


@click.command()
@urls_argument
@click.option("--shorter-side", type=click.IntRange(1), help="Shrink larger JPEGs to this many pixels.")
@packing_options
def repack(
    urls: tuple[str, ...],
    pattern: str,
    shorter_side: int | None,
    maxcount: int,
    maxsize: int,
    seed: int,
    given: Path | None,
    no_classes: bool,
    overwrite: bool,
    key: str,
    as_json: bool,
) -> None:
    """Shuffle all samples of any shards into new ones, such as out-%03d.tar.

    The shards may be compressed, remote or unsorted, or be a tar with a tar for each class. Bytes are copied as
    they are. Beside the new shards go a manifest, out.json, and any class names, out.classes.txt.
    """
    destination, access = Destination(pattern, maxcount, maxsize), Access()
    shards = find_shards(urls, access)
    _check_not_replaced([*expand(urls), *shards.urls], destination)
    destination.check_free(overwrite=overwrite)
    unchanged = Note("not made smaller")
    with ExitStack() as stack:
        # The output's disk has room for a copy of the data, which the system's temporary folder seldom has.
        folder = next(filter(Path.is_dir, destination.manifest.absolute().parents))
        catalog = stack.enter_context(closing(Catalog(stack.enter_context(closing(Extents(folder))), key)))
        try:
            for number, url in progress(enumerate(shards.urls), "Reading", len(shards.urls)):
                catalog.add(url, shards.counts[number] if shards.counts else None, access)
            classes = _classes(set() if no_classes else catalog.find_classes(), given)
            if not (count := catalog.shuffle(seed)):
                raise LoaderError("The shards hold no samples.")
            samples = catalog.samples(classes)
            if shorter_side:
                samples = stack.enter_context(closing(shrunk(samples, shorter_side, unchanged)))
            destination.fill(samples, count, classes)
        except sqlite3.OperationalError as error:
            raise OSError(f"The list of members cannot be kept: {error}. Set TMPDIR to a folder with room.") from None
    destination.report(as_json, left_out=catalog.left_out, renamed=catalog.renamed, not_shrunk=unchanged)


def _check_not_replaced(inputs: Iterable[str], destination: Destination) -> None:
    earlier = set(map(os.path.realpath, destination.earlier))
    for path in inputs:
        if os.path.realpath(path) in earlier:
            raise ValueError(f"{path} is read from, and would be replaced. Choose another pattern.")


def _classes(present: set[str], given: Path | None) -> dict[str, int]:
    if given and not present:
        raise ValueError(
            "--classes numbers inner tars, so it needs a tar of tars, no .cls members and no --no-classes. "
            "Leave it out."
        )
    return number_classes(present, given)
