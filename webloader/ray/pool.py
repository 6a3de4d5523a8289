"""A pool of Ray actors. Ray places and restarts them; a task whose actor is lost goes to another meanwhile."""

from __future__ import annotations

import itertools
import logging
import os
import signal
import socket
from collections import deque
from collections.abc import Callable, Collection
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import ray
from ray._private.services import canonicalize_bootstrap_address
from ray.exceptions import ActorUnavailableError, ObjectLostError, OutOfMemoryError, RayActorError, RayTaskError

from ..common import Clock, checks
from ..common.meter import Traffic
from ..errors import WorkerError
from ..workers.arena import Arena
from ..workers.pool import STRIKES, Crash, Pool, RemoteWorkers, Ticket
from ..workers.protocol import Job
from ..workers.wire import Serializer, deserialize, dumps
from .actor import REPORTS, Report, actor_class

log = logging.getLogger("webloader")


_REPORT_EVERY = 1.0
_PLACING = 60.0  # with no new actor for so long, the cluster has no room
_LEAST_SILENCE = 10.0  # before an actor counts as frozen, whatever the timeout
_LOSSES = (RayActorError, ActorUnavailableError, ObjectLostError, OutOfMemoryError)


@dataclass(eq=False)
class ActorHandle:
    handle: Any
    report: Report = field(default_factory=Report)  # the latest
    alive: bool = False
    asked: float = 0.0
    answered: bool = True
    tickets: dict[Ticket, Future[Any]] = field(default_factory=dict)

    def read(self) -> Traffic:
        return self.report.traffic


