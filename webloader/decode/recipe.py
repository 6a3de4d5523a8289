"""What to make of samples."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ..sources.exclusion import Exclusion
from ..tar.fields import Field
from .crops import fusable, is_for_masks
from .functions import Chain, Function, PerField, Stage
from .members import Codecs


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
