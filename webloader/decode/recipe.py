"""What to make of samples."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ..samples.fields import LABELS, Field
from ..sources.plan import Exclusion
from .crops import fusable, is_for_masks
from .members import Codecs

# Which of the user's functions meet which field.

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


@dataclass(frozen=True)
class Recipe:
    fields: tuple[Field, ...] | None
    names: tuple[str, ...] | None  # of the fields, if items are dicts
    codecs: Codecs
    decode: Function | None
    maps: Mapping[str | None, Chain]  # by source
    transforms: PerField
    pipeline: tuple[Stage, ...] = ()
    batch_transforms: PerField = field(default_factory=PerField)
    collate: Function | None = None
    tensor_batches: bool = True
    planar: frozenset[int] | bool = False  # the fields that a converter turns channels first; True for a dict's images
    raise_on_error: bool = True  # at the first error
    joins: bool = False  # whether a source has one
    exclude: Exclusion | None = None  # if it is the workers that see to it

    @property
    def reshapes(self) -> bool:
        """Whether a function stands between the members and the fields, so that any member may be needed."""
        return self.decode is not None or bool(self.pipeline) or any(self.maps.values())

    @property
    def has_batch_functions(self) -> bool:
        return bool(self.collate or self.batch_transforms)

    def chain(self, place: int) -> Chain:
        """The transforms of one of `fields`."""
        return self.transforms.chains.get(place, self.transforms[self.names[place] if self.names else ""])

    @cached_property
    def shares_boxes(self) -> bool:
        """Whether a sample's pictures get one box and one flip: from a lone crop, or where one of them is a mask."""
        fields = self.fields or ()
        if len(set(fields)) < len(fields) or (len(fields) == 1 and not fields[0].is_list):  # one picture, or two views
            return False
        if lone := self.transforms.lone:
            return fusable(lone[0]) is not None
        named: list[tuple[tuple[str, ...], Chain]]
        if not fields:
            named = [((str(name),), chain) for name, chain in self.transforms.chains.items()]
        else:
            named = [(own.names, self.chain(place)) for place, own in enumerate(fields)]
        cropped = [(names, crop) for names, chain in named if chain and (crop := fusable(chain[0]))]
        masks = [is_for_masks(crop) or "raw" in map(self.codecs.choice, names) for names, crop in cropped]
        return len(cropped) > 1 and any(masks)

    @cached_property
    def only_crops(self) -> bool:
        return all(type(fusable(function)).__module__ == fusable.__module__ for _, function in self.functions())

    def functions(self) -> Iterator[tuple[str, Any]]:
        """The user's functions, each with the argument that it came in."""
        arguments: dict[str, Any] = {
            "decode": [self.decode],
            "decoders": self.codecs.overrides.values(),
            "map": [function for chain in self.maps.values() for function in chain],
            "pipeline": self.pipeline,
            "transforms": self.transforms,
            "collate": [self.collate],
            "batch_transforms": self.batch_transforms,
        }
        return ((name, function) for name, given in arguments.items() for function in given if callable(function))
