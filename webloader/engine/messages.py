"""What travels between the parent, the reader and the decode workers. On the wire each is a plain list."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..errors import LoaderError
from ..tar.table import Layout, pack, text, unpack

ROWS_A_REQUEST = 1 << 32  # a worker's mark is a row, plus this for each request before that row's in the message


class Decode(NamedTuple):
    """A request for a task's outputs."""

    stream: int
    filler: bool
    number: int
    samples: Any
    excluded: list[int]  # the rows that end their worker
    singly: bool  # whether a pipeline gets one sample at a time, to find such a row


class Finish(NamedTuple):
    """A request for a batch that is made of tasks' outputs."""

    stream: int
    number: int
    parts: list[list[Any]]
    real: int  # the parts from this one on are padding


class PackedTask(NamedTuple):
    """A Task as the parent sees it: it passes the samples on unopened."""

    number: int
    before: bytes
    after: bytes
    laps: list[int]
    last: bool
    errors: list[LoaderError]
    filtered: int
    dropped: int
    warning: str | None
    samples: Any
    size: int
    seconds: float


class DecodedTask(NamedTuple):
    """A task's outputs: as a batch if they may be one as they are, and else as a parcel that only workers open."""

    size: int = 0  # rows or tokens
    repeats: int = 0  # how many of them, at the end, stand in for bad samples
    batch: list[Any] | None = None
    parcel: Any = None
    names: bytes = b""
    outputs: bytes = pack(())  # in a mix, the source and size of each
    errors: Sequence[LoaderError] = ()
    good: int = 0  # samples that were decoded without an error
    filtered: int = 0
    weight: int = 0  # about how many bytes
    seconds: float = 0.0


class Batch(NamedTuple):
    item: Any
    names: bytes
    sources: dict[str, int]  # in a mix, how many samples each gave
    seconds: float = 0.0


class Part(NamedTuple):
    """Some of a task's outputs."""

    task: DecodedTask
    start: int
    stop: int

    def packed(self) -> list[Any]:
        task = self.task
        item, names = task.batch[:2] if task.batch else (None, task.names)
        return [item, task.parcel, names, self.start, self.stop, task.size - task.repeats]


def pack_names(layouts: Sequence[Layout], keys: Sequence[bytes]) -> bytes:
    numbers = {layout: number for number, layout in enumerate(dict.fromkeys(layouts))}
    return pack(([(layout.url, layout.source) for layout in numbers], list(map(numbers.__getitem__, layouts)), keys))


def unpack_names(names: bytes, rows: slice = slice(None)) -> list[tuple[Layout, bytes]]:
    kinds, numbers, keys = unpack(names)
    layouts = [Layout(url, None, (), source) for url, source in kinds]
    return list(zip(map(layouts.__getitem__, numbers[rows]), keys[rows], strict=True))


def origins(names: bytes) -> list[tuple[str, str]]:
    return [(layout.url, text(key)) for layout, key in unpack_names(names)] if names else []
