"""The two jobs that the loader gives its processes. Each result depends on the request alone."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..decode import direct
from ..decode.collate import Allocate, size_for_user
from ..decode.recipe import Name, Recipe, owned
from ..decode.rows import Numbered, Rows
from ..errors import LoaderError, SampleError
from ..order.seeds import Identity, seeded
from ..order.stream import Plan, Position, Stream
from ..tar.table import Files, SamplePacker, pack, unpack, unpack_samples
from ..workers.wire import LARGE


class Cut(NamedTuple):
    """A task as the parent sees it: it passes the samples on unopened."""

    samples: bytes | np.ndarray  # an array, so that the arena carries it, if it is large
    errors: list[LoaderError]
    before: bytes
    after: bytes
    seconds: float


class Chunk(NamedTuple):
    """A task's rows: as `batch` if they fill one, and otherwise in `rows`."""

    size: int
    batch: Any
    rows: list[Any] | None
    names: bytes
    errors: list[LoaderError]
    weight: int  # about how many bytes
    seconds: float


class ReadJob:
    """Cuts the tasks with the given numbers. The position that comes with them matters only to a new reader."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._stream: Stream | None = None

    def __call__(self, request: list[Any], allocate: Allocate, progress: Callable[[int], None]) -> list[Any]:
        """Cuts, then None if the stream has ended, or the error that ended it."""
        first, count, position = request
        if self._stream is None:
            self._stream = Stream(self._plan, Position(*unpack(position)), progress)
            self._packer = SamplePacker()
        replies: list[Any] = []
        started = time.perf_counter()
        while len(replies) < count:
            try:
                task = self._stream.cut()
            except LoaderError as error:
                return [*replies, error]
            if task is None:
                return [*replies, None]
            if task.before.task >= first:
                with self._packer.pack(task.samples) as packed:
                    samples = _for_the_wire(packed, allocate)
                now = time.perf_counter()
                replies.append([samples, task.errors, pack(task.before), pack(task.after), now - started])
                started = now
        return replies

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()


class DecodeJob:
    def __init__(self, recipe: Recipe, identity: Identity) -> None:
        self.recipe, self._identity = recipe, identity
        self._random = any(recipe.functions())
        self._direct = direct.applies(recipe)
        self._files = Files()

    def __call__(self, task: list[Any], allocate: Allocate, progress: Callable[[int], None]) -> Any:
        started = time.perf_counter()
        number, packed, excluded = task
        self._files.check_again()
        samples, recipe = unpack_samples(packed), self.recipe
        full = len(samples) == recipe.batch_size and not excluded
        if self._direct and full and (batch := direct.direct_batch(recipe, samples, self._files, allocate)):
            names = b"" if recipe.exact else pack([(layout.url, key) for layout, key, _ in samples])
            return [len(samples), batch, None, names, [], _weight(batch), time.perf_counter() - started]
        numbered = [sample for sample in enumerate(samples) if sample[0] not in excluded]
        work = partial(self._decode, numbered, allocate, progress)
        return [
            *(seeded((*self._identity, number), work) if self._random else work()),
            time.perf_counter() - started,
        ]

    def close(self) -> None:
        self._files.close()

    def _decode(self, samples: Numbered, allocate: Allocate, progress: Callable[[int], None]) -> list[Any]:
        made = Rows(self.recipe, samples, self._files, progress)
        progress(-1)
        rows, names = made.rows, made.names
        weight = len(rows) * _weight(rows[0]) if rows else 0
        if len(rows) == self.recipe.batch_size:
            if self.recipe.exact:
                return [len(rows), self.recipe.finish(rows, names, allocate), None, b"", made.errors, weight]
            if (batch := self._stacked(rows, names, allocate)) is not None:
                return [len(rows), batch, None, pack(names), made.errors, weight]
        return [len(rows), None, list(map(owned, rows)), pack(names), made.errors, weight]

    def _stacked(self, rows: list[Any], names: list[Name], allocate: Allocate) -> Any:
        """These rows are a final batch only if no earlier task was short, which just the parent knows."""
        try:
            return None if self.recipe.collate else self.recipe.stacked(rows, names, allocate)
        except SampleError:
            return None


def _for_the_wire(packed: memoryview, allocate: Allocate) -> bytes | np.ndarray:
    if len(packed) < LARGE:
        return bytes(packed)
    array = allocate((len(packed),), np.uint8)
    array[:] = packed
    return array


def _weight(row: Any) -> int:
    return sum(map(size_for_user, row.values() if isinstance(row, dict) else row))
