"""Make one batch of several tasks' outputs."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any

import numpy as np

from ..decode import batches, packing
from ..decode.collate import Allocate
from ..decode.recipe import Recipe
from ..decode.sample import Name
from ..workers import wire
from ..workers.parcels import unwrap
from .messages import Finish, unpack_names

Finished = tuple[Any, list[Name], int]  # the batch, its samples' names, and how many of those count as delivered


def from_rows(recipe: Recipe, request: Finish, allocate: Allocate, *, wrapped: bool) -> Finished:
    rows: list[Any] = []
    names: list[Name] = []
    real = 0
    for number, (batch, parcel, packed_names, start, stop, first_repeat) in enumerate(request.parts):
        if parcel is not None and wrapped:
            # A user's function may change or keep what it gets, so it must not get the shared memory.
            parcel = wire.unpack(unwrap(bytearray(parcel) if recipe.has_batch_functions else parcel))
        part = batches.unstack(batch, start, stop) if parcel is None else parcel[start:stop]
        names += unpack_names(packed_names, slice(start, stop))
        if number < request.real:
            rows, real = rows + part, real + max(min(stop, first_repeat) - start, 0)
        else:
            rows += copy.deepcopy(part)
    return batches.finish(recipe, rows, names, allocate), names, real


def from_tokens(recipe: Recipe, request: Finish, length: int, allocate: Allocate) -> Finished:
    """A document counts in the batch where it ends."""
    pieces: list[packing.Documents] = []
    names: list[Name] = []
    real = 0
    for number, (_, parcel, packed_names, start, stop, _) in enumerate(request.parts):
        documents = packing.Documents(*parcel)
        piece, which = documents.between(start, stop)
        pieces.append(piece)
        names += unpack_names(packed_names, which)
        if number < request.real:
            real += int((documents.ends[which] <= stop).sum())
    if not recipe.has_batch_functions:
        return packing.cut(pieces, length, allocate), names, real
    rows = list(zip(*packing.cut(pieces, length, np.empty), strict=True))
    for_rows = replace(recipe, names=None, tensor_batches=True, planar=False)
    return batches.finish(for_rows, rows, names, allocate), names, real
