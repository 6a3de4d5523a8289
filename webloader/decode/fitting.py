"""Arrange whole samples in rows of one length, and lay those out as a batch."""

from __future__ import annotations

import logging
from bisect import bisect_left, insort
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from .collate import Allocate, is_tensor

log = logging.getLogger("webloader")

IGNORED_LABEL = -100  # torch's cross entropy passes over it
Row = Sequence[tuple[int, Any]]  # each sample's length and item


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
    if "attention_mask" in batch:
        _warn_of_mask()
    if "position_ids" not in batch:
        ramp, positions = np.arange(total), allocate((len(rows), total), np.int64)
        lengths = (n for row in rows for n in (*(length for length, _ in row), total - sum(n for n, _ in row)))
        batch["position_ids"] = positions
        np.concatenate([ramp[:length] for length in lengths], out=positions.reshape(-1))
    return batch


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


@cache
def _warn_of_mask() -> None:
    log.warning("With an attention_mask, Transformers lets the samples in a row attend to each other. Leave it out.")
