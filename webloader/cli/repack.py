"""`webloader repack`: from any shards to plain, shuffled ones."""

from __future__ import annotations

import io
import os
import sqlite3
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import click
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from ..decode.crops import CenterCrop
from ..decode.images import image_shape
from ..decode.members import Codecs
from ..errors import LoaderError, raise_if_shortage
from ..formats.writer import EncodedMembers
from ..sources.manifest import find_shards
from ..storage.access import CHUNK, DEFAULT_TIMEOUT, TAR, Access, format_of
from ..storage.specs import expand
from ..workers.pool import default_processes
from ..workers.processes import ProcessPool
from .catalog import Catalog, Extents
from .classes import Content, content, number_classes
from .conversion import as_tars
from .destination import Destination, Note, packing_options
from .output import progress, urls_argument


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

    The shards may be compressed, remote or unsorted, Parquet or JSON Lines, or a tar with a tar for each class.
    Bytes are copied as they are. Beside the new shards go a manifest, out.json, and any class names, out.classes.txt.
    """
    destination, access = Destination(pattern, maxcount, maxsize), Access()
    shards = find_shards(urls, access)
    _check_not_replaced([*expand(urls), *shards.urls], destination)
    destination.check_free(overwrite=overwrite)
    unchanged = Note("not made smaller")
    with ExitStack() as stack:
        catalog = stack.enter_context(closing(Catalog(stack.enter_context(closing(Extents(destination.disk))), key)))
        tars, counts = shards.urls, shards.counts
        if format_of(tars[0]) != TAR:
            tars, counts = as_tars(urls, stack.enter_context(destination.scratch())), None
        try:
            for number, url in progress(enumerate(tars), "Reading", len(tars)):
                catalog.add(url, counts[number] if counts else None, access)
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


# Store JPEGs at a smaller size, in worker processes.

EncodedSample = tuple[str, EncodedMembers]

_QUALITY = 90  # above it files grow fast, for differences that augmentation drowns
_TASK_SAMPLES = 32


def shrunk(samples: Iterable[EncodedSample], side: int, unchanged: Note) -> Generator[EncodedSample, None, None]:
    """The same samples in the same order. A picture that cannot be shrunk keeps its bytes, and is noted."""
    processes = default_processes()
    with closing(ProcessPool(processes, DEFAULT_TIMEOUT, None, 0)) as pool:
        for results, problems in pool.map_in_order(partial(_shrink_task, side), _tasks(samples), 3 * processes):
            for problem in problems:
                unchanged.add(problem)
            yield from results


def _tasks(samples: Iterable[EncodedSample]) -> Iterator[list[EncodedSample]]:
    task, size = [], 0
    for sample in samples:
        task.append(sample)
        size += sum(len(data) for _, data in sample[1])
        if len(task) == _TASK_SAMPLES or size >= CHUNK:
            yield task
            task, size = [], 0
    if task:
        yield task


def _shrink_task(
    side: int, task: list[EncodedSample], allocate: object, progress: Callable[[int], None]
) -> tuple[list[EncodedSample], list[str]]:
    problems = []
    for key, members in task:
        stored, kept = members.copy(), []
        for place, (field, data) in enumerate(stored):
            if content(field.lower()) == Content.PICTURE:
                try:
                    members[place] = field, _shrink(data, side)
                except Exception as error:  # each codec has classes of its own
                    raise_if_shortage(error)
                    kept.append(f"{key}.{field} ({error})")
        problems += [name + ", so it no longer lines up with its sample's JPEG" * (members != stored) for name in kept]
    return task, problems


def _shrink(data: bytes, side: int) -> bytes:
    header = JpegImageFile(io.BytesIO(data))  # refuses other formats, which may be masks that JPEG would ruin
    height, width = image_shape(data)
    shorter = min(width, height)
    if shorter <= side:
        return data
    whole = CenterCrop((height * side // shorter, width * side // shorter), resize=side)
    pixels = Codecs("gray8" if header.mode == "L" else "rgb8", {}).decoder("jpg", [whole])(data)
    # Of the metadata, only what changes how the upright pixels are shown is worth its bytes.
    profile = None if header.mode == "CMYK" else header.info.get("icc_profile")
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=_QUALITY, icc_profile=profile)
    return file.getvalue()
