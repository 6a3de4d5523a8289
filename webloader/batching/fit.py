"""`batching=Fit(total)`."""

from __future__ import annotations

import copy
import operator
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from ..common import checks
from ..common.codec import to_msgpack
from ..decode import batches, fitting
from ..decode.recipe import Recipe
from ..decode.rows import Rows
from ..decode.sample import Name, blame
from ..order.context import ReaderContext
from ..sources.exclusion import Exclusion
from ..state.positions import NOTHING, ReaderPosition
from ..tar.fields import LABELS
from ..workers.parcels import unwrap, wrap
from ..workers.pickling import dumps
from .batcher import Batcher
from .mode import Batching, BatchingMode, OutputFormat, WorkerContext
from .names import decode_names, encode_names
from .records import Outputs, Part, Task


@dataclass(frozen=True)
class Fit(Batching):
    """Batches of `batch_size` rows of `total` positions, which whole samples share. `buffer` are arranged at a time."""

    total: int
    length: Callable[[Any], int] | None = None
    _: KW_ONLY
    buffer: int = 256
    fill: Mapping[str, float] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "total", checks.whole("total", self.total))
        object.__setattr__(self, "buffer", checks.whole("buffer", self.buffer))
        if self.length is not None:
            checks.function("length", self.length)
        fill = {} if self.fill is None else self.fill
        if not isinstance(fill, Mapping) or not all(hasattr(value, "__float__") for value in fill.values()):
            raise TypeError(f'fill={self.fill!r} must give a number for each field, as in {{"input_ids": 0}}.')

    def _mode(self, plain: BatchingMode) -> BatchingMode:
        setup, batcher = f"Fit({self.total}, buffer={self.buffer})", partial(_FitBatcher, buffer=self.buffer)
        return replace(plain, setup=setup, batcher=batcher, format=_FittedFormat(self))


class _FittedFormat(OutputFormat):
    """The outputs are rows of samples. Each task is arranged by itself, so nothing is carried to the next."""

    packs = collates = True

    def __init__(self, fit: Fit) -> None:
        self._fit = fit

    def check(self, recipe: Recipe) -> None:
        if recipe.collate is None and recipe.fields is not None and recipe.names is None:
            raise ValueError('Fit needs collate, or items that are dicts, as from fields={"input_ids": "npy"}.')
        if recipe.collate is not None and self._fit.fill:
            raise ValueError("Fit's fill has no effect with collate, which lays out the rows itself. Leave it out.")

    def make(self, made: Rows, task: Task, worker: WorkerContext) -> Outputs:
        samples = worker.converted(made, task, lambda row: self._measured(row, worker.recipe), None)
        exclude = worker.recipe.exclude or ()
        arranged = fitting.best_fit([length for length, _ in samples], self._fit.total)
        kept = [[number for number in row if made.names[number] not in exclude] for row in arranged]
        names = [made.names[number] for row in kept for number in row]
        rows: Any = [[samples[number] for number in row] for row in kept]
        if worker.own_process:  # each by itself, since a batch takes only a few of them
            rows = wrap(list(map(dumps, rows)), worker.allocate)
        return Outputs(
            len(kept),
            parcel=[rows, list(accumulate(map(len, kept), initial=0))],
            names=encode_names([layout for layout, _ in names], [key for _, key in names]),
            output_sources=to_msgpack([(None, len(kept))]) if worker.is_mix else NOTHING,  # a row has several
            filtered=len(samples) - len(names),
            footprint=getattr(rows, "nbytes", 0),
            holes=[(number, number + 1) for number, row in enumerate(kept) if not row],
        )

    def with_holes(self, outputs: Outputs, exclude: Exclusion) -> Outputs:
        return outputs  # its rows are without them already

    def _measured(self, row: Any, recipe: Recipe) -> tuple[int, Any]:
        item, fit = batches.as_item(recipe, row), self._fit
        if fit.length is not None:
            length = operator.index(fit.length(item))
        else:
            first = next(v for name, v in item.items() if name not in LABELS) if type(item) is dict else item[0]
            if isinstance(first, str | bytes) or not hasattr(first, "__len__"):
                raise ValueError(f"its first field is a {type(first).__name__}. Tokenize it, or give Fit a length")
            length = len(first)
        if not 0 <= length <= fit.total:
            raise ValueError(f"its length is {length:,}, which is not within total={fit.total:,}")
        if recipe.collate is None:  # arrays travel quicker than lists
            for name, value in item.items():
                if type(value) is list and (array := fitting.as_sequence(value, length)) is not None:
                    item[name] = array
        return length, item

    def join(self, parts: Sequence[Part], padding_parts: Sequence[Part], worker: WorkerContext) -> Outputs:
        rows: list[fitting.Row] = []
        names: list[Name] = []
        new = 0
        for number, (outputs, start, stop) in enumerate([*parts, *padding_parts]):
            stored, ends = outputs.parcel
            if worker.own_process:
                rows += map(pickle.loads, unwrap(stored)[start:stop])
            else:
                rows += stored[start:stop] if number < len(parts) else copy.deepcopy(stored[start:stop])
            names += decode_names(outputs.names, slice(ends[start], ends[stop]))
            new = len(names) if number < len(parts) else new
        layouts, keys = zip(*names, strict=True)
        return worker.batch(self._item(rows, names, worker), len(rows), layouts, keys, new)

    def _item(self, rows: Sequence[fitting.Row], names: Sequence[Name], worker: WorkerContext) -> Any:
        recipe, fit = worker.recipe, self._fit
        try:
            if recipe.collate is not None:
                batch = recipe.collate([[item for _, item in row] for row in rows])
            else:
                allocate = np.empty if recipe.batch_transforms else worker.allocate
                batch = fitting.laid_out(rows, fit.total, fit.fill or {}, allocate)
        except Exception as error:
            what = "Fit" if recipe.collate is None else "collate"
            raise blame(names[0], None, error, f"{what} failed on the batch that starts here: ") from error
        return batches.transformed(recipe, batch, names)


class _FitBatcher(Batcher):
    def __init__(self, context: ReaderContext, position: ReaderPosition, buffer: int) -> None:
        super().__init__(context, position)
        self._buffer = buffer

    def choose(self, task: int) -> np.ndarray:
        return self.pending.waiting if self.pending else self.pending.fill(self._buffer)
