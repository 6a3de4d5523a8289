"""The `converters` argument: which converter meets which field, and where channels may move."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

from ..tar.fields import Field, is_image
from .convert import NAMED, Converter
from .nested import map_leaves

Choice = str | Converter | None


@dataclass(frozen=True)
class Converters:
    choices: Choice | tuple[Choice, ...]
    fields: tuple[Field, ...] | None
    batched: bool

    def __call__(self, item: Any) -> Any:
        if self.choices is None:
            return item
        by_field = self.fields is not None and type(item) in (tuple, list) and len(item) == len(self.fields)
        if by_field:
            return type(item)(self._convert(n, value) for n, value in enumerate(item))
        if isinstance(self.choices, tuple):
            raise ValueError("A list of converters needs a batch with one entry a field. Pass a lone converter.")
        if type(item) is dict:
            return {name: self._convert(str(name), value) for name, value in item.items()}
        return self._convert("", item)

    def channels_first(self) -> frozenset[int] | bool:
        """The fields whose images will go channels first; True for all of a dict's."""
        if self.fields is None:
            return self._moves_channels("image")
        return frozenset(filter(self._moves_channels, range(len(self.fields))))

    def _moves_channels(self, field: int | str) -> bool:
        choice = self._choice(field)
        return isinstance(choice, str) and choice != "numpy" and self._is_image(field)

    def _choice(self, field: int | str) -> Choice:
        return self.choices[int(field)] if isinstance(self.choices, tuple) else self.choices

    def _is_image(self, field: int | str) -> bool:
        names = self.fields[field].names if self.fields and isinstance(field, int) else (str(field),)
        return any(map(is_image, names))

    def _convert(self, field: int | str, value: Any) -> Any:
        choice = self._choice(field)
        if isinstance(choice, str):
            # A batch of grey images that happen to be three pixels wide has no channels to move.
            grey = self.batched and getattr(value, "ndim", None) == 3
            return map_leaves(partial(NAMED[choice], self._is_image(field) and not grey), value)
        if choice is None:
            return value
        return choice(value) if isinstance(self.choices, tuple) else map_leaves(choice, value)
