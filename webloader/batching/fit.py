"""`batching=Fit(total)`."""

from __future__ import annotations

import copy
import operator
import pickle
from bisect import bisect_left, insort
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from ..common import checks, to_msgpack
from ..decode import batches
from ..decode.collate import Allocate, is_tensor
from ..decode.recipe import Recipe
from ..decode.rows import Rows
from ..decode.sample import Name, blame
from ..order.context import ReaderContext
from ..samples.fields import LABELS
from ..sources.plan import Exclusion
from ..state.positions import NOTHING, ReaderPosition
from ..workers.wire import dumps, unwrap, wrap
from .batcher import Batcher
from .mode import Batching, BatchingMode, OutputFormat, WorkerContext
from .records import Outputs, Part, Task, decode_names, encode_names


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
        arranged = best_fit([length for length, _ in samples], self._fit.total)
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
                if type(value) is list and (array := as_sequence(value, length)) is not None:
                    item[name] = array
        return length, item

    def join(self, parts: Sequence[Part], padding_parts: Sequence[Part], worker: WorkerContext) -> Outputs:
        rows: list[PackedRow] = []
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

    def _item(self, rows: Sequence[PackedRow], names: Sequence[Name], worker: WorkerContext) -> Any:
        recipe, fit = worker.recipe, self._fit
        try:
            if recipe.collate is not None:
                batch = recipe.collate([[item for _, item in row] for row in rows])
            else:
                allocate = np.empty if recipe.batch_transforms else worker.allocate
                batch = laid_out(rows, fit.total, fit.fill or {}, allocate)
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


# Arrange whole samples in rows of one length, and lay those out as a batch.

IGNORED_LABEL = -100  # torch's cross entropy passes over it
PackedRow = Sequence[tuple[int, Any]]  # each sample's length and item
BOUNDARIES = "cu_seq_lens_q", "cu_seq_lens_k"  # flash attention takes them only as int32


class Constant(int):
    """A number among a batch's tensors, which stays as it is in `{name: value.to(device) for ...}`."""

    def to(self, *arguments: Any, **options: Any) -> Constant:
        return self

    cpu = cuda = pin_memory = to


def best_fit(lengths: Sequence[int], total: int) -> list[list[int]]:
    """Longest first, each sample goes to the fullest row that has room for it.

    The rows then come in the order of their longest samples, which is as random as the samples' own.
    """
    rows: list[list[int]] = []
    rooms: list[tuple[int, int]] = []  # sorted, each with its row
    for sample in sorted(range(len(lengths)), key=lambda sample: -lengths[sample]):
        if (place := bisect_left(rooms, (lengths[sample], 0))) < len(rooms):
            room, row = rooms.pop(place)
        else:
            room, row = total, len(rows)
            rows.append([])
        rows[row].append(sample)
        insort(rooms, (room - lengths[sample], row))
    return sorted(rows)


def as_sequence(value: Any, length: int) -> np.ndarray | None:
    """The value as an array, if it has a number or an array for each of its sample's positions."""
    if is_tensor(value):
        value = value.numpy(force=True)
    if isinstance(value, list | tuple) and len(value) == length:
        if not value:
            return np.zeros(0, np.int64)
        value = np.asarray(value) if isinstance(value[0], int | float | np.number) else value
    is_numeric = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
    return value if is_numeric and value.shape[:1] == (length,) else None


def laid_out(rows: Sequence[PackedRow], total: int, fill: Mapping[str, Any], allocate: Allocate) -> dict[str, Any]:
    samples = [sample for row in rows for sample in row]
    batch: dict[str, Any] = {}
    for name in dict.fromkeys(name for _, item in samples for name in item):
        arrays = [as_sequence(item.get(name), length) for length, item in samples]
        if len({None if array is None else array.shape[1:] for array in arrays}) > 1 or arrays[0] is None:
            _check_is_no_sequence(name, samples, arrays)
            batch[name] = [item.get(name) for _, item in samples]
        else:
            batch[name] = _end_to_end(name, rows, arrays, total, fill, allocate)  # type: ignore[arg-type]
    if unknown := [name for name in fill if not isinstance(batch.get(name), np.ndarray)]:
        raise ValueError(f"fill has an entry for {unknown[0]!r}, which is no field with a value for each position")
    # The rest of a row counts as a sample.
    lengths = [n for row in rows for n in (*(length for length, _ in row), total - sum(n for n, _ in row)) if n]
    if "position_ids" not in batch:
        ramp, batch["position_ids"] = np.arange(total), allocate((len(rows), total), np.int64)
        np.concatenate([ramp[:length] for length in lengths], out=batch["position_ids"].reshape(-1))
    if isinstance(batch.get("attention_mask"), np.ndarray):
        _check_masks_nothing([item["attention_mask"] for _, item in samples])
        del batch["attention_mask"]  # given one, Transformers pays no heed to `position_ids`
    return batch | _for_transformers(lengths) if "input_ids" in batch else batch


def _for_transformers(lengths: list[int]) -> dict[str, Any]:
    """It lets a row's samples attend to each other if its cache is on, or if flash attention is not told their ends."""
    ends = {name: np.cumsum([0, *lengths], dtype=np.int32) for name in BOUNDARIES}
    return {"use_cache": Constant(0), **ends, **dict.fromkeys(["max_length_q", "max_length_k"], Constant(max(lengths)))}


def _check_masks_nothing(masks: list[Any]) -> None:
    if not all(np.all(np.asarray(mask)) for mask in masks):
        raise ValueError("an attention_mask has zeros, which a packed row cannot keep. Tokenize without padding")


def _end_to_end(
    name: str,
    rows: Sequence[PackedRow],
    arrays: list[np.ndarray],
    total: int,
    fill: Mapping[str, Any],
    allocate: Allocate,
) -> np.ndarray:
    filler = fill.get(name, IGNORED_LABEL if name == "labels" else 0)
    dtype = np.result_type(*{array.dtype for array in arrays if array.size} or {np.dtype(np.int64)})
    if dtype.kind in "bu" and (name == "labels" or filler < 0):
        dtype = np.dtype(np.int64)
    result, remaining = allocate((len(rows), total, *arrays[0].shape[1:]), dtype), iter(arrays)
    for line, row in zip(result, rows, strict=True):
        start = 0
        for length, _ in row:
            line[start : start + length] = next(remaining)
            if name == "labels" and length:  # or the sample before would be taught to predict it
                line[start] = IGNORED_LABEL
            start += length
        line[start:] = filler
    return result


def _check_is_no_sequence(name: str, samples: PackedRow, arrays: Sequence[np.ndarray | None]) -> None:
    """Labels that are one short, as shifted ones are, would become a list that no model reads."""
    if name in ("input_ids", "labels") and any(np.ndim(item.get(name)) == 1 for _, item in samples):
        length = next(length for (length, _), array in zip(samples, arrays, strict=True) if array is None)
        raise ValueError(f"{name!r} must have a value for each of its sample's {length} positions")
