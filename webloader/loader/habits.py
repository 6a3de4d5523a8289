"""What trainers expect of a DataLoader, and the mistakes that its habits lead to."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from ..errors import LoaderError

_INSTEAD = {
    "num_workers": "Pass processes=N to MultiWebLoader.",
    "drop_last": "Pass partial_batches=False to drop a short last batch.",
    "collate_fn": "Pass the function as collate.",
    "pin_memory": 'Pass multi_pipe="async_gpu_transfer", which pins and copies.',
    "prefetch_factor": "Pass queue_size, the number of batches in flight.",
    "persistent_workers": "Leave it out: workers last from one epoch to the next.",
    "sampler": "Leave it out: the loader finds its rank, and shuffle=True shuffles.",
    "batch_sampler": "Pass batch_size, or batching for batches of similar samples.",
    "generator": "Pass seed.",
    "worker_init_fn": "Leave it out: the global generators are seeded for each task.",
}


class DataLoaderHabits:
    batch_sampler = None  # Lightning reads it from anything that has a sampler

    _share_chosen_in: int | None = None  # the process that built the loader with a rank or world_size

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if DataLoaderHabits in cls.__bases__:  # a user's subclass is free to take DataLoader's arguments
            cls.__init__ = _checking_habits(cls.__init__)  # type: ignore[method-assign]

    def __getitem__(self, index: object) -> NoReturn:
        raise TypeError(
            "A loader is not a dataset, and cannot be indexed. Do not put it into a DataLoader: "
            "iterate it as one, with `for batch in loader`. For Transformers, use webloader.huggingface.Trainer."
        )

    def _check_caller(self, *, repeats_in_a_copy: bool) -> None:
        """Called as an iteration begins. A DataLoader's worker has a new copy of the loader for each epoch."""
        data = sys.modules.get("torch.utils.data")
        worker = data and data.get_worker_info()
        if not worker or self._share_chosen_in == os.getpid():
            return
        remedy = "Iterate the loader itself, with no DataLoader around it: MultiWebLoader has workers of its own."
        if worker.num_workers > 1:
            raise LoaderError(
                f"Each of the DataLoader's {worker.num_workers} workers would deliver every sample. {remedy} "
                "A loader that a worker builds for its own share takes rank and world_size."
            )
        if repeats_in_a_copy:
            raise LoaderError(f"In a DataLoader's worker, every epoch would repeat the first. {remedy}")


class LoaderWrapper:
    """What a trainer gets in a loader's place. It has the loader's members."""

    loader: Any

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "loader"), name)

    def __len__(self) -> int:
        return len(self.loader)

    def __bool__(self) -> bool:
        return True


def _checking_habits(init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(init)
    def checked(self: DataLoaderHabits, *arguments: Any, **options: Any) -> None:
        if habits := [f"{name} is DataLoader's argument. {_INSTEAD[name]}" for name in options if name in _INSTEAD]:
            raise TypeError(" ".join(habits))
        if options.get("rank") is not None or options.get("world_size") is not None:
            self._share_chosen_in = os.getpid()
        init(self, *arguments, **options)

    return checked
