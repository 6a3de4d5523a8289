"""`webloader pack`: from a folder to shuffled shards."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import click

from ..order.seeds import permutation
from ..tar.encoders import encode
from ..tar.writer import Members
from .classes import class_of, number_classes, read_classes
from .destination import LEFT_OUT, RENAMED, Destination, Note, packing_options
from .folder import (
    Files,
    class_samples,
    download_reports,
    empty_folders,
    flat_samples,
    incomplete,
    list_files,
    looks_classified,
    named_after_others,
    renamed,
)
from .metadata import is_metadata, read_metadata
from .output import plain, some

_SPLITS = frozenset("train training val valid validation dev test testing".split())
_PARTS = frozenset("images imgs labels masks annotations captions".split())


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@packing_options
def pack(
    folder: Path,
    pattern: str,
    maxcount: int,
    maxsize: int,
    seed: int,
    given: Path | None,
    no_classes: bool,
    overwrite: bool,
    key: str,
    as_json: bool,
) -> None:
    """Pack a folder into shuffled shards, such as out-%03d.tar.

    FOLDER has a subfolder for each class, or files that share a stem (0.jpg, 0.txt). Bytes are copied as they
    are. Beside the shards go a manifest, out.json, and the class names, out.classes.txt.
    """
    destination = Destination(pattern, maxcount, maxsize)
    earlier = {path.resolve() for path in destination.earlier}
    found = [path for path in list_files(folder) if not earlier or (folder / path).resolve() not in earlier]
    tables = [path for path in found if is_metadata(path)]
    reports = download_reports(found)
    paths = [path for path in found if path.suffix[1:] and not is_metadata(path) and path not in reports]
    if not paths:
        raise ValueError(f"{folder} holds no files to pack.")
    metadata, attached = read_metadata(folder, tables, paths), named_after_others(paths)
    for path, files in metadata.attached.items():
        attached[path] = files or attached.get(path, {})
    members = {path for files in attached.values() for path in files.values()}
    paths = [path for path in paths if path not in members or path in metadata.rows]
    subfolders = {path.parts[0] for path in paths if len(path.parts) > 1}
    holds_all = bool(tables) and len(subfolders) == 1  # such as images/, which is no class
    by_class = not (no_classes or reports or holds_all) and looks_classified(paths)
    if given and not by_class:
        raise ValueError(
            "--classes numbers subfolders, so it needs a subfolder for each class, no .cls files and no --no-classes. "
            f"Sort the files of {folder} into such folders, or leave it out."
        )
    _warn_of_layout(subfolders, by_class=by_class)
    destination.check_free(overwrite=overwrite)
    if by_class:
        samples = class_samples(paths, attached, last_dot=key == "last_dot")
    else:
        samples = flat_samples(paths, attached, metadata.rows, last_dot=key == "last_dot")
    rows = ((key, next(filter(None, map(metadata.rows.get, files.values())), None)) for key, files in samples.items())
    records = {key: row for key, row in rows if row}
    if clash := next((samples[key]["json"] for key in records if "json" in samples[key]), None):
        raise ValueError(
            f"{folder / clash} would be the same member as its sample's row of metadata. Keep one of them."
        )
    listed = set(map(str.strip, read_classes(given))) if given else set()
    class_names = {key: class_of(key, listed) for key in samples} if by_class else {}
    empty = {
        name
        for name in empty_folders(folder)
        if (folder / name).resolve() not in destination.manifest.resolve().parents
    }
    classes = number_classes(set(class_names.values()), given, empty) if by_class else {}
    labels = {key: classes[name] for key, name in class_names.items()}
    destination.fill(_shuffled(folder, samples, records, labels, seed), len(samples), classes)
    left_out = set(found).difference(tables, *(files.values() for files in samples.values()))
    without_row = [min(files.values()) for key, files in samples.items() if tables and key not in records]
    destination.report(
        as_json,
        left_out=Note(LEFT_OUT, left_out),
        incomplete=Note("packed without a file that most samples have", incomplete(samples)),
        renamed=Note(f"given a key that is not their file's name, {RENAMED}", renamed(samples)),
        without_row=Note("packed without a row of metadata", without_row),
        unused_rows=Note("named in the metadata, but not packed", metadata.unused),
    )


def _warn_of_layout(subfolders: set[str], *, by_class: bool) -> None:
    names, listed = {name.lower() for name in subfolders}, some(sorted(subfolders))
    if by_class and names and names <= _SPLITS:
        click.echo(plain(f"warning: {listed} look like splits, but become the classes. Pack each by itself."), err=True)
    elif len(names) > 1 and names <= _PARTS:
        advice = "Only files that lie side by side and share a stem, as 0.jpg and 0.mask.png do, make one sample."
        click.echo(plain(f"warning: the files of {listed} are not paired. {advice}"), err=True)


def _shuffled(
    folder: Path, samples: dict[str, Files], records: dict[str, bytes], labels: dict[str, int], seed: int
) -> Iterator[tuple[str, Members]]:
    keys = list(samples)
    for number in permutation(len(keys), ("pack", seed)):
        key = keys[number]
        label = [("cls", b"%d" % labels[key])] if labels else []
        record = [("json", records[key])] if key in records else []
        files = [(field, encode(field, (folder / path).read_bytes())) for field, path in samples[key].items()]
        yield key, label + record + files
