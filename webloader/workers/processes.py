"""A pool of worker processes that survives their deaths.

It has no thread of its own: messages move while its owner waits.
"""

from __future__ import annotations

import itertools
import logging
import mmap
import os
import pickle
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import zmq

from ..common import Clock
from ..errors import LoaderError, WorkerError, raise_if_shortage
from ..storage.access import working_folder
from . import protocol
from .arena import Arena
from .launchers import Launcher, environment, sharing_launcher
from .pool import STRIKES, TICK, Crash, Pool, Ticket
from .protocol import open_standard_streams
from .wire import Serializer, deserialize, dumps

log = logging.getLogger("webloader")


_START_TIMEOUT = 120.0  # importing torch from a cold network disk is slow, whatever the user's timeout
_CANCEL_GRACE = 2.0  # past this, a new process is cheaper than waiting for a task that nobody wants
_LOST_AFTER = 1.0  # a result that an idle worker has sent is here well within this
_FUTILE_RESTARTS = 5  # per worker, with no result in between


@dataclass(eq=False, slots=True)
class WorkerHandle:
    child: Child
    moved: float
    tickets: dict[int, Ticket] = field(default_factory=dict)  # their slots are in use until it answers or dies
    job: int = 0  # the last that it has loaded
    heartbeat: tuple[int, ...] = ()
    answers: int = 0  # that have been taken in


class ProcessPool(Pool):
    def __init__(
        self, size: int, timeout: float, arena: Arena | None, slots: int, launcher: Launcher | None = None
    ) -> None:
        super().__init__()
        self._launcher = launcher or sharing_launcher()
        open_standard_streams()
        self._size, self._timeout, self._arena = size, timeout, arena
        self._free = arena.claim(slots) if arena else []
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._workers: list[WorkerHandle] = []
        self._numbers = itertools.count(1)  # of jobs and tasks alike, so a job outdates every lower number
        self._job, self._job_frames = 0, [b""]
        self._clock, self._inspected = Clock(), 0.0
        self._futile = 0

    def begin(self, job: protocol.Job | None) -> None:
        """The first call starts the processes."""
        self._job_frames = Serializer().serialize(
            [dumps(job), list(map(str, sys.path)), working_folder(), environment()]
        )
        self._job = next(self._numbers)
        while len(self._workers) < self._size:
            self._hire()
        for worker in self._workers:
            worker.child.send(protocol.JOB, self._job, self._job_frames)
            worker.moved = self._clock.now()

    def start(self, task: Any, *, huge: bool = False, urgent: bool = False) -> Ticket:
        """The slot for a `huge` result is emptied first."""
        lease = self._arena.lease(self._free) if self._arena else None
        if self._arena and lease and huge:
            self._arena.wipe(lease.slot)
        ticket = Ticket(next(self._numbers), task, Serializer(self._arena).serialize(task), lease, urgent)
        self._assign(ticket)
        return ticket

    def mailboxes(self) -> dict[Any, Callable[[], None]]:
        return {worker.child.socket: partial(self._receive, worker) for worker in self._workers}

    def mark_of(self, ticket: Ticket) -> int | None:
        beats = (worker.child.heartbeat.read() for worker in self._workers)
        return next((mark for number, mark, *_ in beats if number == ticket.number and mark >= 0), None)

    def finished(self) -> Collection[Ticket]:
        """A worker answers the urgent ones first, and else in the order in which it was asked."""
        found: set[Ticket] = set()
        for worker in list(self._workers):
            asked = sorted(worker.tickets.copy().values(), key=lambda ticket: not ticket.urgent)
            found.update(asked[: max(worker.child.heartbeat.answers - worker.answers, 0)])
        return found

    def close(self) -> None:
        workers, self._workers = self._workers, []
        for worker in workers:
            worker.child.process.kill()
        for worker in workers:
            worker.child.process.reap()
            worker.child.close()
            self.meters.retire(worker.child.heartbeat.meter)
            worker.tickets.clear()  # a traceback may keep the worker, and must not keep its slots
        self._launcher.close()
        self._context.destroy()

    def _hire(self) -> WorkerHandle:
        with uninterrupted():
            child = Child(self._context, self._arena, self._launcher, self._job_frames[0])
            self._workers.append(WorkerHandle(child, self._clock.now()))
            self.meters.add(child.heartbeat.meter)
        return self._workers[-1]

    def _assign(self, ticket: Ticket) -> None:
        worker = min(self._workers, key=_load)
        if not worker.tickets:
            worker.moved = self._clock.now()
        worker.tickets[ticket.number] = ticket
        kind = protocol.URGENT_TASK if ticket.urgent else protocol.TASK
        worker.child.send(kind, ticket.number, ticket.frames, ticket.lease.slot if ticket.lease else -1)

    def _receive(self, worker: WorkerHandle) -> None:
        kind, number, _, frames = protocol.receive(worker.child.socket)
        worker.moved = self._clock.now()
        if kind == protocol.HELLO:
            worker.child.connected()
        elif kind == protocol.LOG:
            level, message = deserialize(frames)
            log.log(level, "%s", message)
        elif kind == protocol.READY:
            worker.job = number
            worker.tickets = {n: ticket for n, ticket in worker.tickets.items() if n > number}
        else:
            ticket = worker.tickets.pop(number)
            worker.answers += 1
            self._futile = 0
            if number > self._job:
                self._settle(ticket, kind, frames)

    def _settle(self, ticket: Ticket, kind: int, frames: list[Any]) -> None:
        try:
            if kind == protocol.DONE:
                ticket.result = deserialize(frames, self._arena)
            else:
                ticket.error = _rebuild(*deserialize(frames))
        except Exception as error:
            ticket.error = WorkerError(f"A worker's result cannot be unpickled: {error!r}.")
        ticket.done, ticket.task, ticket.frames, ticket.lease = True, None, [], None

    def inspect(self) -> None:
        now = self._clock.now()
        if now - self._inspected < TICK / 2:
            return
        self._inspected = now
        for worker in list(self._workers):
            heartbeat = worker.child.heartbeat.read()
            loading = heartbeat[0] == protocol.LOADING or not worker.job
            cancelled = protocol.IDLE < heartbeat[0] < self._job
            if heartbeat != worker.heartbeat and not cancelled:
                worker.heartbeat, worker.moved = heartbeat, now
            limit = max(self._timeout, _START_TIMEOUT) if loading else self._timeout
            if death := worker.child.death:
                self._replace(worker, death)
            elif cancelled and now - worker.moved > _CANCEL_GRACE:
                self._replace(worker, None)
            elif worker.tickets and not cancelled and now - worker.moved > limit:
                if loading:
                    raise WorkerError(f"A worker has been starting for {limit:g} s. See what its imports wait for.")
                self._replace(worker, f"made no progress for {limit:g} s (the timeout)")
            elif worker.tickets and heartbeat[0] == protocol.IDLE and now - worker.moved > _LOST_AFTER:
                _check_room(heartbeat[3])

    def _replace(self, worker: WorkerHandle, cause: str | None) -> None:
        worker.child.process.kill()
        worker.child.process.reap()
        number, mark, *_ = worker.child.heartbeat.read()
        worker.child.close()
        self.meters.retire(worker.child.heartbeat.meter)
        self._workers.remove(worker)
        tickets = {n: ticket for n, ticket in worker.tickets.items() if n > self._job}
        if cause is not None:
            self.restarts += 1
            log.warning("A worker %s, and is being replaced.", cause)
            self._blame(tickets, number, mark, cause)
        self._hire().child.send(protocol.JOB, self._job, self._job_frames)
        for ticket in tickets.values():
            self._assign(ticket)

    def _blame(self, tickets: dict[int, Ticket], number: int, mark: int, cause: str) -> None:
        ticket = tickets.get(number)
        if ticket is None:
            self._futile += 1
            if self._futile >= _FUTILE_RESTARTS * (self._size + 1):
                raise WorkerError(f"Workers keep ending before they do any work; the last one {cause}.")
            return
        ticket.marks.append(mark)
        if len(ticket.marks) == STRIKES:
            located = mark != protocol.NOWHERE and mark == ticket.marks[-2]
            ticket.done, ticket.error = True, Crash(cause, mark if located else None)
            del tickets[number]


