"""What runs on a node. The job is in a worker process of the actor's, which blames crashes and stalls as ever."""

from __future__ import annotations

import itertools
import logging
import uuid
from collections import deque
from typing import Any, NamedTuple

import ray

from ..common.meter import Traffic
from ..errors import LoaderError
from ..workers.arena import Arena
from ..workers.launchers import Launcher
from ..workers.processes import ProcessPool
from ..workers.wire import RelayedJob

REPORTS = "reports"  # the thread that answers while a task runs
_SLOTS = 3


class Report(NamedTuple):
    life: str = ""  # another after each restart of the actor
    number: int = -1
    restarts: int = 0
    traffic: Traffic = Traffic()
    records: tuple[tuple[int, str], ...] = ()  # of the log, since the report before


class Actor:
    def __init__(self, timeout: float) -> None:
        self._pool = ProcessPool(1, timeout, Arena.create(_SLOTS), _SLOTS, Launcher())
        self._life, self._numbers = uuid.uuid4().hex, itertools.count()
        self._job = self._latest_job = 0
        self._records = _Records()

    def run(self, job: int, pickled_job: list[Any], frames: list[Any]) -> tuple[Report, Any]:
        """The result's frames, or an exception. The job is a reference, so that it travels once."""
        try:
            if job > self._job:
                self._pool.begin(RelayedJob(ray.get(pickled_job[0])))
                self._job = job
            ticket = self._pool.start(frames) if job >= max(self._job, self._latest_job) else None
            while ticket and not ticket.done and job >= self._latest_job:
                self._pool.wait()
            result = ticket and (ticket.error or ticket.result)
        except LoaderError as error:
            result = error
        return self.report(0), result

    def report(self, latest_job: int) -> Report:
        """It also cancels the tasks of earlier jobs."""
        self._latest_job = max(self._latest_job, latest_job)
        return Report(
            self._life, next(self._numbers), self._pool.restarts, self._pool.meters.read(), self._records.take()
        )


class _Records(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._records: deque[tuple[int, str]] = deque(maxlen=1000)
        log = logging.getLogger("webloader")
        log.addHandler(self)
        log.setLevel(logging.INFO)
        log.propagate = False

    def emit(self, record: logging.LogRecord) -> None:
        self._records.append((record.levelno, record.getMessage()))

    def take(self) -> tuple[tuple[int, str], ...]:
        taken, self._records = self._records, deque(maxlen=1000)
        return tuple(taken)


def actor_class(options: dict[str, Any]) -> Any:
    """With a strategy named, the actors stay out of their driver's placement group, in which Ray Train has no room."""
    defaults = {"num_cpus": 1} | ({} if "placement_group" in options else {"scheduling_strategy": "DEFAULT"})
    return ray.remote(max_restarts=-1, concurrency_groups={REPORTS: 1}, **defaults | options)(Actor)
