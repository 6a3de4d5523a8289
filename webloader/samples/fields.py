"""How members' names become keys and fields, and which of them a sample must or may have."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable, KeysView, Set
from dataclasses import dataclass
from difflib import SequenceMatcher
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

KEY, URL, SOURCE = LABELS = "__key__", "__url__", "__source__"  # fields that are no member
LINE = "__Line__"  # holds a row of JSON Lines until it is parsed; no other field's name has a capital

_CLUTTER = (b"Thumbs.db", b"desktop.ini")
_DIGITS = re.compile(r"(\d+)").split
_WHOLE_NUMBER = re.compile(r"\s*(-?\d+)(?:\.0*)?\s*", re.ASCII).fullmatch

_EXTENSIONS = {
    "image": "jpg jpeg png ppm pgm pbm webp bmp gif tif tiff img image",
    "integer": "cls cls2 class count index inx id",
    "text": "txt text",
    "json": "json",
    "msgpack": "mp msgpack msg",
    "npy": "npy",
    "npz": "npz",
    "torch": "pt pth",
    "pickle": "pyd pkl pickle",
}
_TYPES = {name: kind for kind, names in _EXTENSIONS.items() for name in names.split()}
# These stay bytes unless `decoders` names them, since programs rely on that. Each has the decoder that would read it.
LEFT_AS_BYTES = dict.fromkeys("avif jfif jpe pnm jp2".split(), "rgb8") | {"ten": "ten", "tb": "ten"}


def split_name(name: bytes, last_dot: bool = False) -> tuple[bytes | None, bytes]:
    """A member's key and its suffix, dot included. The key is None if the member is part of no sample."""
    while name[:2] == b"./":
        name = name[2:]
    base = name.rfind(b"/") + 1
    dot = name.find(b".", base)
    if dot <= base or name[base:] in _CLUTTER or (base and (b"__MACOSX/" in name or name[:9] == b"__meta__/")):
        return None, b""
    if last_dot:
        dot = max(name.removesuffix(b".gz").rfind(b"."), dot)
    return name[:dot], name[dot:]


def extension(field: str) -> str:
    """What picks a member's codec: its last extension, less any `.gz`."""
    return field.removesuffix(".gz").rpartition(".")[2]


def member_type(field: str) -> str | None:
    return _TYPES.get(extension(field))


def is_image(field: str) -> bool:
    return member_type(field) == "image"


def is_class(field: str) -> bool:
    return extension(field) in ("cls", "cls2", "class")


def whole_number(value: Any) -> Any:
    """The int that was saved as text or as a float, or else the value itself."""
    return int(match[1]) if isinstance(value, str | float) and (match := _WHOLE_NUMBER(str(value))) else value


def check_column_names(names: Collection[str], advice: str = "") -> None:
    counts = Counter(name.lower() for name in names)
    if alike := [name for name in names if counts[name.lower()] > 1][:6]:
        problem = f"its columns {alike} would be one field, since case does not count. Rename one. {advice}"
        raise ValueError(problem.strip())


def is_misspelling(name: str, member: str) -> bool:
    """Whether `name`, which is not a member's, is likely to be meant for this one."""
    stem, own = member.rpartition(".")[0], extension(member)
    is_like = (
        sorted(name) == sorted(other) or SequenceMatcher(None, name, other).ratio() > 0.8 for other in (member, own)
    )
    return name not in (member, own) and (name == stem or any(is_like))


def misspelt_extension(name: str) -> str | None:
    """The known extension whose letters it has, in another order."""
    return next((known for known in _TYPES if name not in _TYPES and sorted(name) == sorted(known)), None)


