"""The `fields` argument: which members a sample must have, and which it may."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

KEY, URL = "__key__", "__url__"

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


def extension(field: str) -> str:
    """What picks a member's codec: its last extension, less any `.gz`."""
    return field.removesuffix(".gz").rpartition(".")[2]


def member_type(field: str) -> str | None:
    return _TYPES.get(extension(field))


def is_image(field: str) -> bool:
    return member_type(field) == "image"


class Field(NamedTuple):
    names: tuple[str, ...]  # the first that is present is taken
    optional: bool

    def __str__(self) -> str:
        return ";".join(self.names)

    def absent_from(self, present: Collection[str], key: str) -> str:
        """Say that a sample lacks this field, and what to do about it."""
        found = ", ".join(repr(name) for name in present if name not in (KEY, URL)) or "nothing"
        problem = f"no field {str(self)!r} (it has {found})."
        if any(name.endswith(f".{wanted}") for name in present for wanted in self.names):
            problem += f" A key ends at the first dot, here after {key!r}: rename files with more dots."
        pictures = [name for name in present if is_image(name) and "." not in name]
        if pictures and is_image(self.names[0]):
            return f'{problem} Write "{self};{pictures[0]}" in fields to take either, or "{self}?" if it is optional.'
        return f'{problem} Write "{self}?" in fields if it is optional.'


def parse_fields(fields: str | Iterable[str]) -> tuple[Field, ...]:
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

    def wants(self, name: str) -> bool:
        return self.fields is None or any(name in field.names for field in self.fields)

    @property
    def required(self) -> list[Field]:
        return [f for f in self.fields or () if not f.optional and KEY not in f.names and URL not in f.names]
