"""Gather a batch's results from all ranks, each row once."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object

from ..device.nested import leaves
from ..errors import LoaderError


class Gatherer:
    """For a batch of so many `rows`, of which the last are `padding`.

    How data is taken apart depends on its types alone, since every rank must make the same collective calls.
    """

    def __init__(self, accelerator: Accelerator, rows: int, padding: int, *, as_objects: bool) -> None:
        self._accelerator, self._rows, self._padding, self._as_objects = accelerator, rows, padding, as_objects

    def gather(self, data: Any) -> Any:
        if isinstance(data, Mapping):
            return type(data)({name: self.gather(column) for name, column in data.items()})  # type: ignore[call-arg]
        if self._holds_columns(data):
            columns = list(map(self.gather, data))
            return type(data)(*columns) if hasattr(data, "_fields") else type(data)(columns)
        if torch.is_tensor(data) and not self._as_objects:
            return self._gather_tensor(data)
        if isinstance(data, np.ndarray) and not self._as_objects:
            return np.concatenate(gather_object([self._real(np.atleast_1d(data))]))
        if isinstance(data, list | tuple | np.ndarray | torch.Tensor):
            return gather_object(list(self._real(data)))
        return data if data is None else gather_object([data])

    def _holds_columns(self, data: Any) -> bool:
        if isinstance(data, tuple):
            return any(isinstance(part, torch.Tensor | np.ndarray | list | tuple | Mapping) for part in data)
        if not isinstance(data, list) or self._as_objects:
            return False
        return bool(data) and (any(map(torch.is_tensor, data)) or all(map(torch.is_tensor, leaves(data) or [None])))

    def _real(self, column: Any) -> Any:
        if self._padding in (0, self._rows):
            return column[:0] if self._padding else column
        if len(column) != self._rows:
            raise LoaderError(
                f"gather_for_metrics got {len(column)} values for a batch of {self._rows} rows, so it cannot tell "
                f"which are its {self._padding} rows of padding. Give it one value for each row."
            )
        return column[: -self._padding]

    def _gather_tensor(self, tensor: torch.Tensor) -> Any:
        gather = self._accelerator.gather
        if tensor.ndim == 0:
            return gather(tensor)
        rows = self._real(tensor)
        counts = gather(torch.tensor([len(rows)], device=tensor.device)).tolist()
        if not (most := max(counts)):
            return rows
        parts = gather(torch.cat([rows, rows.new_zeros(most - len(rows), *rows.shape[1:])])).split(most)
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])
