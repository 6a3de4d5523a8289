"""The `converters` argument: which converter meets which field, and where channels may move."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ..decode.collate import is_tensor
from ..decode.fitting import BOUNDARIES
from ..decode.functions import PerField
from ..tar.fields import LEFT_AS_BYTES, Field, extension, is_image
from .convert import NAMED
from .nested import map_leaves


@dataclass(frozen=True)
class Converters:
    choices: PerField
    fields: tuple[Field, ...] | None
    names: tuple[str, ...] | None  # of the fields, if items are dicts
    batched: bool
    clips: frozenset[str] = frozenset()  # the fields and extensions that `Video` decodes

    def __call__(self, item: Any) -> Any:
        if not self.choices:
            return item
        if self.fields is not None and type(item) in (tuple, list) and len(item) == len(self.fields):
            return type(item)(self._convert(n, value) for n, value in enumerate(item))
        return (
            self.choices.map(self._convert, item)
            if type(item) is dict or self.choices.chains
            else self._convert("", item)
        )

    def channels_first(self) -> frozenset[int] | bool:
        """The fields whose images will go channels first; True for all of a dict's."""
        if self.fields is None:
            return self._moves_channels("image")
        return frozenset(filter(self._moves_channels, range(len(self.fields))))

    def _moves_channels(self, field: int | str) -> bool:
        first = next(iter(self.choices[field]), None)
        return isinstance(first, str) and first != "numpy" and any(map(is_image, self._members(field)))

    def _members(self, field: int | str) -> tuple[str, ...]:
        place = self.names.index(field) if self.names and field in self.names else field
        return self.fields[place].names if self.fields and isinstance(place, int) else (str(field),)

    def _convert(self, field: int | str, value: Any) -> Any:
        for choice in self.choices.chains.get(field, self.choices.lone):
            if isinstance(choice, str):
                members = self._members(field)
                _warn_of_bytes(members[0], value)
                if choice != "numpy" and not self.clips.isdisjoint([*members, *map(extension, members)]):
                    value = map_leaves(_frames_channels_first, value)
                # A batch of grey images that happen to be three pixels wide has no channels to move.
                grey = self.batched and getattr(value, "ndim", None) == 3
                value = map_leaves(partial(NAMED[choice], any(map(is_image, members)) and not grey), value)
            else:
                value = map_leaves(choice, value) if self.choices.lone else choice(value)
        if field in BOUNDARIES and hasattr(value, "dtype"):
            return value.int() if is_tensor(value) else value.astype(np.int32)
        return value


def _frames_channels_first(value: Any) -> Any:
    is_clip = isinstance(value, np.ndarray) and value.ndim >= 4 and value.shape[-1] == 3
    return np.moveaxis(value, -1, -3) if is_clip else value


def _warn_of_bytes(field: str, value: Any) -> None:
    first = value[0] if isinstance(value, list) and value else value
    if isinstance(first, bytes) and (decoder := LEFT_AS_BYTES.get(extension(field))):
        remedy = f"decoders={{{extension(field)!r}: {decoder!r}}}"
        warnings.warn(f"Field {field!r} is still bytes, so it is not converted. Pass {remedy}.", RuntimeWarning, 2)