class RayPool(Pool):
    """Ray's threads bring the results here while the loop works, and the pool takes them in when it is waited on."""

    def __init__(self, size: int, options: dict[str, Any], timeout: float, arena: Arena | None, slots: int) -> None:
        super().__init__()
        self._size, self._options, self._timeout, self._arena = size, options, timeout, arena
        self._free = arena.claim(slots) if arena else []
        self._workers: list[ActorHandle] = []
        self._unassigned: deque[Ticket] = deque()
        self._arrived: deque[Callable[[], None]] = deque()
        self._bell, self._clapper = socket.socketpair()
        self._clapper.setblocking(False)
        self._numbers = itertools.count(1)
        self._job, self._pickled_job = 0, [None]
        self._clock, self._last_placed, self._all_placed = Clock(), 0.0, False

    def begin(self, job: Job | None) -> None:
        self._job = next(self._numbers)
        self._unassigned.clear()
        for worker in self._workers:
            worker.tickets = {}
        if job is not None:
            _check_connected()
            self._pickled_job = [ray.put(dumps(job))]
            actor = actor_class(self._options)
            while len(self._workers) < self._size:
                self._workers.append(worker := ActorHandle(actor.remote(self._timeout)))
                self.meters.add(worker)
        for worker in self._workers if ray.is_initialized() else ():
            self._ask(worker)

    def start(self, task: Any, *, huge: bool = False, urgent: bool = False) -> Ticket:
        self._unassigned.append(ticket := Ticket(next(self._numbers), task, Serializer().serialize(task), None))
        self._assign()
        return ticket

    def finished(self) -> Collection[Ticket]:
        return {ticket for worker in self._workers for ticket, reply in worker.tickets.copy().items() if reply.done()}

    def close(self) -> None:
        workers, self._workers = self._workers, []
        for worker in workers:
            worker.tickets = {}
            self.meters.retire(worker)
            if ray.is_initialized():
                with suppress(ray.exceptions.RayError, ValueError):  # it is of a connection that has ended
                    ray.kill(worker.handle)
        self._bell.close()
        self._clapper.close()
        for held in self._unassigned, self._arrived:
            held.clear()

    def mailboxes(self) -> dict[Any, Callable[[], None]]:
        return {self._bell.fileno(): self._take_in}

    def inspect(self) -> None:
        _check_connected()
        now = self._clock.now()
        for worker in self._workers:
            if worker.answered and now - worker.asked > _REPORT_EVERY:
                self._ask(worker)
            elif worker.alive and not worker.answered and now - worker.asked > max(self._timeout, _LEAST_SILENCE):
                ray.kill(worker.handle, no_restart=False)
                self._lose(worker, "does not answer")
        alive = sum(worker.alive for worker in self._workers)
        if alive and self._all_placed:
            self._last_placed = now
        elif self._workers and now - self._last_placed > min(self._timeout, _PLACING):
            self._check_room(alive, now - self._last_placed)

    def _check_room(self, alive: int, waited: float) -> None:
        """A cluster that is large enough gets longer, since an actor is slow to start and a lost node may return."""
        each = {"CPU": self._options.get("num_cpus", 1), "GPU": self._options.get("num_gpus", 0)}
        each = {name: amount for name, amount in (each | self._options.get("resources", {})).items() if amount}
        has = {name: ray.cluster_resources().get(name, 0) for name in each}
        too_small = any(has[name] < amount * self._size for name, amount in each.items())
        if waited > max(_PLACING, self._timeout if self._all_placed else 0) or (too_small and not self._all_placed):
            raise WorkerError(
                f"After {waited:.0f} s, Ray has room for {alive} of {self._size} workers. Each needs {each}, and the "
                f"cluster has {has} for all its jobs. Ask for fewer, or add nodes; `ray status` shows what is in use."
            )

    def _when_done(self, reference: Any, then: Callable[[Future[Any]], None]) -> Future[Any]:
        def ring(reply: Future[Any]) -> None:
            with suppress(OSError):  # it is ringing already, or the pool is closed
                if self._clapper.fileno() >= 0:
                    self._arrived.append(partial(then, reply))
                    self._clapper.send(b".")

        future: Future[Any] = reference.future()
        future.add_done_callback(ring)
        return future

    def _take_in(self) -> None:
        self._bell.recv(1 << 12)
        while self._arrived:
            self._arrived.popleft()()
        self._assign()

    def _ask(self, worker: ActorHandle) -> None:
        """Ray holds this call until the actor has started, or started again."""
        call = worker.handle.report.options(concurrency_group=REPORTS, max_task_retries=-1)
        worker.asked, worker.answered = self._clock.now(), False
        self._when_done(call.remote(self._job), partial(self._answered, worker))

    def _answered(self, worker: ActorHandle, reply: Future[Report]) -> None:
        worker.answered = True
        if error := reply.exception():
            raise WorkerError(f"A worker cannot start on Ray. Check that each node can import webloader. {error}")
        if not worker.alive:
            self._last_placed = self._clock.now()
        self._note(worker, reply.result())
        worker.alive = True
        self._all_placed = self._all_placed or all(worker.alive for worker in self._workers)

    def _note(self, worker: ActorHandle, report: Report) -> None:
        for level, message in report.records:
            log.log(level, "%s", message)
        if worker.report.life not in ("", report.life):
            self._count_loss(worker, "was restarted")
            self.meters.retire(worker)
            worker.report = Report()
            self.meters.add(worker)
        if report.number > worker.report.number:
            self.restarts += report.restarts - worker.report.restarts
            worker.report = report

    def _assign(self) -> None:
        alive = [worker for worker in self._workers if worker.alive] if self._all_placed else []
        while self._unassigned and alive:
            _check_connected()
            worker, ticket = min(alive, key=lambda worker: len(worker.tickets)), self._unassigned.popleft()
            reference = worker.handle.run.remote(self._job, self._pickled_job, ticket.frames)
            worker.tickets[ticket] = self._when_done(reference, partial(self._replied, worker, ticket))

    def _replied(self, worker: ActorHandle, ticket: Ticket, reply: Future[Any]) -> None:
        if worker.tickets.get(ticket) is not reply:  # it was cancelled, or has gone to another
            return
        if isinstance(error := reply.exception(), _LOSSES) and not isinstance(error, RayTaskError):
            self._lose(worker, f"was lost ({type(error).__name__})")
            return
        del worker.tickets[ticket]
        if error:
            ticket.error = WorkerError(f"Ray could not run a task: {error}")
        else:
            self._settle(worker, ticket, *reply.result())
        ticket.done, ticket.task, ticket.frames = True, None, []

    def _settle(self, worker: ActorHandle, ticket: Ticket, report: Report, result: Any) -> None:
        self._note(worker, report)
        if isinstance(result, Exception):
            ticket.error = result
            return
        try:
            ticket.result = deserialize([result[0], *self._writable(result[1:])])
        except Exception as error:
            ticket.error = WorkerError(f"A worker's result cannot be unpickled: {error!r}.")

    def _writable(self, frames: list[np.ndarray]) -> list[np.ndarray]:
        """Ray's are read-only. The arena's pages are used again and again, where new ones would each be a fault."""
        lease = self._arena.lease(self._free) if self._arena and frames else None
        allocate = Serializer(self._arena, lease and lease.slot).allocate
        copies = [allocate(frame.shape, frame.dtype) for frame in frames]
        for copy, frame in zip(copies, frames, strict=True):
            copy[...] = frame
        return copies

    def _lose(self, worker: ActorHandle, cause: str) -> None:
        """A task may pass through all the actors of a dead node, before each is known to be dead."""
        self._count_loss(worker, cause)
        worker.alive = False
        tickets, worker.tickets = worker.tickets, {}
        for ticket in tickets:
            ticket.marks.append(-1)
            if len(ticket.marks) < self._size + STRIKES:
                self._unassigned.append(ticket)
            else:
                ticket.done, ticket.error = True, Crash(cause, None)
        self._assign()

    def _count_loss(self, worker: ActorHandle, cause: str) -> None:
        if worker.alive:
            log.warning("A worker on Ray %s. Its work is done again.", cause)
            self.restarts += 1


