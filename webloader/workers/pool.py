"""What every pool of workers does, wherever its jobs run."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import zmq

from ..common.meter import Meters
from ..errors import WorkerError
from .arena import Arena, Lease
from .protocol import Job

STRIKES = 3
TICK = 0.05  # the longest wait between two looks at the workers' health


class Crash(WorkerError):
    """A task has killed or stalled its worker too often. `mark` is where, if it was the same place."""

    def __init__(self, cause: str, mark: int | None) -> None:
        super().__init__(cause, mark)
        self.cause, self.mark = cause, mark

    def __str__(self) -> str:
        return f"The same task ended its worker {STRIKES} times; the last one {self.cause}."


@dataclass(eq=False, slots=True)
class Ticket:
    number: int
    task: Any  # kept because its arrays may lie in the arena
    frames: list[Any]
    lease: Lease | None
    urgent: bool = False
    marks: list[int] = field(default_factory=list)  # where it was at each death
    done: bool = False
    result: Any = None
    error: Exception | None = None

    def get(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.result


class Pool(ABC):
    """Runs one job at a time, on many tasks. One thread may use it at a time."""

    restarts = 0  # of workers that died or stalled

    def __init__(self) -> None:
        self.meters = Meters()  # of its workers

    @abstractmethod
    def begin(self, job: Job | None) -> None:
        """Cancel all tasks, and run `job` on those that follow."""

    @abstractmethod
    def start(self, task: Any, *, huge: bool = False, urgent: bool = False) -> Ticket:
        """The ticket is done once `wait` has taken its result in. `huge` says that the result will be.

        An `urgent` task is a short one, which may go before those that wait.
        """

    def wait(self, others: Sequence[Pool] = (), *, block: bool = True) -> None:
        """Take in what has arrived for this pool and `others`, waiting a moment at most."""
        pools = self, *others
        mailboxes = {mailbox: take_in for pool in pools for mailbox, take_in in pool.mailboxes().items()}
        polled, timeout = [(mailbox, zmq.POLLIN) for mailbox in mailboxes], int(TICK * 1000) if block else 0
        while polled and (arrived := zmq.zmq_poll(polled, timeout)):
            timeout = 0
            for mailbox, _ in arrived:
                mailboxes[mailbox]()
        for pool in pools:
            pool.inspect()

    def mailboxes(self) -> dict[Any, Callable[[], None]]:
        """Sockets or descriptors, each with what takes in one message from it."""
        return {}

    def inspect(self) -> None:  # noqa: B027
        """See to workers that have died or stalled."""

    def mark_of(self, ticket: Ticket) -> int | None:
        """Where in its task a worker is, if one has begun on it and tells."""
        return None

    def finished(self) -> Collection[Ticket]:
        """The tickets whose results wait to be taken in. Any thread may ask."""
        return ()

    @abstractmethod
    def close(self) -> None: ...

    def map_in_order(self, job: Job, tasks: Iterable[Any], at_once: int) -> Iterator[Any]:
        """Each task's result. At most `at_once` tasks are in the pool, finished or not."""
        self.begin(job)
        started = map(self.start, tasks)
        tickets = deque(islice(started, at_once))
        while tickets:
            while not tickets[0].done:
                self.wait()
            yield tickets.popleft().get()
            tickets.extend(islice(started, 1))


class InlinePool(Pool):
    """It has no processes: a task runs as it is started."""

    _job: Any = None

    def begin(self, job: Any) -> None:
        if hasattr(self._job, "close"):
            self._job.close()
        self._job = job

    def start(self, task: Any, *, huge: bool = False, urgent: bool = False) -> Ticket:
        return Ticket(0, None, [], None, done=True, result=self._job(task, np.empty, lambda mark: None))

    def close(self) -> None:
        self.begin(None)


class RemoteWorkers(ABC):
    """In place of a number of `processes`: workers on machines that do not have this one's files."""

    count: int

    @abstractmethod
    def pool(self, timeout: float, arena: Arena | None, slots: int) -> Pool: ...


# How many workers a rank should start.

_MOST_BY_DEFAULT = 16
_CGROUP = Path("/sys/fs/cgroup")
_LOCAL_RANKS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_NTASKS_PER_NODE")


def default_processes() -> int:
    """The usable cores, shared between those of this host's ranks that can use them too."""
    host = os.cpu_count() or 1
    own = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else host
    ranks = _local_ranks()
    # torchrun's ranks inherit one set of cores, unless it has bound each to some of them.
    if "TORCHELASTIC_RUN_ID" in os.environ and hasattr(os, "sched_getaffinity"):
        with suppress(OSError):
            host = len(os.sched_getaffinity(os.getppid()))
    return min(max(min(own, min(host, _quota() or host) // ranks), 1), _MOST_BY_DEFAULT)


def _local_ranks() -> int:
    for name in _LOCAL_RANKS:
        if (value := os.environ.get(name, "")).isdecimal() and int(value):
            return int(value)
    return min(int(os.environ.get("WORLD_SIZE") or 1), 8)  # a host seldom has more


def _quota() -> int | None:
    """A container's cores, under either version of cgroups. "max" and -1 mean that there is no limit."""
    for names in ["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]:
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((_CGROUP / name).read_text() for name in names).split())
            return -(-quota // period) if quota > 0 else None
    return None
