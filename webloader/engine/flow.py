"""Move tasks from the reader to the decode workers, and their results out in order."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from ..errors import LoaderError, SampleError, ShardError, WorkerError
from ..order.state import Place
from ..order.stream import Plan, Position
from ..shards.samples import pack, text, unpack, unpack_samples
from ..shards.urls import label
from ..workers.inline import InlinePool
from ..workers.pool import STRIKES, Crash, Pool
from .jobs import Chunk, Cut

AnyPool = Pool | InlinePool

READER_DEPTH = 4  # tasks cut before a worker is free for them


class Result(NamedTuple):
    chunk: Chunk
    errors: list[LoaderError]
    before: Position
    after: Position
    read_seconds: float


@dataclass(slots=True)
class _Sent:
    number: int
    cut: Cut
    excluded: dict[int, LoaderError] = field(default_factory=dict)  # samples that kill workers


class Flow:
    def __init__(self, reader: AnyPool, decoders: AnyPool, plan: Plan, place: Place, workers: int, depth: int) -> None:
        self._reader, self._decoders, self._plan = reader, decoders, plan
        self._workers, self._depth = max(workers, 1), depth
        self._position = pack(place.position)
        self._requested = self._received = place.task
        self._sent: deque[_Sent] = deque()
        self._task_bytes = self._result_bytes = 0  # the largest so far
        self._reading = True
        self._failure: Exception | None = None  # the reader's, which waits for the tasks before it

    @property
    def ended(self) -> bool:
        return not (self._reading or self._sent or self._failure)

    def advance(self) -> Result | None:
        """The next result, or None if there is none after a short wait."""
        self._dispatch()
        block = not self._decoders.ready() and (self._reading or bool(self._sent))
        self._decoders.wait([self._reader], block=block)  # type: ignore[list-item]
        self._dispatch()
        if self._decoders.ready():
            return self._collect()
        if self._failure and not self._sent:
            raise self._failure
        return None

    def _room(self, each: int) -> int:
        """How many things of this size the memory bound lets be in flight."""
        return self._plan.max_memory // 8 // each if each else 0

    def _dispatch(self) -> None:
        limit = min(self._depth, max(self._workers, self._room(self._task_bytes + self._result_bytes)))
        if not self._result_bytes:
            limit = min(limit, self._workers)
        while self._reading:
            while len(self._reader) < max(min(READER_DEPTH, self._depth, self._room(self._task_bytes)), 1):
                self._reader.submit([self._requested, self._position])
                self._requested += 1
            if len(self._sent) >= limit or not self._reader.ready():
                return
            self._forward()

    def _forward(self) -> None:
        try:
            reply = self._reader.pop()
        except Crash as crash:
            reply, self._failure = None, self._reader_crash(crash)
        except LoaderError as error:
            reply, self._failure = None, error
        if reply is None:
            self._reading = False
            return
        cut = Cut(*reply)
        self._position, self._task_bytes = cut.after, max(self._task_bytes, cut.samples.nbytes)
        self._sent.append(_Sent(self._received, cut))
        self._decoders.submit([self._received, cut.samples, []])
        self._received += 1

    def _collect(self) -> Result | None:
        sent = self._sent[0]
        try:
            chunk = Chunk(*self._decoders.pop())
        except Crash as crash:
            self._narrow(sent, crash)
            return None
        self._sent.popleft()
        self._result_bytes = max(self._result_bytes, chunk.weight, 1)
        cut = sent.cut
        errors = [*sent.excluded.values(), *chunk.errors, *cut.errors]
        return Result(chunk, errors, Position(*unpack(cut.before)), Position(*unpack(cut.after)), cut.seconds)

    def _narrow(self, sent: _Sent, crash: Crash) -> None:
        samples = unpack_samples(sent.cut.samples)
        layout, key, _ = samples[crash.mark or 0]
        if crash.mark is None:
            raise WorkerError(
                f"Task {sent.number}, which starts at {layout.url}, key {text(key)!r}: {crash} No one sample is "
                "to blame: look at collate, batch_transforms and free memory, or debug with processes=0."
            ) from None
        problem = f"it ended its worker {STRIKES} times; the last one {crash.cause}. Debug it with processes=0."
        error = SampleError(layout.url, text(key), None, problem)
        if not self._plan.skip:
            raise error from None
        sent.excluded[crash.mark] = error
        self._decoders.submit([sent.number, sent.cut.samples, list(sent.excluded)], first=True)

    def _reader_crash(self, crash: Crash) -> LoaderError:
        problem = f"ended the reader {STRIKES} times; the last one {crash.cause}. Check the disk and free memory."
        if crash.mark is None:
            return WorkerError(f"Cutting task {self._received} {problem}")
        return ShardError(label(self._plan.shards.urls[crash.mark]), f"reading it {problem}")
