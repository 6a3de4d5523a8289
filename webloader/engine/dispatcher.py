"""Move tasks from the reader to the decode workers, so that each stream's results are ready when its turn comes."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from ..errors import LoaderError, SampleError, ShardError, WorkerError
from ..order.plan import Plan
from ..storage.urls import label
from ..tar.table import Table, text
from ..workers.inline import InlinePool
from ..workers.parcels import unwrap
from ..workers.pool import STRIKES, Crash, Pool, Ticket
from .messages import ROWS_A_REQUEST, Decode, DecodedTask, Finish, PackedTask

AnyPool = Pool | InlinePool

_REQUESTS = 2  # that the reader has for a lane, so that it never waits for the next
# A message costs the parent the same whatever it holds, so small tasks come from the reader in bundles.
_BUNDLE = 8
_BUNDLE_BYTES = 1 << 22
_QUICK = 0.01  # seconds; tasks that take less go to the workers in pairs, for the same reason


@dataclass(slots=True, eq=False)
class Work:
    """A request to a decode worker. Its reply may be an error."""

    request: Decode | Finish | None  # None once it is answered
    task: PackedTask | None = None
    reply: Any = None
    crashes: list[LoaderError] = field(default_factory=list)  # of the samples that had to be left out

    def get(self) -> Any:
        if isinstance(self.reply, Exception):
            raise self.reply
        return self.reply


@dataclass(slots=True, eq=False)
class Lane:
    """The way of one stream's tasks number `next`, `next + stride` and so on."""

    stream: int
    filler: bool
    state: bytes  # from which a new reader would go on
    next: int
    stride: int = 1
    requests: deque[Ticket] = field(default_factory=deque)
    requested: int = 0
    received: int = 0
    waiting: deque[PackedTask | LoaderError] = field(default_factory=deque)  # for a worker
    sent: deque[Work] = field(default_factory=deque)
    ended: bool = False

    @property
    def upcoming(self) -> int:
        """The number of the task whose result comes next."""
        return self.next - (self.requested - self.received + len(self.waiting) + len(self.sent)) * self.stride

    def ready(self) -> bool:
        return bool(self.sent) and self.sent[0].reply is not None


def depth(workers: int, queue_size: int | None) -> int:
    """How many messages may be at the workers."""
    return queue_size or 2 * workers + 2


