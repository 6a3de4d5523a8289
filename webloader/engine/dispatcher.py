"""Move tasks from the reader to the decode workers, so that each stream's results are ready when its turn comes."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from .. import common
from ..batching.records import Outputs, Step, Task
from ..batching.steps import lone_sample
from ..errors import LoaderError, SampleError, ShardError, WorkerError
from ..order.plan import Plan
from ..samples.table import Table, text
from ..storage.access import label
from ..workers.pool import STRIKES, Crash, Pool, Ticket
from ..workers.wire import unwrap
from .decoding import ROWS_A_REQUEST, request_for
from .error_policy import ErrorPolicy
from .options import Options
from .reading import ReadRequest

_REQUESTS = 2  # that the reader has for a queue, so that it never waits for the next


@dataclass(slots=True, eq=False)
class TaskQueue:
    """One stream's tasks number `next`, `next + stride` and so on, on their way through the reader and the workers."""

    stream: int
    is_padding: bool
    position: bytes  # from which a new reader would go on
    next: int
    stride: int = 1
    requests: deque[Ticket] = field(default_factory=deque)  # at the reader
    requested: int = 0
    received: int = 0
    waiting: deque[Task] = field(default_factory=deque)  # for a worker
    sent: deque[Task] = field(default_factory=deque)
    ended: bool = False

    @property
    def undecoded(self) -> int:
        """How many tasks are asked of the reader, or wait for a worker."""
        return self.requested - self.received + len(self.waiting)

    @property
    def upcoming(self) -> int:
        """The number of the task whose result comes next."""
        return self.next - (self.undecoded + len(self.sent)) * self.stride

    def ready(self) -> bool:
        return bool(self.sent) and self.sent[0].reply is not None


