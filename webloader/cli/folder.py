"""Find the samples in a folder of files."""

from __future__ import annotations

import os
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

from ..tar.fields import extension, is_image
from .classes import Content, content, main_content

Files = dict[str, Path]  # a sample's fields, and their paths within the folder

_CLUTTER = {"__MACOSX", "Thumbs.db", "desktop.ini"}
_MOST_FIELDS = 8


def list_files(folder: Path) -> list[Path]:
    def fail(error: OSError) -> None:
        raise error

    found = []
    for root, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        here = Path(root)
        above = {parent.resolve() for parent in (here, *here.parents)}  # a link to one of these would loop
        folders[:] = [name for name in folders if _visible(name) and (here / name).resolve() not in above]
        found += [(here / name).relative_to(folder) for name in names if _visible(name)]
    return sorted(found)


def _visible(name: str) -> bool:
    return not name.startswith(".") and name not in _CLUTTER


def looks_classified(paths: list[Path]) -> bool:
    nested = sum(len(path.parts) > 1 for path in paths)
    return 2 * nested > len(paths) and not any(path.suffix.lower() == ".cls" for path in paths)


def class_samples(paths: list[Path], *, last_dot: bool) -> dict[str, Files]:
    """The samples in subfolders, less side files such as a class's notes."""
    samples = _group([path for path in paths if len(path.parts) > 1], one_image=True, last_dot=last_dot)
    contents = {key: max(map(content, files)) for key, files in samples.items()}
    least = main_content(Counter(contents.values()))
    return {key: files for key, files in samples.items() if contents[key] >= least}


def flat_samples(paths: list[Path], *, last_dot: bool) -> dict[str, Files]:
    """The samples of a folder without classes. Among pairs, a note like README.md is none."""
    samples = _group(paths, one_image=False, last_dot=last_dot)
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
    return [key for key, files in samples.items() if not min(files.values()).as_posix().startswith(f"{key}.")]


def _pairs(samples: dict[str, Files]) -> list[Files]:
    """The samples with several files, if they make up the folder."""
    pairs = [files for files in samples.values() if len(files) > 1]
    return pairs if 2 * sum(map(len, pairs)) >= sum(map(len, samples.values())) else []


def _group(paths: list[Path], *, one_image: bool, last_dot: bool) -> dict[str, Files]:
    """Files that share a stem are one sample. With `one_image`, a.jpg and a.png are two."""
    samples: dict[str, Files] = {}
    for stem, files in _by_stem(paths, one_image, set() if last_dot else _compound_fields(paths)):
        key = base = (stem.parent / (stem.name if last_dot else stem.name.replace(".", "_"))).as_posix()
        copies = 1
        while key in samples:
            copies += 1
            key = f"{base}~{copies}"
        samples[key] = files
    return samples


def _by_stem(paths: list[Path], one_image: bool, compound: set[str]) -> Iterator[tuple[Path, Files]]:
    stems: defaultdict[Path, list[Files]] = defaultdict(list)
    for path in paths:
        stem, field = _split(path.name, compound)
        candidates = stems[path.with_name(stem)]
        files = next((files for files in candidates if not _clashes(field, files, one_image)), None)
        if files is None:
            candidates.append(files := {})
        files[field] = path
    return ((stem, files) for stem, candidates in stems.items() for files in candidates)


def _clashes(field: str, files: Files, one_image: bool) -> bool:
    pictures = [name for name in (field, *files) if is_image(name) and "." not in name]
    return field in files or (one_image and len(pictures) > 1)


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