def _check_connected() -> None:
    """Any call would otherwise start a cluster."""
    if not ray.is_initialized():
        raise WorkerError("Ray was shut down while a loader was using it.")


# `processes=Workers(count)`, and joining the cluster.

_OURS = "concurrency_groups get_if_exists lifetime max_concurrency max_restarts max_task_retries name".split()
_CONNECT_TIMEOUT = 10.0
_HOW = "Have this host join one with `ray start --address`, or call ray.init(address=...) first."


class Workers(RemoteWorkers):
    """Decode workers for one rank, as Ray actors. `options` are Ray's for each, such as `resources`."""

    def __init__(self, count: int, **options: Any) -> None:
        if taken := [name for name in options if name in _OURS]:
            raise ValueError(f"Workers does not take {taken[0]}, since the loader restarts and ends its actors itself.")
        self.count, self._options = checks.whole("count", count), options
        actor_class(options)  # Ray refuses by name what it does not know

    def pool(self, timeout: float, arena: Arena | None, slots: int) -> Pool:
        connect()
        return RayPool(self.count, self._options, timeout, arena, slots)


def connect(address: str | None = None) -> None:
    """To a cluster that is running. Left to itself, Ray would start one."""
    if ray.is_initialized():
        return
    if address in (None, "auto"):
        address = os.environ.get("RAY_ADDRESS") or "auto"
    if address == "local" or "://" in str(address):
        raise WorkerError(f"A Ray cluster's address is HOST:PORT or auto. {_HOW}")
    handler = signal.getsignal(signal.SIGTERM)
    try:
        found = canonicalize_bootstrap_address(address) if address == "auto" else address
        parts = urlsplit(f"//{found}")  # Ray would try a dead address for minutes
        socket.create_connection((parts.hostname, parts.port or 0), _CONNECT_TIMEOUT).close()
        ray.init(address=address, logging_level=logging.ERROR)
    except (OSError, ValueError) as error:
        raise WorkerError(f"No Ray cluster answers at {address!r} ({type(error).__name__}). {_HOW}") from None
    finally:
        if handler is not None and signal.getsignal(signal.SIGTERM) is not handler:  # Ray has put in sys.exit
            signal.signal(signal.SIGTERM, handler)


def on_every_core(address: str, most: int, count: int | None) -> Workers:
    """For the command: `count` of them, or one for each free core."""
    connect(address)
    return Workers(min(count or max(int(ray.available_resources().get("CPU", 0)), 1), max(most, 1)))
