"""Find the samples in a folder of files."""

from __future__ import annotations

import os
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from ..samples.fields import extension, is_image
from .classes import Content, content, main_content

Files = dict[str, Path]  # a sample's fields, and their paths within the folder
Attached = Mapping[Path, Files]  # files that go into another's sample, whatever their stems

_CLUTTER = {"__MACOSX", "Thumbs.db", "desktop.ini"}
_MOST_FIELDS = 8
_MASK = re.compile(r"(.+)[_-](masks?|labels?|seg|segmentation|gt|depth|matte)", re.IGNORECASE).fullmatch


def list_files(folder: Path) -> list[Path]:
    def fail(error: OSError) -> None:
        raise error

    found = []
    for root, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        here = Path(root)
        above = {parent.resolve() for parent in (here, *here.parents)}  # a link to one of these would loop
        folders[:] = [name for name in folders if is_visible(name) and (here / name).resolve() not in above]
        found += [(here / name).relative_to(folder) for name in names if is_visible(name)]
    return sorted(found)


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in _CLUTTER


def looks_classified(paths: list[Path]) -> bool:
    nested = sum(len(path.parts) > 1 for path in paths)
    return 2 * nested > len(paths) and not any(path.suffix.lower() == ".cls" for path in paths)


def empty_folders(folder: Path) -> set[str]:
    subfolders = (path for path in folder.iterdir() if path.is_dir() and is_visible(path.name))
    return {path.name for path in subfolders if not any(map(is_visible, os.listdir(path)))}


def download_reports(paths: list[Path]) -> set[Path]:
    """The counts and the table that img2dataset leaves beside each folder."""
    folders = {path.parent for path in paths}
    counts = {path for path in paths if path.with_name(path.name.removesuffix("_stats.json")) in folders}
    return counts | {path.with_name(path.name.replace("_stats.json", ".parquet")) for path in counts}


def field_of(role: str, path: Path) -> str:
    return _field([re.sub(r"\W+", "_", role), path.suffix[1:]])


def named_after_others(paths: list[Path]) -> dict[Path, Files]:
    """For a picture such as a.jpg, its a_mask.png, and its a.jpg.txt if the formats vary and so make no one field."""
    pictures = {path for path in paths if content(path.suffix[1:].lower()) == Content.PICTURE}
    by_stem = {path.with_suffix(""): path for path in sorted(pictures, reverse=True)}
    found: defaultdict[Path, Files] = defaultdict(dict)
    notes = [path for path in paths if path.with_suffix("") in pictures and path not in pictures]
    is_mixed = len({_field(path.name.split(".")[-2:-1]) for path in notes}) > 1
    for path in notes if is_mixed else ():
        found[path.with_suffix("")][_field([path.suffix[1:]])] = path
    for path in paths:
        if (mask := _MASK(path.stem)) and (picture := by_stem.get(path.parent / mask[1])):
            found[picture][field_of(mask[2], path)] = path
    return found


def class_samples(paths: list[Path], attached: Attached, *, last_dot: bool) -> dict[str, Files]:
    """The samples in subfolders, less side files such as a class's notes."""
    pictures = {path for path in paths if is_image(path.suffix[1:].lower())}
    samples = _group([path for path in paths if len(path.parts) > 1], attached, pictures, last_dot=last_dot)
    contents = {key: max(map(content, files)) for key, files in samples.items()}
    least = main_content(Counter(contents.values()))
    return {key: files for key, files in samples.items() if contents[key] >= least}


def flat_samples(
    paths: list[Path], attached: Attached, described: Collection[Path], *, last_dot: bool
) -> dict[str, Files]:
    """The samples of a folder without classes. Among pairs, a note like README.md is none.

    Of the files that are `described` by a row, each is a sample.
    """
    samples = _group(paths, attached, described, last_dot=last_dot)
    fields = {field for files in _pairs(samples) for field in files}
    return {
        key: files
        for key, files in samples.items()
        if not fields or not fields.isdisjoint(files) or max(map(content, files)) > Content.NOTE
    }


