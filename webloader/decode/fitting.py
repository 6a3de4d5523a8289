"""Arrange whole samples in rows of one length, and lay those out as a batch."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .collate import Allocate, is_tensor

IGNORED_LABEL = -100  # torch's cross entropy passes over it
Row = Sequence[tuple[int, Any]]  # each sample's length and item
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


def laid_out(rows: Sequence[Row], total: int, fill: Mapping[str, Any], allocate: Allocate) -> dict[str, Any]:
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
    name: str, rows: Sequence[Row], arrays: list[np.ndarray], total: int, fill: Mapping[str, Any], allocate: Allocate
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


def _check_is_no_sequence(name: str, samples: Row, arrays: Sequence[np.ndarray | None]) -> None:
    """Labels that are one short, as shifted ones are, would become a list that no model reads."""
    if name in ("input_ids", "labels") and any(np.ndim(item.get(name)) == 1 for _, item in samples):
        length = next(length for (length, _), array in zip(samples, arrays, strict=True) if array is None)
        raise ValueError(f"{name!r} must have a value for each of its sample's {length} positions")
