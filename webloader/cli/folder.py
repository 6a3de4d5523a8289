"""Find the samples in a folder of files."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from ..tar.fields import is_image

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


def group_files(paths: list[Path], *, one_image: bool) -> dict[str, Files]:
    """Files that share a stem are one sample. With `one_image`, a.jpg and a.png are two."""
    samples: dict[str, Files] = {}
    for stem, files in _by_stem(paths, one_image):
        key = base = (stem.parent / stem.name.replace(".", "_")).as_posix()  # a key ends at its first dot
        copies = 1
        while key in samples:
            copies += 1
            key = f"{base}~{copies}"
        samples[key] = files
    return samples


def _by_stem(paths: list[Path], one_image: bool) -> Iterator[tuple[Path, Files]]:
    stems: defaultdict[Path, list[Files]] = defaultdict(list)
    split = _at_first_dot if _has_compound_fields(paths) else _at_extension
    for path in paths:
        stem, field = split(path.name)
        candidates = stems[path.with_name(stem)]
        files = next((files for files in candidates if not _clashes(field, files, one_image)), None)
        if files is None:
            candidates.append(files := {})
        files[field] = path
    return ((stem, files) for stem, candidates in stems.items() for files in candidates)


def _clashes(field: str, files: Files, one_image: bool) -> bool:
    pictures = [name for name in (field, *files) if is_image(name) and "." not in name]
    return field in files or (one_image and len(pictures) > 1)


def _at_first_dot(name: str) -> tuple[str, str]:
    stem, _, field = name.partition(".")
    return stem, ".".join("jpg" if part == "jpeg" else part for part in field.lower().split("."))


def _at_extension(name: str) -> tuple[str, str]:
    parts = name.split(".")
    count = 2 if parts[-1].lower() == "gz" and len(parts) > 2 else 1
    return ".".join(parts[:-count]), _at_first_dot(".".join(["", *parts[-count:]]))[1]


def _has_compound_fields(paths: list[Path]) -> bool:
    """Whether names are like 0.jpg with 0.mask.png, not like cat.1.jpg: the same few words after every stem."""
    fields: defaultdict[Path, set[str]] = defaultdict(set)
    for path in paths:
        stem, field = _at_first_dot(path.name)
        fields[path.with_name(stem)].add(field)
    kinds = set(map(frozenset, fields.values()))
    if len(fields) < 2 or len(kinds) > 1:
        return False
    names = kinds.pop()
    return 1 < len(names) <= _MOST_FIELDS and all(name[:1].isalpha() for name in names)
