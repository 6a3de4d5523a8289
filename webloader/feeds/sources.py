"""Call an external source, and copy what it gives."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..decode.collate import stack
from ..device.devices import as_tensor, is_numeric
from ..device.transfer import snapshots

if TYPE_CHECKING:
    import torch


class SampleInfo(NamedTuple):
    """Tells a source that is called once a sample which one is wanted."""

    idx_in_epoch: int
    idx_in_batch: int
    iteration: int
    epoch_idx: int


@dataclass(frozen=True, eq=False)
class External:
    source: Any
    num_outputs: int | None
    batch: bool
    cycle: bool | str | None
    device: str
    cuda_stream: Any

    def __post_init__(self) -> None:
        if not (callable(self.source) or isinstance(self.source, Iterable)):
            raise TypeError(f"source must be an iterable or a function, not {type(self.source).__name__}.")
        # A class of the user's own may start afresh in its `__iter__`, which only trying will show.
        restarts = inspect.isfunction(start := getattr(type(self.source), "__iter__", None))
        if self.cycle and isinstance(self.source, Iterator) and (not restarts or start is Iterator.__iter__):
            raise _one_shot()


def _one_shot() -> TypeError:
    return TypeError("cycle needs a source that can start again. Pass a list or a generator function.")


class Feed:
    """One pipeline's reading of an external source."""

    def __init__(self, external: External, batch_size: int, device: torch.device) -> None:
        self._external, self._batch_size, self.device = external, batch_size, device
        self._epoch = 0
        self._items: Iterator[Any] | None = None

    def restart(self) -> None:
        self._epoch += self._items is not None
        self._items = None

    def fetch(self) -> list[list[torch.Tensor]] | None:
        """The samples for each output, or None at the source's end."""
        if self._external.batch:
            return next((self._batches(self._parts(item)) for item in self._take(1)), None)
        rows = [self._copies(self._parts(item)) for item in self._take(self._batch_size)]
        return [list(column) for column in zip(*rows, strict=True)] or None

    def _take(self, count: int) -> Iterator[Any]:
        """Lazy, so that each item is copied before the source is called again."""
        quiet = self._external.cycle in (True, "quiet")
        while count:
            fresh = self._items is None
            self._items = items = self._items or self._open()
            for item in itertools.islice(items, count):
                count, fresh = count - 1, False
                yield item
            if count and fresh and self._epoch and self._external.cycle:
                raise _one_shot()
            if count and (fresh or not quiet):
                return
            if count:
                self.restart()

    def _open(self) -> Iterator[Any]:
        source, size, epoch = self._external.source, self._batch_size, self._epoch
        if inspect.isgeneratorfunction(source):
            return itertools.chain(source())
        if isinstance(source, Iterable):
            return itertools.chain(iter(source))  # once ended, a chain stays so, whatever the source would do
        if not _takes_argument(source):
            return itertools.chain(itertools.starmap(source, itertools.repeat(())))
        samples = (SampleInfo(n, n % size, n // size, epoch) for n in itertools.count())
        return itertools.chain(map(source, itertools.count() if self._external.batch else samples))

    def _parts(self, item: Any) -> list[Any]:
        wanted = self._external.num_outputs
        if wanted is None:
            return [item]
        if not isinstance(item, list | tuple) or len(item) != wanted:
            found = len(item) if isinstance(item, list | tuple) else f"one {type(item).__name__}"
            raise ValueError(f"The source has num_outputs={wanted}, but gave {found}. Give a tuple of {wanted}.")
        return list(item)

    def _batches(self, parts: list[Any]) -> list[list[torch.Tensor]]:
        """Each part is a list of samples or one array. All are copied together, so that the GPU is awaited once."""
        arrays = [array for part in parts for array in (part if isinstance(part, list | tuple) else [part])]
        copies = iter(self._copies(arrays))
        copied = [[next(copies) for _ in part] if isinstance(part, list | tuple) else next(copies) for part in parts]
        return list(map(self._samples, copied))

    def _samples(self, copied: list[torch.Tensor] | torch.Tensor) -> list[torch.Tensor]:
        count = len(copied) if isinstance(copied, list) or copied.ndim else 0
        if not 0 < count <= self._batch_size:
            raise ValueError(
                f"The source gave {count} samples, but a batch holds 1 to batch_size={self._batch_size}. "
                "Raise batch_size, or pass batch=False if it gives single samples."
            )
        return list(copied)

    def _copies(self, values: list[Any]) -> list[torch.Tensor]:
        return snapshots(list(map(viewed, values)), self.device, self._external.cuda_stream)


def _takes_argument(function: Any) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    except ValueError:  # a built-in with no signature
        pass
    return False


# What a pipeline gives for each of its outputs.


class Batch:
    """Samples of one dtype on one device, whose shapes may differ."""

    def __init__(self, samples: Sequence[torch.Tensor]) -> None:
        dtypes = sorted({str(sample.dtype).removeprefix("torch.") for sample in samples})
        if len(dtypes) > 1:
            raise TypeError(f"A batch mixes the dtypes {dtypes}. Cast them, or pass num_outputs if they are fields.")
        self._samples = samples

    def __len__(self) -> int:
        return len(self._samples)

    def __iter__(self) -> Iterator[Any]:
        return map(exposed, self._samples)

    def at(self, index: int) -> Any:
        """A NumPy array on the CPU, and a tensor on the GPU."""
        return exposed(self._samples[index])

    __getitem__ = at

    def as_tensor(self) -> torch.Tensor:
        stacked: torch.Tensor = stack(self._samples)
        return stacked

    def as_array(self) -> np.ndarray:
        return self.as_tensor().numpy(force=True)

    def as_cpu(self) -> Batch:
        return Batch([sample.cpu() for sample in self._samples])


def exposed(sample: torch.Tensor) -> Any:
    return sample.numpy() if sample.is_cpu and str(sample.dtype) != "torch.bfloat16" else sample


def viewed(value: Any) -> torch.Tensor:
    """A tensor on the memory of an array from any library, or of a DLPack capsule."""
    import torch

    if isinstance(value, torch.Tensor):
        return value.detach()
    if not isinstance(value, np.ndarray) and (hasattr(value, "__dlpack__") or type(value).__name__ == "PyCapsule"):
        return torch.from_dlpack(value)  # type: ignore[attr-defined]
    if not is_numeric(array := np.asarray(value)):
        raise TypeError(f"A sample must be an array of numbers or a DLPack capsule, not {type(value).__name__}.")
    return as_tensor(array)