def _load(worker: WorkerHandle) -> tuple[int, int]:
    return sum(not ticket.urgent for ticket in worker.tickets.values()), len(worker.tickets)


def _check_room(size: int) -> None:
    """ZeroMQ drops the connection without a word when it has no memory for a message."""
    try:
        mmap.mmap(-1, max(size, 1)).close()
    except OSError as error:
        raise_if_shortage(error)


def _rebuild(blob: bytes | None, trace: str) -> Exception:
    if blob is None:
        return WorkerError(f"A worker raised an exception that cannot be pickled:\n{trace}")
    error: Exception = pickle.loads(blob)
    if not isinstance(error, LoaderError):
        error.add_note(f"In a worker process:\n{trace}")
    return error


# The parent's handle on one worker process.

_LONGEST_FOLDER = 70  # a socket's whole path must fit in about 100 bytes


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back. Nobody would end a half-started process, and ZeroMQ waits for ever for a half-made socket."""
    held: list[int] = []
    in_main = threading.current_thread() is threading.main_thread()
    numbers = [n for n in (signal.SIGINT, signal.SIGTERM) if in_main and callable(signal.getsignal(n))]
    handlers: dict[int, Any] = {n: signal.signal(n, lambda number, _: held.append(number)) for n in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number in held:
            handlers[number](number, None)


class Child:
    def __init__(
        self, context: zmq.Context[zmq.Socket[bytes]], arena: Arena | None, launcher: Launcher, job: bytes
    ) -> None:
        short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_FOLDER
        # Only this user can enter the folder, and it goes as soon as the child has connected.
        self._folder: str | None = tempfile.mkdtemp(prefix="webloader-", dir=None if short else "/tmp")
        self._unsent: list[tuple[Any, ...]] = []
        self.socket = protocol.pair(context)
        try:
            self.socket.bind(address := f"ipc://{self._folder}/socket")
            with tempfile.TemporaryFile(buffering=0) as file:
                file.write(bytes(protocol.Heartbeat.SIZE))
                self.heartbeat = protocol.Heartbeat(file.fileno())
                shared = [file.fileno(), *([arena.descriptor] if arena else [])]
                self.process = launcher.launch(address, shared, job)
        except BaseException:
            self.close()
            raise

    def send(self, kind: int, number: int, frames: Sequence[Any], slot: int = -1) -> None:
        if self._folder is not None:
            self._unsent.append((kind, number, frames, slot))
        else:
            with suppress(zmq.Again):  # it has died, and its tasks will be sent again
                protocol.send(self.socket, kind, number, frames, slot)

    def connected(self) -> None:
        self._remove_folder()
        unsent, self._unsent = self._unsent, []
        for message in unsent:
            self.send(*message)

    @property
    def death(self) -> str | None:
        code = self.process.status
        if code is None:
            return None
        return f"exited with status {code}" if code >= 0 else f"died of signal {-code} ({signal.strsignal(-code)})"

    def close(self) -> None:
        self.socket.close()
        self._remove_folder()

    def _remove_folder(self) -> None:
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)
            self._folder = None
