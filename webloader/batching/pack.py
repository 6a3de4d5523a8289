"""`batching=Pack(length, separator)`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..common import checks
from ..decode import batches, packing
from ..decode.recipe import Recipe
from ..decode.rows import Rows
from ..decode.sample import Name
from .batcher import PROBE, Batcher
from .mode import Batching, BatchingMode, OutputFormat, WorkerContext
from .names import decode_names, encode_names
from .records import Outputs, Part, Task

# These decide the order.
_MOST_DOCUMENTS = 256  # in a task
_TASK_BYTES = 1 << 21  # about


@dataclass(frozen=True)
class Pack(Batching):
    """Batches of `(tokens, positions)`: documents, each followed by `separator`, joined and cut into rows."""

    length: int
    separator: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "length", checks.whole("length", self.length))
        object.__setattr__(self, "separator", checks.whole_or_none("separator", self.separator, -(1 << 63)))

    def _mode(self, plain: BatchingMode) -> BatchingMode:
        setup = f"Pack({self.length}, {self.separator})"
        return replace(plain, setup=setup, batcher=_PackBatcher, format=_TokenFormat(self))


class _TokenFormat(OutputFormat):
    """The outputs are tokens."""

    packs, fields = True, "tokens positions"

    def __init__(self, pack: Pack) -> None:
        self._separator = pack.separator
        self.row_length = self.row_tokens = pack.length

    def check(self, recipe: Recipe) -> None:
        if len(recipe.fields or ()) != 1:
            raise ValueError('Pack takes one field, as in fields="txt" with a tokenizer in transforms.')

    def make(self, made: Rows, task: Task, worker: WorkerContext) -> Outputs:
        assert worker.recipe.fields
        arrays = worker.converted(made, task, lambda row: packing.as_tokens(*row), str(worker.recipe.fields[0]))
        if not arrays:
            return Outputs()
        layouts, keys = zip(*made.names, strict=True)
        tokens, ends = packing.joined(arrays, self._separator, worker.allocate)
        return Outputs(
            len(tokens),
            parcel=[tokens, ends],
            names=encode_names(layouts, keys),
            output_sources=worker.output_sources(layouts, np.diff(ends, prepend=0).tolist()),
            footprint=tokens.nbytes,
        )

    def _ends(self, outputs: Outputs) -> Sequence[int]:
        ends: list[int] = outputs.parcel[1].tolist()
        return ends

    def join(self, parts: Sequence[Part], padding_parts: Sequence[Part], worker: WorkerContext) -> Outputs:
        pieces: list[packing.Documents] = []
        names: list[Name] = []
        new = 0  # a document counts in the batch where it ends
        for number, (outputs, start, stop) in enumerate([*parts, *padding_parts]):
            documents = packing.Documents(*outputs.parcel)
            piece, which = documents.between(start, stop)
            pieces.append(piece)
            names += decode_names(outputs.names, which)
            if number < len(parts):
                new += int((documents.ends[which] <= stop).sum())
        layouts, keys = zip(*names, strict=True)
        rows = sum(len(piece.tokens) for piece in pieces) // self.row_length
        return worker.batch(self._item(pieces, names, worker), rows, layouts, keys, new)

    def _item(self, pieces: list[packing.Documents], names: list[Name], worker: WorkerContext) -> Any:
        if not worker.recipe.has_batch_functions:
            return packing.cut(pieces, self.row_length, worker.allocate)
        rows = list(zip(*packing.cut(pieces, self.row_length, np.empty), strict=True))
        recipe = replace(worker.recipe, names=None, tensor_batches=True, planar=False)
        return batches.finish(recipe, rows, names, worker.allocate)


class _PackBatcher(Batcher):
    """Tasks of about the same bytes, however long the documents are."""

    def choose(self, task: int) -> np.ndarray:
        pending = self.pending
        if not pending and len(pending.fill(PROBE)):
            documents = min(_TASK_BYTES * PROBE // pending.footprint, _MOST_DOCUMENTS)
            pending.fill(max(documents - PROBE, 0))
        return pending.waiting