def incomplete(samples: dict[str, Files]) -> list[Path]:
    """A file of each sample that has fewer files than is usual."""
    usual = max(statistics.multimode(map(len, _pairs(samples))), default=0)
    return [min(files.values()) for files in samples.values() if len(files) < usual]


def renamed(samples: dict[str, Files]) -> list[str]:
    """The keys that are not the start of their files' names."""
    return [
        key for key, files in samples.items() if not any(p.as_posix().startswith(f"{key}.") for p in files.values())
    ]


def _pairs(samples: dict[str, Files]) -> list[Files]:
    """The samples with several files, if they make up the folder."""
    pairs = [files for files in samples.values() if len(files) > 1]
    return pairs if 2 * sum(map(len, pairs)) >= sum(map(len, samples.values())) else []


def _group(paths: list[Path], attached: Attached, apart: Collection[Path], *, last_dot: bool) -> dict[str, Files]:
    """Files that share a stem are one sample, but a.jpg and a.png are two if both are to be kept `apart`."""
    samples: dict[str, Files] = {}
    for stem, files in _by_stem(paths, apart, set() if last_dot else _compound_fields(paths)):
        key = base = (stem.parent / (stem.name if last_dot else stem.name.replace(".", "_"))).as_posix()
        copies = 1
        while key in samples:
            copies += 1
            key = f"{base}~{copies}"
        for own, path in list(files.items()):
            files |= {f"{own}.{name}" if name in files else name: more for name, more in attached.get(path, {}).items()}
        samples[key] = files
    return samples


def _by_stem(paths: list[Path], apart: Collection[Path], compound: set[str]) -> Iterator[tuple[Path, Files]]:
    stems: defaultdict[Path, list[Files]] = defaultdict(list)
    for path in paths:
        stem, field = _split(path.name, compound)
        candidates = stems[path.with_name(stem)]
        files = next((files for files in candidates if not _clashes(field, path, files, apart)), None)
        if files is None:
            candidates.append(files := {})
        files[field] = path
    return ((stem, files) for stem, candidates in stems.items() for files in candidates)


def _clashes(field: str, path: Path, files: Files, apart: Collection[Path]) -> bool:
    leading = [name for name, own in (*files.items(), (field, path)) if own in apart and "." not in name]
    return field in files or len(leading) > 1


def _split(name: str, compound: Collection[str]) -> tuple[str, str]:
    """A stem and a field: the longest of the `compound` fields that the name ends in, or else its extension."""
    parts = name.split(".")
    fields = ((at, _field(parts[at:])) for at in range(1, len(parts)))
    last = len(parts) - (2 if parts[-1].lower() == "gz" and len(parts) > 2 else 1)
    return next((".".join(parts[:at]), field) for at, field in fields if at == last or field in compound)


def _field(parts: list[str]) -> str:
    return ".".join("jpg" if part == "jpeg" else part for part in map(str.lower, parts))


def _compound_fields(paths: list[Path]) -> set[str]:
    """Fields like the mask.png of 0.jpg with 0.mask.png, and unlike the 1.jpg of cat.1.jpg."""
    stems: defaultdict[Path, set[str]] = defaultdict(set)
    for path in paths:
        stem, *parts = path.name.split(".")
        stems[path.with_name(stem)].add(_field(parts))
    shared: Counter[str] = Counter()  # how many stems have the field among others
    added: Counter[str] = Counter()  # and how many have it as another format beside a plain file
    for fields in stems.values():
        if 1 < len(fields) <= _MOST_FIELDS and all(field[:1].isalpha() for field in fields):
            shared.update(fields)
            if any("." not in field for field in fields):
                added.update(field for field in fields if extension(field) not in fields)
    # Two stems rule out chance, unless the folder has hardly more. A third leaves room for strays and gaps.
    third = len(stems) / 3
    return {field for field in shared if shared[field] >= max(2, third) or added[field] >= min(2, third)}
