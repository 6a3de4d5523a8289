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
from ..order.context import ReaderContext
from ..state.positions import ReaderPosition
from ..tar.table import Layout
from .batcher import PROBE, Batcher
from .names import decode_names, encode_names
from .records import Outputs, Part, Task
from .regrouped import RegroupedRows, output_sources
from .worker import WorkerContext

# These decide the order.
_MOST_DOCUMENTS = 256  # in a task
_TASK_BYTES = 1 << 21  # about


@dataclass(frozen=True)
class Pack:
    """Batches of `(tokens, positions)`: documents, each followed by `separator`, joined and cut into rows."""

    length: int
    separator: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "length", checks.whole("length", self.length))
        object.__setattr__(self, "separator", checks.whole_or_none("separator", self.separator, -(1 << 63)))


class PackedTokens(RegroupedRows):
    """The outputs are tokens."""

    countable = False
    stacks = False

    def check(self, recipe: Recipe, *, partial_batches: bool) -> None:
        super().check(recipe, partial_batches=partial_batches)
        if len(recipe.fields or ()) != 1:
            raise ValueError('Pack takes one field, as in fields="txt" with a tokenizer in transforms.')

    @property
    def setup(self) -> str:
        return f"Pack({self.argument.length}, {self.argument.separator})"

    @property
    def batch_fields(self) -> str:
        return "tokens positions"

    @property
    def one_row_each(self) -> bool:
        return False

    def batcher(self, context: ReaderContext, position: ReaderPosition) -> Batcher:
        return _PackBatcher(context, position)

    def outputs(self, made: Rows, task: Task, worker: WorkerContext) -> Outputs:
        assert worker.recipe.fields
        arrays = self._checked(made, task, worker, lambda row: packing.as_tokens(*row), str(worker.recipe.fields[0]))
        if not arrays:
            return Outputs()
        layouts, keys = zip(*made.names, strict=True)
        return self._tokens(packing.joined(arrays, self.argument.separator, worker.allocate), layouts, keys, worker)

    def _ends(self, outputs: Outputs) -> Sequence[int]:
        ends: list[int] = outputs.parcel[1].tolist()
        return ends

    def _tokens(
        self, documents: packing.Documents, layouts: Sequence[Layout], keys: Sequence[bytes], worker: WorkerContext
    ) -> Outputs:
        tokens, ends = documents
        return Outputs(
            len(tokens),
            parcel=[tokens, ends],
            names=encode_names(layouts, keys),
            output_sources=output_sources(layouts, np.diff(ends, prepend=0).tolist(), worker),
            footprint=tokens.nbytes,
        )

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

    @property
    def row_length(self) -> int:
        return int(self.argument.length)

    def tokens_in(self, rows: int) -> int:
        return rows * self.row_length


class _PackBatcher(Batcher):
    """Tasks of about the same bytes, however long the documents are."""

    def choose(self, task: int) -> np.ndarray:
        pending = self.pending
        if not pending and len(pending.fill(PROBE)):
            documents = min(_TASK_BYTES * PROBE // pending.footprint, _MOST_DOCUMENTS)
            pending.fill(max(documents - PROBE, 0))
        return pending.waiting
