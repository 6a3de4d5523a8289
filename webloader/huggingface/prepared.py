"""A loader as Accelerate's loops see it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.utils import gather, gather_object, send_to_device

from ..device.devices import as_tensor, is_numeric, leaves, map_leaves
from ..errors import LoaderError
from ..loader.habits import LoaderWrapper
from ..loader.loaders import WebLoader, run_of


def prepare(accelerator: Accelerator, loader: WebLoader | PreparedLoader) -> PreparedLoader:
    """What `accelerator.prepare` gives for a DataLoader. The loader shares out the data, so nothing is split again."""
    if isinstance(loader, PreparedLoader):
        return loader
    if not isinstance(loader, WebLoader):
        raise TypeError(f"prepare takes a WebLoader, not a {type(loader).__name__}. Pass that to accelerator.prepare.")
    if (seed := accelerator.dataloader_config.data_seed) is not None:
        run_of(loader).take_seed(seed)
    prepared = PreparedLoader(accelerator, loader)
    accelerator.register_for_checkpointing(prepared)
    # Accelerate has no hook here, and can only cut repeats from the end of the last gathered batch.
    accelerator.gather_for_metrics = partial(_gather_for_metrics, accelerator)
    return prepared


class PreparedLoader(LoaderWrapper, DataLoaderStateMixin):  # type: ignore[misc]
    """Gives tensors on the accelerator's device."""

    loader: WebLoader

    def __init__(self, accelerator: Accelerator, loader: WebLoader) -> None:
        self.accelerator, self.loader = accelerator, loader
        self.gradient_state = accelerator.gradient_state
        run_of(loader).pad_by_default()  # the padding is cut off where results are gathered
        self._peers = _peers(accelerator)
        self._data_parallel_size = accelerator.num_processes // self._peers
        if self._peers > 1:
            run_of(loader).trainer_ranks = accelerator.process_index // self._peers, self._data_parallel_size

    def __getattr__(self, name: str) -> Any:
        if name == "dataset":
            raise AttributeError("A loader has no dataset. To resume, load_state is enough: skip no batches.")
        return super().__getattr__(name)

    def __iter__(self) -> Iterator[Any]:
        self.begin()
        try:
            for batch in self._batches():
                self.end_of_dataloader = run_of(self.loader).at_last_batch
                yield self._placed(map_leaves(lambda value: as_tensor(value) if is_numeric(value) else value, batch))
        finally:
            self.end()

    def _batches(self) -> Iterator[Any]:
        return iter(self.loader)

    @property
    def batch_size(self) -> int | None:
        return run_of(self.loader).options.mode.batch_size

    @property
    def total_batch_size(self) -> int:
        return (self.batch_size or 1) * int(self._data_parallel_size)

    def state_dict(self) -> list[dict[str, Any]]:
        """Every rank's state, whether all of them call it or only one."""
        return run_of(self.loader).save_all()

    def load_state_dict(self, states: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        self.loader.load_state_dict(states)
        if isinstance(states, Sequence) and len(states) != self.accelerator.num_processes:
            # Accelerate restores its count for `accumulate` only on ranks that existed before, and they must agree.
            self.accelerator.step = 0

    @property
    def speaks_for_peers(self) -> bool:
        """Of the processes that get the same batches, one reports on them."""
        return bool(self.accelerator.process_index % self._peers == 0)

    def gather_rows(self, data: Any, use_gather_object: bool = False) -> Any:
        """All ranks' rows for the current batch, without their padding."""
        step = run_of(self.loader).loop_position.step
        rows, padding = (step.size, step.padding) if step else (1, 0)
        return Gatherer(rows, padding if self.speaks_for_peers else rows, as_objects=use_gather_object).gather(data)

    def _placed(self, batch: Any) -> Any:
        accelerator = self.accelerator
        if not accelerator.device_placement:
            return batch
        return send_to_device(batch, accelerator.device, non_blocking=accelerator.non_blocking)


def _peers(accelerator: Accelerator) -> int:
    """How many neighbouring processes work on the same batches, as Accelerate arranges them for a DataLoader."""
    mesh = getattr(accelerator.state, "ds_device_mesh", None) or accelerator.torch_device_mesh
    names = mesh.mesh_dim_names if mesh else ()
    return math.prod(mesh[name].size() for name in ("tp", "cp") if name in names)


def _gather_for_metrics(accelerator: Accelerator, input_data: Any, use_gather_object: bool = False) -> Any:
    active = accelerator.gradient_state.active_dataloader
    if isinstance(active, PreparedLoader):
        return active.gather_rows(input_data, use_gather_object)
    return type(accelerator).gather_for_metrics(accelerator, input_data, use_gather_object)


# Gather a batch's results from all ranks, each row once.


class Gatherer:
    """For a batch of so many `rows`, of which the last are `padding`.

    How data is taken apart depends on its types alone, since every rank must make the same collective calls.
    """

    def __init__(self, rows: int, padding: int, *, as_objects: bool) -> None:
        self._rows, self._padding, self._as_objects = rows, padding, as_objects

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
        if tensor.ndim == 0:
            return gather(tensor)
        rows = self._real(tensor)
        counts = gather(torch.tensor([len(rows)], device=tensor.device)).tolist()
        if not (most := max(counts)):
            return rows
        parts = gather(torch.cat([rows, rows.new_zeros(most - len(rows), *rows.shape[1:])])).split(most)
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])
