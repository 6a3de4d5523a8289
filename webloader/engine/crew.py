"""A loader's processes, from its first epoch to its end."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..decode.recipe import Recipe
from ..errors import WorkerError, forked
from ..order.state import Place
from ..order.stream import Plan
from ..workers.arena import Arena
from ..workers.inline import InlinePool
from ..workers.pickling import dumps
from ..workers.pool import Pool
from .flow import REQUESTS, AnyPool, Flow, Result
from .jobs import DecodeJob, ReadJob

_MOST_BY_DEFAULT = 16
_HELD_BY_THE_CONSUMER = 8  # slots for batches past the pool: looked ahead at, being copied, in use
_LINGER = 1.0  # after a loop is left early, workers wait this long for the next one


class Stopped(Exception):
    """The iteration was ended from outside: by `close()`, or by the next one."""


class Run:
    """One iteration's claim on the crew."""

    stopped = False

    def check(self) -> None:
        if self.stopped:
            raise Stopped


class Crew:
    """`close` may be called at any time: from another thread, a signal handler or the garbage collector."""

    def __init__(self, processes: int | None, queue_size: int | None, timeout: float) -> None:
        self.size = default_processes() if processes is None else processes
        self._depth = (queue_size or 2 * self.size + 2) if self.size else 1
        self._timeout = timeout
        self._pools: tuple[AnyPool, AnyPool] | None = None
        self._arena: Arena | None = None
        self._run = Run()
        self._timer: threading.Timer | None = None
        self._lock = threading.RLock()
        self._busy = False
        self._past_restarts = 0
        self.pid = os.getpid()

    @property
    def restarts(self) -> int:
        return self._past_restarts + sum(pool.restarts for pool in self._pools or ())

    def claim(self) -> Run:
        with self._lock:
            self._cancel_timer()
            self._run.stopped, self._run = True, Run()
            return self._run

    def results(self, run: Run, plan: Plan, job: DecodeJob, place: Place) -> Iterator[Result]:
        with self._working(run):
            if self.size:
                _check_picklable(job.recipe)
            reader, decoders = self._pools = self._pools or self._start()
            reader.begin(ReadJob(plan))
            decoders.begin(job)
            flow = Flow(reader, decoders, plan, place, self.size, self._depth)
        while not flow.ended:
            with self._working(run):
                result = flow.advance()
            if result is not None:
                yield result

    def release(self, run: Run, *, finished: bool) -> None:
        """Close the shards and cancel the tasks. Workers stay for the next epoch if this one was finished."""
        if os.getpid() != self.pid:
            return
        with suppress(Stopped), self._working(run):
            for pool in self._pools or ():
                pool.begin(None)
            if self._pools and self.size and not finished:
                self._timer = threading.Timer(_LINGER, self._expire, (run,))
                self._timer.daemon = True
                self._timer.start()

    def close(self, run: Run | None = None) -> None:
        """With `run`, only if the crew is still at it."""
        if os.getpid() != self.pid or run not in (None, self._run):  # a fork leaves its parent's workers alone
            return
        self._run.stopped = True
        with self._lock:
            if not self._busy:  # otherwise this thread was interrupted in `_working`, which will see to it
                self._stop()

    def _expire(self, run: Run) -> None:
        with self._lock:
            if run is self._run:
                self._stop()

    @contextmanager
    def _working(self, run: Run) -> Iterator[None]:
        if os.getpid() != self.pid:
            raise forked()
        with self._lock:
            run.check()
            self._busy = True
            try:
                yield
            except BaseException as error:
                # Ctrl-C can strike between two frames of a message, and a pool that gave up lacks a worker.
                if isinstance(error, WorkerError) or not isinstance(error, Exception):
                    self._stop()
                raise
            finally:
                self._busy = False
                if run.stopped:
                    self._stop()

    def _start(self) -> tuple[AnyPool, AnyPool]:
        if not self.size:
            return InlinePool(), InlinePool()
        tasks, results = self._depth + REQUESTS + 2, self._depth + _HELD_BY_THE_CONSUMER
        self._arena = Arena.create(tasks + results)
        return Pool(1, self._timeout, self._arena, tasks), Pool(self.size, self._timeout, self._arena, results)

    def _stop(self) -> None:
        self._cancel_timer()
        self._past_restarts = self.restarts
        pools, arena, self._pools, self._arena = self._pools, self._arena, None, None
        for pool in pools or ():
            pool.close()
        if arena is not None:
            arena.close()

    def _cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None


def _check_picklable(recipe: Recipe) -> None:
    for argument, function in recipe.functions():
        try:
            dumps(function)
        except Exception as error:
            name = getattr(function, "__qualname__", type(function).__qualname__)
            raise WorkerError(
                f"{name} in {argument} cannot be sent to a worker: {error}. "
                "Create locks, files and connections inside the function, or use processes=0."
            ) from None


def default_processes() -> int:
    """The usable cores, shared between this host's ranks."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # a container's share; "max" means that there is no limit
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, -(-quota // period))
    # Not every launcher says how many ranks are local, but a host seldom has more than eight.
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or min(int(os.environ.get("WORLD_SIZE") or 1), 8))
    return min(max(cores // ranks, 1), _MOST_BY_DEFAULT)
