"""Turn what `pack` and `repack` cannot read in place into what they can: a zip into a folder, and rows into tars."""

from __future__ import annotations

import os
import shutil
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..decode.sample import name_of
from ..errors import SampleError
from ..formats.writer import ShardWriter, encode
from ..loader.loaders import WebLoader
from ..samples.fields import KEY, LABELS, URL, extension, member_type
from ..samples.table import MEMBERS, is_member
from .folder import is_visible
from .output import progress

_UTF8_NAME = 1 << 11  # a zip entry's flag, which macOS leaves out
_EXTENSIONS = {str: "txt", int: "cls", np.ndarray: "npy"}


def unzipped(path: Path, scratch: Path) -> Path:
    """The folder that the zip holds. A lone folder in it is entered."""
    try:
        with zipfile.ZipFile(path) as archive:
            entries = archive.infolist()
            for entry in entries:
                entry.filename = _name_of(entry)
            _check_fits(path, entries, scratch)
            for entry in progress(entries, "Unzipping", len(entries)):
                archive.extract(entry, scratch)  # which keeps every name below the folder
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError) as error:
        raise ValueError(f"{path} is neither a folder nor a zip that can be read ({error}).") from None
    found = [scratch / name for name in os.listdir(scratch) if is_visible(name)]
    return found[0] if len(found) == 1 and found[0].is_dir() else scratch


def _name_of(entry: zipfile.ZipInfo) -> str:
    name = entry.filename.replace("\\", "/")
    try:
        return name if entry.flag_bits & _UTF8_NAME else name.encode("cp437").decode()
    except UnicodeError:
        return name


def _check_fits(path: Path, entries: Sequence[zipfile.ZipInfo], scratch: Path) -> None:
    names = Counter(os.path.normpath(entry.filename) for entry in entries if not entry.is_dir())
    if repeated := next((name for name, count in names.items() if count > 1), None):
        raise ValueError(f"{path} holds {repeated} twice. Unzip it, and keep the one that is meant.")
    size, free = sum(entry.file_size for entry in entries), shutil.disk_usage(scratch).free
    if 2 * size > free:
        raise ValueError(f"{path} holds {size:,} bytes. Packing takes twice that, and the output's disk has {free:,}.")


def as_tars(urls: Sequence[str], scratch: Path) -> list[str]:
    """A column keeps its name if that reads the same value back. Otherwise it gets an extension, as label.cls has."""
    with ShardWriter(str(scratch).replace("%", "%%") + "/%06d.tar", maxsize=1 << 40) as writer:
        for sample in progress(WebLoader(urls, decode=False, map=_as_members, world_size=1), "Converting"):
            try:
                writer.write(sample)
            except ValueError as error:
                raise SampleError(sample[URL], sample[KEY], None, str(error)) from None
    return list(writer.counts)


def _as_members(sample: Any) -> dict[str, Any]:
    layout, _ = name_of(sample)
    folder, slash, base = sample[KEY].rpartition("/")
    members = {KEY: folder + slash + base.replace(".", "_"), URL: sample[URL]}
    for field in (field for field in sample if field not in LABELS):
        for name, value in _members(field.replace("/", "_"), layout.coding(field), sample[field]):
            members[name] = encode(name, value)
    return members


def _members(field: str, coding: str, value: Any) -> Iterator[tuple[str, Any]]:
    if coding == MEMBERS:
        yield from ((f"{field}.{number}.image", own) for number, own in enumerate(value) if own is not None)
        return
    own = coding[1:] if is_member(coding) else _EXTENSIONS.get(type(value), "json")
    is_alike = member_type(field) == member_type(own) and (member_type(own) or extension(field) == own)
    yield field if not own or is_alike else f"{field}.{own}", value
