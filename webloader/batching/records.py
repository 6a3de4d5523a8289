"""The three records that carry samples to the loop: a task, its outputs, and a step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..common import from_msgpack, to_msgpack
from ..decode.pipelines import UNKNOWN
from ..decode.sample import Name
from ..errors import LoaderError
from ..samples.table import Layout, text
from ..state.positions import NOTHING, EpochPosition, StreamPosition


class Outputs(NamedTuple):
    """What a decode worker made: a finished batch in `item`, or in `parcel` the rows or tokens for later ones."""

    size: int = 0  # rows or tokens
    repeats: int = 0  # how many of them, at the end, stand in for bad samples
    item: Any = None
    parcel: Any = None
    names: bytes = b""  # each sample's shard and key
    sources: Mapping[str, int] | None = None  # in a mix, how many samples each source gave to the batch
    output_sources: bytes = NOTHING  # in a mix that is regrouped, the source and size of each output
    errors: Sequence[LoaderError] = ()
    good: int = 0  # samples that were decoded without an error
    filtered: int = 0  # samples that a pipeline left out
    gave_rows: Mapping[str, bool] | None = None  # in a mix, for each source with a sample in the task
    footprint: int = 0  # about how many bytes
    seconds: float = 0.0
    holes: Sequence[Sequence[int]] = ()  # from where to where the outputs are of excluded samples

    @property
    def is_batch(self) -> bool:
        return self.size > 0 and self.parcel is None


class Part(NamedTuple):
    """Some of a task's outputs."""

    outputs: Outputs
    start: int
    stop: int


@dataclass(slots=True, eq=False)
class Task:
    """Samples that one worker decodes together. A stream's last task has none, and its number is their count."""

    stream: int
    number: int
    is_padding: bool = False  # whether its samples only serve as padding
    samples: Any = None  # a Table; between processes a parcel, which the parent passes on unopened
    crashing_rows: Sequence[int] = ()  # that end their worker
    singly: bool = False  # whether a pipeline gets one sample at a time, to find such a row
    identity: Sequence[int] = ()  # the stream and number that seed it, if it was begun under others

    # What the reader says of it. Workers are not sent these.
    size: int = 0
    skipped: int = 0  # outputs that were consumed before it came to this stream
    before: bytes = b""  # the ReaderPosition from which it comes again; empty if it is never consumed in part
    after: bytes = b""
    pass_numbers: Sequence[int] = ()  # by source
    pass_number: int = 0  # of the mix as a whole
    last: bool = False
    errors: Sequence[LoaderError] = ()  # the parent adds the worker's
    counts: Mapping[str, int] = field(default_factory=dict)  # by their names in `Stats`
    warning: str | None = None
    seconds: float = 0.0

    # What the parent learns.
    crashes: Sequence[LoaderError] = ()  # of those rows
    reply: Outputs | Exception | None = None

    def for_worker(self) -> list[Any]:
        suspects = list(self.crashing_rows), self.singly
        return [self.stream, self.number, self.is_padding, self.samples, *suspects, list(self.identity)]

    def for_parent(self) -> list[Any]:
        place = self.size, self.skipped, self.before, self.after, self.pass_numbers, self.pass_number, self.last
        notes = self.errors, self.counts, self.warning, self.seconds
        return [*self.for_worker(), *place, *notes]

    @property
    def outputs(self) -> Outputs:
        return _answered(self.reply)

    def position_after(self, batch: int) -> StreamPosition:
        """Its stream's, once all its outputs are consumed and `batch` is the next."""
        return StreamPosition(batch, self.after, self.number + (not self.last))


@dataclass(slots=True, eq=False)
class Step:
    """One turn of one rank, and its batch. Until a worker has joined that, it lies in `parts`."""

    stream: int
    index: int  # of the batch in its stream
    position: StreamPosition  # of its stream, after it
    size: int = 0  # rows, padding included
    padding: int = 0
    parts: list[Part] = field(default_factory=list)
    padding_parts: list[Part] = field(default_factory=list)
    reply: Outputs | Exception | None = None
    sent: bool = False  # whether a worker was asked to join it
    short: bool = False  # whether its stream ended before the batch was full
    spare_tokens: int = 0  # after its last full row
    ended: bool = False  # whether its stream had ended before it, so that it can only be padding

    turn: int = 0
    next_turn: int = 0  # this rank's
    positions: Mapping[int, StreamPosition] | None = None  # of all this rank's streams, after it
    longest: int = 0  # see EpochPosition
    order_start: EpochPosition | None = None  # if its iteration ran on into a new order, where that began

    # What the rank knows of its streams here, from which the ranks find their number of steps.
    needs: int = 0  # under "pad" the step exists if some stream has so many batches
    most: int = 0  # batches that one of them is known to have
    complete: bool = False  # whether all of them have what this step needs under "drop"
    exhausted: bool = False  # whether none has a batch for this rank any more

    @property
    def outputs(self) -> Outputs:
        return _answered(self.reply)

    def hand_over(self) -> Any:
        """Its batch. The step lets go of it, since it is kept for longer than the batch's memory should be."""
        outputs = self.outputs
        self.reply = Outputs(names=outputs.names, sources=outputs.sources)
        return outputs.item


def _answered(reply: Outputs | Exception | None) -> Outputs:
    if isinstance(reply, Exception):
        raise reply
    assert reply is not None
    return reply


def first_outputs(parts: Sequence[Part], count: int) -> list[Part]:
    """So many outputs of these parts, going round if need be."""
    taken: list[Part] = []
    while count:
        outputs, start, stop = parts[len(taken) % len(parts)]
        taken.append(Part(outputs, start, min(stop, start + count)))
        count -= taken[-1].stop - start
    return taken


def outputs_between(parts: Sequence[Part], start: int, stop: int) -> list[Part]:
    """Counted through these parts, end to end."""
    taken = []
    for outputs, first, last in parts:
        if (low := first + max(start, 0)) < (high := min(first + stop, last)):
            taken.append(Part(outputs, low, high))
        start, stop = start - (last - first), stop - (last - first)
    return taken


def total_size(parts: Sequence[Part]) -> int:
    return sum(part.stop - part.start for part in parts)


# The shards and keys of a batch's samples, as bytes that the parent opens only if it is asked for `origins`.


def encode_names(layouts: Sequence[Layout], keys: Sequence[bytes]) -> bytes:
    numbers = {layout: number for number, layout in enumerate(dict.fromkeys(layouts))}
    shards = [(layout.url, layout.source) for layout in numbers]
    return to_msgpack((shards, list(map(numbers.__getitem__, layouts)), keys))


def decode_names(names: bytes, rows: slice = slice(None)) -> list[Name]:
    shards, numbers, keys = from_msgpack(names)
    layouts = [Layout(url, None, (), source) for url, source in shards]
    return list(zip(map(layouts.__getitem__, numbers[rows]), keys[rows], strict=True))


def origins(names: bytes) -> list[tuple[str, str] | tuple[None, None]]:
    decoded = decode_names(names) if names else []
    return [(None, None) if layout.url == UNKNOWN[0].url else (layout.url, text(key)) for layout, key in decoded]