class Dispatcher:
    """What all of an order's streams share. The pools may be touched only while `working`."""

    def __init__(
        self,
        pools: tuple[Pool, Pool],
        working: Callable[[], AbstractContextManager[None]],
        limits: FlowLimits,
        options: Options,
        plan: Plan,
        error_policy: ErrorPolicy,
    ) -> None:
        (self._reader, self._decoders), self._working, self.limits = pools, working, limits
        self.options, self.plan, self.mode = options, plan, options.mode
        self.error_policy, self.tally = error_policy, error_policy.tally
        self._queues: deque[TaskQueue] = deque()  # in the order of their next turns
        self._messages: list[tuple[Ticket, list[Work]]] = []  # at the workers
        self._to_join: deque[Step] = deque()

    @property
    def decoding(self) -> bool:
        """Whether any work is at the decode workers."""
        return bool(self._messages)

    def ready(self) -> int:
        """How many decoded tasks wait for the loop. Any thread may ask."""
        finished = self._decoders.finished()
        unread = {
            work for ticket, message in list(self._messages) if ticket.done or ticket in finished for work in message
        }
        tasks = (task for queue in list(self._queues) for task in list(queue.sent))
        return sum(task.size > 0 and (task.reply is not None or task in unread) for task in tasks)

    def add(self, queue: TaskQueue) -> None:
        """Have a queue worked on before it is asked for."""
        self._queues.append(queue)

    def next_task(self, queue: TaskQueue) -> Task:
        """Wait until it is decoded."""
        self._work_until(queue.ready, queue)
        task = queue.sent.popleft()
        outputs = task.outputs
        if queue in self._queues:
            self._queues.remove(queue)
            if not task.last:
                self._queues.append(queue)
        self.limits.saw_outputs(outputs.footprint, outputs.seconds)
        task.errors = [*task.crashes, *outputs.errors, *task.errors]
        self.tally.read += task.seconds
        self.tally.decode += outputs.seconds
        return task

    def start_join(self, step: Step) -> None:
        """Have a worker make a step's batch. Where tasks are quick, the request shares a message with the next."""
        if step.reply is None and not self.mode.batched:
            step.reply, step.parts, step.padding_parts = lone_sample(step), [], []
        elif step.reply is None:
            step.sent = True
            self._to_join.append(step)

    def wait_for_join(self, step: Step) -> None:
        if step.sent:
            self._work_until(lambda: step.reply is not None, None)
            self.tally.decode += step.outputs.seconds

    def _work_until(self, ready: Callable[[], bool], first: TaskQueue | None) -> None:
        """Keep the workers busy, with `first` before the others."""
        clock, is_logged = common.Clock(), False
        with self.tally.timing("wait"):
            while True:
                with self._working():
                    if self._dispatch(first) or not ready():
                        self._decoders.wait([self._reader], block=not ready())
                        self._collect()
                        self._dispatch(first)
                    if ready():
                        return
                    if not is_logged and (is_logged := clock.now() > common.LONG_WAIT):
                        common.log_wait(self._awaited(first))

    def _awaited(self, queue: TaskQueue | None) -> str:
        if queue and not queue.sent:
            shard = self._reader.mark_of(queue.requests[0]) if queue.requests else None
            return "the reader" if shard is None else f"the reader, which is at {label(self.plan.url(shard))}"
        task = queue.sent[0] if queue else None
        # Earlier messages may keep its worker busy.
        for ticket, message in sorted(self._messages, key=lambda sent: task not in sent[1]):
            if (mark := self._decoders.mark_of(ticket)) is not None:
                number, row = divmod(mark, ROWS_A_REQUEST)
                if isinstance(work := message[number], Task):
                    table = Table.from_buffers(unwrap(work.samples))
                    return f"a worker, which is at {table.layouts[row].url}, key {text(table.keys[row])!r}"
        return "a worker that is starting, or making a batch"

    def _dispatch(self, first: TaskQueue | None) -> bool:
        """Share the workers between the queues whose turns come next. Return whether one waits for the reader."""
        limits = self.limits
        queues = [first] if first else []
        if limits.workers:  # without any, nothing is gained by working ahead
            queues += islice((queue for queue in self._queues if queue is not first), limits.messages - len(queues))
        starved = False
        for number, queue in enumerate(queues):
            share = (limits.messages + len(queues) - 1 - number) // len(queues) * limits.together
            while len(queue.sent) <= share - limits.together and (queue.waiting or self._read(queue, share)):
                self._send(queue)
            if limits.workers and not self._read(queue, share) and not queue.ended:
                starved = True
        while self._to_join:
            self._start(self._steps_to_join(limits.together))
        return starved

    def _read(self, queue: TaskQueue, share: int) -> bool:
        """Take the reader's replies and ask for more. Return whether a task waits."""
        while not queue.ended and len(queue.waiting) < self.limits.bundle:
            self._request(queue, max(self.limits.tasks // max(len(self._queues), 1), share) - len(queue.sent))
            if not queue.requests or not queue.requests[0].done:
                break
            try:
                replies = _result(queue.requests.popleft())
            except Crash as crash:
                replies = [reader_crash(crash, self.plan)]
            for reply in replies:
                self._receive(queue, reply)
        return bool(queue.waiting)

    def _request(self, queue: TaskQueue, room: int) -> None:
        while len(queue.requests) < _REQUESTS and queue.undecoded < room:
            # Bundles grow with what has come, since the first batch must not wait for one.
            count = min(self.limits.bundle, max(queue.received, 1), room - queue.undecoded)
            request = ReadRequest(queue.stream, queue.is_padding, queue.position, queue.next, count, queue.stride)
            queue.requests.append(self._reader.start(list(request), huge=not self.limits.tasks))
            queue.next += count * queue.stride
            queue.requested += count

    def _receive(self, queue: TaskQueue, reply: list[Any] | LoaderError) -> None:
        if isinstance(reply, LoaderError):
            queue.waiting.append(Task(queue.stream, queue.next, reply=reply))
            queue.ended = True
            return
        task = Task(*reply)
        queue.waiting.append(task)
        queue.position, queue.received, queue.ended = task.after, queue.received + 1, task.last
        if task.size:
            self.limits.saw_task(len(task.samples))
        else:
            task.samples, task.reply = None, Outputs()

    def _send(self, queue: TaskQueue) -> None:
        tasks: list[Work] = []
        while queue.waiting and len(tasks) < self.limits.together:
            task = queue.waiting.popleft()
            queue.sent.append(task)
            if task.reply is None:
                tasks.append(task)
        if tasks:
            self._start(self._steps_to_join(len(tasks) if self.limits.together > 1 else 0) + tasks)

    def _steps_to_join(self, most: int) -> list[Work]:
        return [self._to_join.popleft() for _ in range(min(most, len(self._to_join)))]

    def _start(self, message: list[Work]) -> None:
        only_joins = isinstance(message[-1], Step)  # the loop waits for those, and tasks are further from it
        self._messages.append((self._decoders.start(list(map(request_for, message)), urgent=only_joins), message))
        if not self.limits.workers:
            self._collect()

    def _collect(self) -> None:
        messages, self._messages = self._messages, []
        for ticket, message in messages:
            if not ticket.done:
                self._messages.append((ticket, message))
                continue
            try:
                replies = _result(ticket)
            except Crash as crash:
                has_pipeline, raise_on_error = self.mode.has_pipeline, self.plan.raise_on_error
                for work in isolate_crash(message, crash, has_pipeline=has_pipeline, raise_on_error=raise_on_error):
                    self._start([work])
                continue
            except LoaderError as error:
                replies = [error] * len(message)
            for work, reply in zip(message, replies, strict=True):
                _answer(work, reply)


def _answer(work: Work, reply: list[Any] | Exception) -> None:
    """Its inputs are let go, since they may lie in shared memory."""
    work.reply = reply if isinstance(reply, Exception) else Outputs(*reply)
    if isinstance(work, Step):
        work.parts, work.padding_parts = [], []
        return
    if work.singly:  # no sample ended the worker on its own
        work.reply = nobody_to_blame(work, f"The same task ended its worker {STRIKES} times.")
    work.samples = None


def _result(ticket: Ticket) -> Any:
    try:
        return ticket.get()
    except LoaderError:
        raise
    except Exception as error:  # users' functions are caught in the job, so this is about getting there and back
        raise WorkerError(
            f"{type(error).__name__}: {error}. Check that functions and values can be pickled and imported."
        ) from error


# How much work is in flight: enough to keep every worker busy, and within an eighth of `max_memory`.

# A message costs the parent the same whatever it holds, so small tasks come from the reader in bundles.
_BUNDLE = 16
_BUNDLE_BYTES = 1 << 22
# For the same reason, tasks that take under so many seconds go to the workers in pairs, and under half that in fours.
_QUICK = 0.01
_MOST_TOGETHER = 4


def depth(workers: int, queue_size: int | None) -> int:
    """How many messages may be at the workers."""
    return queue_size or 2 * workers + 2


class FlowLimits:
    """The limits start at one, and grow once the sizes of a task and of its outputs are known."""

    def __init__(self, workers: int, queue_size: int | None, max_memory: int, output_copies: int) -> None:
        self.workers = workers
        self.messages = 1  # at the workers
        self.tasks = 1  # between the reader and the loop
        self.bundle = 1  # tasks in a message from the reader
        self.together = 1  # tasks in a message to a worker
        self._depth, self._budget, self._output_copies = depth(workers, queue_size), max_memory // 8, output_copies
        self._may_pair, self._most_together = workers > 0 and queue_size is None, 1
        self._task_bytes = self._output_bytes = 0  # the largest so far
        self._seconds = 4 * _QUICK  # a running mean of a task's time

    def saw_task(self, size: int) -> None:
        if size > self._task_bytes:
            self._task_bytes = size
            self._update()

    def saw_outputs(self, size: int, seconds: float) -> None:
        if size >= self._output_bytes:
            self._output_bytes = size + 1
            self._update()
        if self._may_pair:
            self._seconds += (seconds - self._seconds) / 4
            wanted = 1 if self._seconds >= _QUICK else 2 if self._seconds >= _QUICK / 2 else _MOST_TOGETHER
            self.together = min(wanted, self._most_together)

    def _update(self) -> None:
        if not self.workers:
            return
        task_bytes = max(self._task_bytes, 1)
        message_bytes = self._task_bytes + self._output_bytes * self._output_copies
        fitting = self._budget // message_bytes if self._output_bytes else 0
        self.messages = min(self._depth, max(self.workers, fitting))
        self._most_together = max(self._budget // (self._depth * max(message_bytes, 1)), 1)
        self.tasks = self._budget // task_bytes
        self.bundle = max(min(2 * self._depth, _BUNDLE, min(_BUNDLE_BYTES, self._budget // 8) // task_bytes), 1)


# Find what keeps ending a worker, and name it.

Work = Task | Step  # what a decode worker is asked for


def isolate_crash(message: list[Work], crash: Crash, *, has_pipeline: bool, raise_on_error: bool) -> list[Work]:
    """Narrow down which sample of a message ends its worker. Return what must be sent again, each by itself."""
    if crash.mark is None:
        suspect, row = message[-1], None
    else:
        suspect, row = message[crash.mark // ROWS_A_REQUEST], crash.mark % ROWS_A_REQUEST
    others = [work for work in message if work is not suspect]
    if row is None or isinstance(suspect, Step):
        if not others:
            suspect.reply = nobody_to_blame(suspect, str(crash))
    elif has_pipeline and not suspect.singly:  # a stage may have read ahead, so the mark tells nothing yet
        suspect.singly = True
    else:
        _set_aside(suspect, row, crash)
        if raise_on_error and not suspect.is_padding:
            suspect.reply = suspect.crashes[0]
    return [*others, suspect] if suspect.reply is None else others


def _set_aside(task: Task, row: int, crash: Crash) -> None:
    table = Table.from_buffers(unwrap(task.samples))
    problem = f"it ended its worker {STRIKES} times; the last one {crash.cause}. Debug it with processes=0."
    task.crashes = [*task.crashes, SampleError(table.layouts[row].url, text(table.keys[row]), None, problem)]
    task.crashing_rows, task.singly = [*task.crashing_rows, row], False


def nobody_to_blame(work: Work, problem: str) -> WorkerError:
    if isinstance(work, Step):
        where = f"Batch {work.index}"
    else:
        layout, key, _ = next(row for row in Table.from_buffers(unwrap(work.samples)).rows() if row[0])
        where = f"Task {work.number}, which starts at {layout.url}, key {text(key or b'')!r}"
    return WorkerError(
        f"{where}: {problem} No one sample is to blame: look at collate, batch_transforms and free memory, "
        "or debug with processes=0."
    )


def reader_crash(crash: Crash, plan: Plan) -> LoaderError:
    problem = f"ended the reader {STRIKES} times; the last one {crash.cause}. "
    problem += "Check the disk, free memory, and the functions of select and batching."
    if crash.mark is None:
        return WorkerError(f"Cutting a task {problem}")
    return ShardError(label(plan.url(crash.mark)), f"reading it {problem}")