class Dispatcher:
    def __init__(
        self, reader: AnyPool, decoders: AnyPool, plan: Plan, workers: int, queue_size: int | None, piped: bool
    ) -> None:
        self._reader, self._decoders, self._plan = reader, decoders, plan
        self._workers, self._depth, self._piped = workers, depth(workers, queue_size), piped
        self._may_pair = workers > 0 and queue_size is None
        self._lanes: deque[Lane] = deque()  # in the order of their next turns
        self._messages: list[tuple[Ticket, list[Work]]] = []
        self._finishing: deque[Work] = deque()  # not yet sent
        self._task_bytes = self._result_bytes = 0  # the largest so far
        self._room = self._bundle = self._together = 1
        self._seconds, self._pairs_fit = 4 * _QUICK, False  # a running mean of a task's time
        self.limit = 1  # of messages at the workers

    def add(self, lane: Lane) -> None:
        """Have a lane worked on before it is asked for."""
        self._lanes.append(lane)

    def pop(self, lane: Lane) -> tuple[PackedTask, DecodedTask]:
        """A lane's next result, which must be ready."""
        work = lane.sent.popleft()
        decoded, task = DecodedTask(*work.get()), work.task
        assert task is not None
        if lane in self._lanes:
            self._lanes.remove(lane)
            if not task.last:
                self._lanes.append(lane)
        if decoded.weight >= self._result_bytes:
            self._result_bytes = decoded.weight + 1
            self._resize()
        if self._may_pair:
            self._seconds += (decoded.seconds - self._seconds) / 4
            self._together = 2 if self._seconds < _QUICK and self._pairs_fit else 1
        errors = [*work.crashes, *decoded.errors, *task.errors]
        return task._replace(samples=None), decoded._replace(errors=errors) if errors else decoded

    def finish(self, request: Finish) -> Work:
        """Have a worker make a batch. The request waits to share a message with the next task."""
        self._finishing.append(work := Work(request))
        return work

    def advance(self, ready: Callable[[], bool], lane: Lane | None) -> bool:
        """Keep the workers busy, `lane` first, and wait a moment if what is wanted is not ready."""
        if self._dispatch(lane) or not ready():
            self._decoders.wait([self._reader], block=not ready())  # type: ignore[list-item]
            self._collect()
            self._dispatch(lane)
        return ready()

    def _dispatch(self, wanted: Lane | None) -> bool:
        """Return whether a lane has nothing left to send."""
        lanes = [wanted] if wanted else []
        if self._workers:  # without any, nothing is gained by working ahead
            lanes += islice((lane for lane in self._lanes if lane is not wanted), self.limit - len(lanes))
        starved = False
        for place, lane in enumerate(lanes):
            share = (self.limit + len(lanes) - 1 - place) // len(lanes) * self._together
            while len(lane.sent) <= share - self._together and (lane.waiting or self._read(lane, share)):
                self._send(lane)
            if self._workers:
                starved |= not self._read(lane, share) and not lane.ended
        while self._finishing:
            self._start([self._finishing.popleft() for _ in range(min(self._together, len(self._finishing)))])
        return starved

    def _resize(self) -> None:
        """Keep what is in flight within the memory bound, short of leaving a worker without a task."""
        if self._workers:
            budget = self._plan.max_memory // 8
            # Outputs that are regrouped wait as a parcel, and again as a batch.
            outputs = self._result_bytes * (1 if self._plan.task_is_batch else 3)
            self.limit = min(self._depth, max(self._workers, budget // (self._task_bytes + outputs) if outputs else 0))
            self._pairs_fit = 2 * self._depth * (self._task_bytes + outputs) <= budget
            self._room = budget // max(self._task_bytes, 1)
            self._bundle = max(
                min(self._depth, _BUNDLE, min(_BUNDLE_BYTES, budget // 8) // max(self._task_bytes, 1)), 1
            )

    def _read(self, lane: Lane, share: int) -> bool:
        """Take the reader's replies and ask for more. Return whether a task waits."""
        while not lane.ended and len(lane.waiting) < self._bundle:
            room = max(self._room // max(len(self._lanes), 1), share) - len(lane.sent)
            while (
                len(lane.requests) < _REQUESTS
                and (free := room - (lane.requested - lane.received) - len(lane.waiting)) > 0
            ):
                count = min(self._bundle, max(lane.received, 1), free)  # the first batch must not wait
                request = [lane.stream, lane.filler, lane.state, lane.next, count, lane.stride]
                lane.requests.append(self._reader.start(request, huge=not self._room))
                lane.next, lane.requested = lane.next + count * lane.stride, lane.requested + count
            if not lane.requests or not lane.requests[0].done:
                break
            try:
                replies = _result(lane.requests.popleft())
            except Crash as crash:
                replies = [self._reader_crash(crash)]
            for reply in replies:
                self._receive(lane, reply)
        return bool(lane.waiting)

    def _receive(self, lane: Lane, reply: list[Any] | LoaderError) -> None:
        if isinstance(reply, LoaderError):
            lane.waiting.append(reply)
            lane.ended = True
            return
        lane.waiting.append(task := PackedTask(*reply))
        lane.state, lane.received, lane.ended = task.after, lane.received + 1, task.last
        if task.size and len(task.samples) > self._task_bytes:
            self._task_bytes = len(task.samples)
            self._resize()

    def _send(self, lane: Lane) -> None:
        works: list[Work] = []
        while lane.waiting and len(works) < self._together:
            task = lane.waiting.popleft()
            if isinstance(task, LoaderError):
                lane.sent.append(Work(None, reply=task))
            elif not task.size:
                lane.sent.append(Work(None, task, DecodedTask()))
            else:
                works.append(Work(Decode(lane.stream, lane.filler, task.number, task.samples, [], False), task))
                lane.sent.append(works[-1])
        if works:
            self._start([*(self._finishing.popleft() for _ in works if self._finishing), *works])

    def _start(self, works: list[Work]) -> None:
        self._messages.append((self._decoders.start([list(work.request or ()) for work in works]), works))
        if not self._workers:
            self._collect()

    def _collect(self) -> None:
        messages, self._messages = self._messages, []
        for ticket, works in messages:
            if not ticket.done:
                self._messages.append((ticket, works))
                continue
            try:
                replies = _result(ticket)
            except Crash as crash:
                self._narrow(works, crash)
                continue
            except LoaderError as error:
                replies = [error] * len(works)
            for work, reply in zip(works, replies, strict=True):
                if isinstance(work.request, Decode) and work.request.singly:  # no sample ended the worker on its own
                    reply = _nobody_to_blame(work.request, f"The same task ended its worker {STRIKES} times.")
                work.reply, work.request = reply, None

    def _narrow(self, works: list[Work], crash: Crash) -> None:
        """Find out what ends the worker, and go on without it if that is allowed."""
        work, row = _located(works, crash.mark)
        others = [other for other in works if other is not work]
        for other in others:
            self._start([other])
        request = work.request
        assert request is not None
        if row is None or isinstance(request, Finish):
            if not others:
                work.reply = _nobody_to_blame(request, str(crash))
        elif self._piped and not request.singly:  # a stage may have read ahead, so the mark tells nothing yet
            work.request = request._replace(singly=True)
        else:
            table = Table.unpack(unwrap(request.samples))
            problem = f"it ended its worker {STRIKES} times; the last one {crash.cause}. Debug it with processes=0."
            work.crashes.append(SampleError(table.layouts[row].url, text(table.keys[row]), None, problem))
            work.request = request._replace(excluded=[*request.excluded, row], singly=False)
            if self._plan.errors == "raise" and not request.filler:
                work.reply = work.crashes[0]
        if work.reply is None:
            self._start([work])

    def _reader_crash(self, crash: Crash) -> LoaderError:
        problem = f"ended the reader {STRIKES} times; the last one {crash.cause}. "
        problem += "Check the disk, free memory, and the functions of select and batching."
        if crash.mark is None:
            return WorkerError(f"Cutting a task {problem}")
        return ShardError(label(self._plan.url(crash.mark)), f"reading it {problem}")


def _located(works: list[Work], mark: int | None) -> tuple[Work, int | None]:
    """The request and the row that a worker's mark stands for."""
    if mark is None:
        return works[-1], None
    return works[mark // ROWS_A_REQUEST], mark % ROWS_A_REQUEST


def _nobody_to_blame(request: Decode | Finish, what: str) -> WorkerError:
    where = f"Batch {request.number}"
    if isinstance(request, Decode):
        layout, key, _ = next(row for row in Table.unpack(unwrap(request.samples)).rows() if row[0])
        where = f"Task {request.number}, which starts at {layout.url}, key {text(key or b'')!r}"
    return WorkerError(
        f"{where}: {what} No one sample is to blame: look at collate, batch_transforms and free memory, "
        "or debug with processes=0."
    )


def _result(ticket: Ticket) -> Any:
    try:
        return ticket.get()
    except LoaderError:
        raise
    except Exception as error:  # users' functions are caught in the job, so this is about getting there and back
        raise WorkerError(
            f"{type(error).__name__}: {error}. Check that functions and values can be pickled and imported."
        ) from error
