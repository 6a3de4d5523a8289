"""Which of the user's functions meet which field."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any

from ..tar.fields import LABELS

Function = Callable[[Any], Any]
Stage = Callable[[Iterator[Any]], Any]
Chain = tuple[Any, ...]  # functions, or for converters also their names


def through(chain: Chain, value: Any) -> Any:
    for function in chain:
        value = function(value)
    return value


@dataclass(frozen=True)
class PerField:
    """`transforms`, `batch_transforms` or `converters`."""

    lone: Chain = ()  # for every field
    chains: Mapping[int | str, Chain] = field(default_factory=dict)  # by position, and by each name of that field
    count: int | None = None  # how many fields there are, if some are given by position
    collated: tuple[str, ...] = ()  # the names that only the batch from `collate` can confirm

    def __bool__(self) -> bool:
        return bool(self.lone or self.chains)

    def __iter__(self) -> Iterator[Any]:
        return (function for chain in (self.lone, *self.chains.values()) for function in chain)

    def __getitem__(self, place: int | str) -> Chain:
        return self.chains.get(place, () if place in LABELS else self.lone)

    def map(self, apply: Callable[[int | str, Any], Any], batch: Any) -> Any:
        """Call `apply` on each field of a batch, with its position or name."""
        if self.collated and (absent := [name for name in self.collated if name not in _names(batch)]):
            raise ValueError(f"There is a function for {absent[0]!r}, but the batch has {_names(batch)}.")
        if isinstance(batch, tuple | list) and (self.lone or len(batch) == self.count):
            return tuple(apply(place, value) for place, value in enumerate(batch))
        if isinstance(batch, dict if self.lone else MutableMapping):
            if self.count and self.chains.keys().isdisjoint(batch):
                raise ValueError(f"The functions are for {self.count} fields, but the batch has {_names(batch)}.")
            mapping = copy.copy(batch)
            mapping.update({name: apply(name, value) for name, value in batch.items()})
            return mapping
        if self.lone:
            return apply("", batch)
        raise ValueError(f"a list of {self.count} functions needs a batch of as many fields. Pass a lone one.")


def _names(batch: Any) -> list[Any]:
    return list(batch) if isinstance(batch, Mapping) else []
