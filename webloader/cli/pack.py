"""`webloader pack`: from a folder to shuffled shards."""

from __future__ import annotations

import itertools
import os
from collections import Counter
from pathlib import Path

import click

from ..order.seeds import permutation
from ..tar.manifest import write_manifest
from ..tar.writer import ShardWriter
from .folder import group_files, list_files
from .output import counted, json_option, progress, report


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("pattern")
@click.option("--maxcount", default=10_000, show_default=True, help="The most samples in a shard.")
@click.option("--maxsize", default=500_000_000, show_default=True, help="The most bytes in a shard.")
@click.option("--seed", default=0, show_default=True, help="Of the shuffle.")
@click.option(
    "--classes", "given", type=click.Path(exists=True, path_type=Path), help="Number classes as this list does."
)
@click.option("--no-classes", is_flag=True, help="Do not take subfolders for classes.")
@click.option("--overwrite", is_flag=True, help="Replace what an earlier run wrote.")
@json_option
def pack(
    folder: Path,
    pattern: str,
    maxcount: int,
    maxsize: int,
    seed: int,
    given: Path | None,
    no_classes: bool,
    overwrite: bool,
    as_json: bool,
) -> None:
    """Pack a folder into shuffled shards, such as out-%03d.tar.

    FOLDER has a subfolder for each class, or files that share a stem (0.jpg, 0.txt). Bytes are copied as they
    are. Beside the shards go a manifest, out.json, and the class names, out.classes.txt.
    """
    writer = ShardWriter(pattern, maxcount, maxsize)
    name = os.path.basename(pattern).partition("%")[0].rstrip("-_.") or "shardindex"
    manifest, class_list = (Path(pattern % 0).with_name(name + suffix) for suffix in (".json", ".classes.txt"))
    earlier = {path.resolve() for path in (manifest, class_list) if path.exists()}
    earlier |= _numbered(pattern)

    found = [path for path in list_files(folder) if not earlier or (folder / path).resolve() not in earlier]
    paths = [path for path in found if path.suffix[1:]]
    by_class = not no_classes and _looks_classified(paths)
    paths = [path for path in paths if len(path.parts) > 1 or not by_class]
    if not paths:
        raise ValueError(f"{folder} holds no files to pack.")
    if earlier and not overwrite:
        raise ValueError(f"{min(earlier)} exists. Pass --overwrite, or choose another pattern.")
    classes = _classes(paths, given) if by_class else {}
    samples = list(group_files(paths, one_image=by_class).items())

    manifest.unlink(missing_ok=True)  # it must never describe half-replaced shards
    with writer:
        for number in progress(permutation(len(samples), ("pack", seed)), "Packing", len(samples)):
            key, files = samples[number]
            label = {"cls": classes[key.partition("/")[0]]} if by_class else {}
            writer.write({"__key__": key, **label, **{f: (folder / path).read_bytes() for f, path in files.items()}})
    for stale in earlier - {Path(path).resolve() for path in writer.counts}:
        stale.unlink(missing_ok=True)
    if classes:
        class_list.write_text("".join(f"{name}\n" for name in classes), "utf-8", "surrogateescape")
    write_manifest(str(manifest), writer.counts.items())

    fields = Counter(field for _, files in samples for field in [*files, *["cls"] * by_class])
    left_out = sorted(map(str, set(found) - set(paths)))
    some = ", ".join([*classes][:5] + ["..."] * (len(classes) > 5))
    facts = {"samples": len(samples), "shards": list(writer.counts), "manifest": str(manifest), "fields": fields}
    lines = [
        f"{counted(len(samples), 'sample')} in {counted(len(writer.counts), 'shard')}, listed in {manifest}",
        "fields: " + ", ".join(f"{field} ({count:,})" for field, count in fields.most_common(12)),
        *[f"{counted(len(classes), 'class')} ({some}), named in {class_list}"] * by_class,
        *[f"left out, with no extension or no class: {', '.join(left_out[:5])} ({len(left_out):,} in all)"]
        * bool(left_out),
    ]
    report(as_json, {**facts, "classes": list(classes), "left_out": left_out}, lines)


def _numbered(pattern: str) -> set[Path]:
    """The files that the pattern names, also those after a gap."""
    paths = (Path(pattern % number) for number in itertools.count())
    blocks = iter(lambda: {path.resolve() for path in itertools.islice(paths, 1000) if path.exists()}, set())
    return set().union(*blocks)


def _looks_classified(paths: list[Path]) -> bool:
    nested = sum(len(path.parts) > 1 for path in paths)
    return 2 * nested > len(paths) and not any(path.suffix.lower() == ".cls" for path in paths)


def _classes(paths: list[Path], given: Path | None) -> dict[str, int]:
    present = sorted({path.parts[0] for path in paths})
    names = given.read_text("utf-8-sig", "surrogateescape").splitlines() if given else present
    if unknown := set(present) - set(names):
        raise ValueError(f"{given} does not list the class {min(unknown)!r}. Add it, or remove its folder.")
    return {name: number for number, name in enumerate(names)}