class Field(NamedTuple):
    names: tuple[str, ...]  # the first that is present is taken
    optional: bool

    def __str__(self) -> str:
        return ";".join(self.names)

    @property
    def is_list(self) -> bool:
        return any("*" in name for name in self.names)

    def find(self, present: Collection[str]) -> list[str]:
        """The member that it stands for, or with a wildcard all that match, in natural order."""
        if not self.is_list:
            as_typed = str(self) + "?" * self.optional  # a column may well be called "correct?"
            return [name for name in (as_typed, *self.names) if name in present][:1]
        found = [name for name in present if name not in LABELS and any(fnmatchcase(name, p) for p in self.names)]
        return sorted(found, key=lambda name: [int(p) if n % 2 else p for n, p in enumerate(_DIGITS(name))])

    def absent_from(self, present: Collection[str], key: str) -> str:
        """Say that a sample lacks this field, and what to do about it."""
        found = ", ".join(repr(name) for name in present if name not in LABELS) or "nothing"
        problem = f"no field {str(self)!r} (it has {found})."
        if any(name.rpartition(".")[2] in ("tar", "tgz") or name.endswith("tar.gz") for name in present):
            return f"{problem} This is a tar of tars: unpack it into shards with `webloader repack`."
        if any(name.endswith(f".{wanted}") for name in present for wanted in self.names):
            problem += f" A key ends at the first dot, here after {key!r}: rename files with more dots,"
            problem += ' or read them as Source(urls, key="last_dot").'
        pictures = [name for name in present if is_image(name) and "." not in name]
        if pictures and is_image(self.names[0]):
            return f'{problem} Write "{self};{pictures[0]}" in fields to take either, or "{self}?" if it is optional.'
        if meant := [name for name in present if name not in LABELS and is_misspelling(self.names[0], name)]:
            problem += f" Is {meant[0]!r} meant?"
        return f'{problem} Write "{self}?" in fields if it is optional.'


def parse_fields(fields: str | Iterable[str]) -> tuple[Field, ...]:
    if isinstance(fields, Set) and not isinstance(fields, KeysView):
        raise TypeError(f"fields={fields!r} is a set, which has no order. Pass a list.")
    if not isinstance(fields, Iterable):
        raise TypeError(f'fields={fields!r} must name members, as in "jpg;png cls".')
    specs = fields.split() if isinstance(fields, str) else list(fields)
    if not specs or not all(isinstance(spec, str) for spec in specs) or (isinstance(fields, str) and "," in fields):
        raise ValueError(f'fields={fields!r} must name members, as in "jpg;png cls" or ["png", "txt?"].')
    parsed = tuple(
        Field(tuple(name.lstrip(".") for name in spec.removesuffix("?").lower().split(";")), spec[-1:] == "?")
        for spec in specs
    )
    if not all(all(field.names) for field in parsed):
        raise ValueError(f'fields={fields!r} has an empty name. Write them as in "jpg;png cls txt?".')
    return parsed


@dataclass(frozen=True)
class Selection:
    """What the reader keeps of a shard."""

    fields: tuple[Field, ...] | None  # None keeps every member
    max_member_size: int
    last_dot: bool = False
    source: str | None = None
    inline: int = 1024  # up to here a file's member is cheaper to send than to read again
    keep_last_sample: bool = False  # whether the last sample is kept when only the end mark is missing
    wildcards_fail_early: bool = False  # whether a sorted shard's sample is lost at once if it lacks a `*` field
    scattered: bool = False  # whether every sample waits for the archive's end, since more members may come
    key_column: str | None = None  # of Parquet and JSON Lines, in lower case
    folder: str = ""  # the source's, below which a file's name begins its rows' keys

    def row_keys(self, url: str, rows: Iterable[int]) -> list[bytes]:
        """For rows that name no key of their own."""
        name = url.removeprefix(self.folder).encode("utf-8", "surrogateescape")
        return [b"%s/%d" % (name, row) for row in rows]

    def wants(self, name: str) -> bool:
        return self.fields is None or name == LINE or any(field.find([name]) for field in self.fields)

    @property
    def required(self) -> list[Field]:
        return [field for field in self.fields or () if not field.optional and not field.find(LABELS)]

    def too_large(self, size: int) -> str:
        limit = self.max_member_size
        return f"its header declares {size:,} bytes, over max_member_size={limit:,}. Raise that if it is real."
