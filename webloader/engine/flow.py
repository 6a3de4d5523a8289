"""Move tasks from the reader to the decode workers, and their results out in order."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..errors import LoaderError, SampleError, ShardError, WorkerError
from ..order.state import Place
from ..order.stream import Plan, Position
from ..storage.urls import label
from ..tar.table import pack, text, unpack, unpack_samples
from ..workers.inline import InlinePool
from ..workers.pool import STRIKES, Crash, Pool
from .jobs import Chunk, Cut

AnyPool = Pool | InlinePool

REQUESTS = 2  # that the reader has at a time, so that it never waits for the next

# A message costs the parent the same whatever it holds, so small tasks come from the reader in bundles.
_BUNDLE = 8
_BUNDLE_BYTES = 1 << 22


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
        self._first = self._requested = self._received = place.task
        self._cuts: deque[_Sent] = deque()  # waiting for room
        self._sent: deque[_Sent] = deque()
        self._task_bytes = self._result_bytes = 0  # the largest so far
        self._limit = self._bundle = 1
        self._reading = True
        self._failure: LoaderError | None = None  # the reader's, which waits for the tasks before it

    @property
    def ended(self) -> bool:
        return not (self._reading or self._cuts or self._sent or self._failure)

    def advance(self) -> Result | None:
        """The next result, or None if there is none after a short wait."""
        self._dispatch()
        if not (self._decoders.ready() and self._cuts):
            block = bool(self._sent or self._reading) and not self._decoders.ready()
            self._decoders.wait([self._reader], block=block)  # type: ignore[list-item]
            self._dispatch()
        if self._decoders.ready():
            return self._collect()
        if self._failure and not self._sent:
            raise self._failure
        return None

    def _dispatch(self) -> None:
        while True:
            if len(self._cuts) < self._bundle:
                self._read()
            if not self._cuts or len(self._sent) >= self._limit:
                return
            self._sent.append(sent := self._cuts.popleft())
            self._decoders.submit([sent.number, sent.cut.samples, []])

    def _resize(self) -> None:
        """Keep what is in flight within the memory bound, short of leaving a worker without a task."""
        budget = self._plan.max_memory // 8
        room = budget // (self._task_bytes + self._result_bytes) if self._result_bytes else 0
        self._limit = min(self._depth, max(self._workers, room))
        self._bundle = min(self._depth, _BUNDLE, max(min(_BUNDLE_BYTES, budget // 8) // self._task_bytes, 1))

    def _read(self) -> None:
        while self._reading and len(self._cuts) < self._bundle:
            while len(self._reader) < REQUESTS:
                count = min(self._bundle, max(self._received - self._first, 1))  # the first batch must not wait
                self._reader.submit([self._requested, count, self._position])
                self._requested += count
            if not self._reader.ready():
                return
            try:
                replies = _pop(self._reader)
            except Crash as crash:
                replies = [self._reader_crash(crash)]
            for reply in replies:
                self._take(reply)

    def _take(self, reply: list[Any] | LoaderError | None) -> None:
        if not isinstance(reply, list):
            self._reading, self._failure = False, reply
            return
        cut = Cut(*reply)
        self._cuts.append(_Sent(self._received, cut))
        self._received, self._position = self._received + 1, cut.after
        if len(cut.samples) > self._task_bytes:
            self._task_bytes = len(cut.samples)
            self._resize()

    def _collect(self) -> Result | None:
        sent = self._sent[0]
        try:
            chunk = Chunk(*_pop(self._decoders))
        except Crash as crash:
            self._narrow(sent, crash)
            return None
        self._sent.popleft()
        if chunk.weight >= self._result_bytes:
            self._result_bytes = chunk.weight + 1
            self._resize()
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


def _pop(pool: AnyPool) -> Any:
    try:
        return pool.pop()
    except LoaderError:
        raise
    except Exception as error:  # users' functions are caught in the job, so this is about getting there and back
        raise WorkerError(
            f"{type(error).__name__}: {error}. Check that functions and values can be pickled and imported."
        ) from error
