"""`batching=Pack(length, separator)`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ..common import checks
from ..decode import batches
from ..decode.collate import Allocate
from ..decode.recipe import Recipe
from ..decode.rows import Rows
from ..decode.sample import Name
from .batcher import PROBE, Batcher
from .mode import Batching, BatchingMode, OutputFormat, WorkerContext
from .records import Outputs, Part, Task, decode_names, encode_names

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
        arrays = worker.converted(made, task, lambda row: as_tokens(*row), str(worker.recipe.fields[0]))
        if not arrays:
            return Outputs()
        layouts, keys = zip(*made.names, strict=True)
        tokens, ends = end_to_end(arrays, self._separator, worker.allocate)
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
        pieces: list[Documents] = []
        names: list[Name] = []
        new = 0  # a document counts in the batch where it ends
        for number, (outputs, start, stop) in enumerate([*parts, *padding_parts]):
            documents = Documents(*outputs.parcel)
            piece, which = documents.between(start, stop)
            pieces.append(piece)
            names += decode_names(outputs.names, which)
            if number < len(parts):
                new += int((documents.ends[which] <= stop).sum())
        layouts, keys = zip(*names, strict=True)
        rows = sum(len(piece.tokens) for piece in pieces) // self.row_length
        return worker.batch(self._item(pieces, names, worker), rows, layouts, keys, new)

    def _item(self, pieces: list[Documents], names: list[Name], worker: WorkerContext) -> Any:
        if not worker.recipe.has_batch_functions:
            return in_rows(pieces, self.row_length, worker.allocate)
        rows = list(zip(*in_rows(pieces, self.row_length, np.empty), strict=True))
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


# Join documents into one stream of tokens, and cut that into rows.


class Documents(NamedTuple):
    tokens: np.ndarray
    ends: np.ndarray  # of each document, its separator included

    def between(self, start: int, stop: int) -> tuple[Documents, slice]:
        """These tokens, and which documents they are of."""
        first, last = np.searchsorted(self.ends, [start, stop - 1], "right").tolist()
        ends = np.minimum(self.ends[first : last + 1], stop) - start
        return Documents(self.tokens[start:stop], ends), slice(first, last + 1)


def end_to_end(arrays: Sequence[np.ndarray], separator: int | None, allocate: Allocate) -> Documents:
    small = all(np.can_cast(dtype, np.int32) for dtype in {array.dtype for array in arrays})
    dtype = np.int32 if small and abs(separator or 0) < 1 << 31 else np.int64
    end = np.array([] if separator is None else [separator], dtype)
    parts = [part for array in arrays for part in (array, end)]
    ends = np.cumsum([len(array) + len(end) for array in arrays], dtype=np.int64)
    return Documents(np.concatenate(parts, out=allocate((int(ends[-1]),), dtype), casting="unsafe"), ends)


def in_rows(pieces: Sequence[Documents], length: int, allocate: Allocate) -> tuple[np.ndarray, np.ndarray]:
    """Rows of tokens, and each token's position in its document or its row, whichever began later."""
    starts = np.cumsum([0, *(len(piece.tokens) for piece in pieces)])
    tokens, positions = (allocate((int(starts[-1]) // length, length), np.int64) for _ in range(2))
    np.concatenate([piece.tokens for piece in pieces], out=tokens.reshape(-1))
    ends = [piece.ends + start for piece, start in zip(pieces, starts, strict=False)]
    breaks = np.sort(np.concatenate([np.arange(0, tokens.size + 1, length), *ends]))
    ramp = np.arange(length)
    np.concatenate([ramp[:count] for count in np.diff(breaks).tolist()], out=positions.reshape(-1))
    return tokens, positions


def as_tokens(value: Any) -> np.ndarray:
    try:
        array = np.asarray(value, np.int32 if isinstance(value, list | tuple) and not value else None)
    except ValueError:  # a ragged list
        array = np.asarray(None)
    if array.ndim != 1 or array.dtype.kind not in "iu":
        found = f"{array.dtype} of shape {array.shape}" if array.ndim else f"a {type(value).__name__}"
        raise ValueError(f"Pack needs a sequence of integers, not {found}. Tokenize it in transforms.")
    return array
