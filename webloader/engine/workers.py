"""A loader's processes, from its first epoch to its end."""

from __future__ import annotations

import os
import threading
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from ..batching.batcher import Batcher
from ..common.meter import Meters
from ..errors import Shortage, WorkerError, forked
from ..order.plan import Plan
from ..storage.access import Access
from ..workers.arena import Arena
from ..workers.launchers import Launcher
from ..workers.pool import InlinePool, Pool, RemoteWorkers, default_processes
from ..workers.processes import ProcessPool
from ..workers.settings import Settings, WithSettings, settings_for
from ..workers.wire import dumps
from .decoding import DecodeJob
from .dispatcher import Dispatcher, FlowLimits, depth
from .error_policy import ErrorPolicy
from .options import Options
from .reading import ReadJob
from .stats import WorkerFigures

_HELD_BY_THE_CONSUMER = 8  # slots for batches past the pool: looked ahead at, being copied, in use
_READ_AHEAD = 16  # slots for tasks that wait for a worker
_LINGER = 1.0  # after a loop is left early, workers wait this long for the next one


class Cancelled(Exception):
    """The iteration was ended from outside: by `close()`, or by the next one."""


class CancelToken:
    """One iteration's claim on the workers."""

    cancelled = False

    def check(self) -> None:
        if self.cancelled:
            raise Cancelled


class WorkerGroup:
    """`close` may be called at any time: from another thread, a signal handler or the garbage collector."""

    def __init__(self, processes: int | RemoteWorkers | None, queue_size: int | None, timeout: float) -> None:
        self._remote = processes if isinstance(processes, RemoteWorkers) else None
        self.size = processes.count if isinstance(processes, RemoteWorkers) else local_processes(processes)
        self.meters = Meters()
        self._dispatcher: Callable[[], Dispatcher | None] = lambda: None
        self._queue_size, self._timeout = queue_size, timeout
        self._pools: tuple[Pool, Pool] | None = None
        self._arena: Arena | None = None
        self._token = CancelToken()
        self._timer: threading.Timer | None = None
        self._lock = threading.RLock()
        self._busy = False
        self._functions = 0  # a checksum of those that the workers were sent
        self._settings: Settings = {}
        self._past_restarts = 0
        self.pid = os.getpid()

    @property
    def restarts(self) -> int:
        return self._past_restarts + sum(pool.restarts for pool in self._pools or ())

    def figures(self) -> WorkerFigures:
        """Any thread may ask."""
        now = self._dispatcher()
        return WorkerFigures(self.size, self.restarts, now.ready() if now else 0, bool(now and now.decoding))

    def claim(self) -> CancelToken:
        with self._lock:
            self._cancel_timer()
            self._token.cancelled, self._token = True, CancelToken()
            return self._token

    def begin(self, token: CancelToken, options: Options, plan: Plan, error_policy: ErrorPolicy) -> Dispatcher:
        """Give the reader and the decode workers their jobs for one order."""
        own_process, mode = self.size > 0, options.mode
        with self._working(token):
            if own_process:
                self._functions, self._settings = _checksum(options.functions()), self._settings_for(options)
            reader, decoders = pools = self._pools = self._pools or self._start()
            reader.begin(self._with_settings(ReadJob(plan, mode, own_process=own_process, carries=bool(self._remote))))
            identity, access = (plan.seed, plan.epoch), _access_for_decoding(plan)
            for_workers = replace(mode, argument=None, batcher=Batcher)  # without the reader's functions
            job = DecodeJob(options.recipe, for_workers, identity, plan.is_mix, own_process, access)
            decoders.begin(job if self._remote else self._with_settings(job))  # another machine has its own
            copies = 1 if mode.whole_tasks else 3  # regrouped outputs travel as a parcel, and again as a batch
            limits = FlowLimits(self.size, self._queue_size, plan.max_memory, copies)
            dispatcher = Dispatcher(pools, partial(self._working, token), limits, options, plan, error_policy)
            self._dispatcher = weakref.ref(dispatcher)
            return dispatcher

    def can_go_on(self, token: CancelToken, options: Options) -> bool:
        """Whether an earlier epoch's jobs are still in place, and have the user's functions as they are now."""
        if token.cancelled or os.getpid() != self.pid:
            return False
        now = (_checksum(options.functions()), self._settings_for(options)) if self.size else None
        return now in (None, (self._functions, self._settings))

    def _settings_for(self, options: Options) -> Settings:
        functions = [function for _, function in options.functions() if function is not None]
        return settings_for(functions) if functions else {}

    def _with_settings(self, job: Any) -> Any:
        return WithSettings(job, self._settings) if self._settings else job

    def release(self, token: CancelToken, *, finished: bool) -> None:
        """Close the shards and cancel the tasks. Workers stay for the next epoch if this one was finished."""
        if os.getpid() != self.pid:
            return
        with suppress(Cancelled), self._working(token):
            self._dispatcher = lambda: None
            for pool in self._pools or ():
                pool.begin(None)
            if self._pools and self.size and not finished:
                self._timer = threading.Timer(_LINGER, self._expire, (token,))
                self._timer.daemon = True
                self._timer.start()

    def close(self, token: CancelToken | None = None) -> None:
        """With `token`, only if the workers are still at it."""
        if os.getpid() != self.pid or token not in (None, self._token):  # a fork leaves its parent's workers alone
            return
        self._token.cancelled = True
        with self._lock:
            if not self._busy:  # otherwise this thread was interrupted in `_working`, which will see to it
                self._stop()

    def _expire(self, token: CancelToken) -> None:
        with self._lock:
            if token is self._token:
                self._stop()

    @contextmanager
    def _working(self, token: CancelToken) -> Iterator[None]:
        if os.getpid() != self.pid:
            raise forked()
        with self._lock:
            token.check()
            self._busy = True
            try:
                yield
            except BaseException as error:
                # Ctrl-C can strike between two frames of a message, and a pool that gave up lacks a worker.
                if isinstance(error, WorkerError | Shortage) or not isinstance(error, Exception):
                    self._stop()
                raise
            finally:
                self._busy = False
                if token.cancelled:
                    self._stop()

    def _start(self) -> tuple[Pool, Pool]:
        if not self.size:
            return InlinePool(), InlinePool()
        messages = depth(self.size, self._queue_size)
        tasks, results = 2 * messages + _READ_AHEAD, 3 * messages + _HELD_BY_THE_CONSUMER
        self._arena = Arena.create(tasks + results)
        make_pool = self._remote.pool if self._remote else partial(ProcessPool, self.size)
        decoders = make_pool(self._timeout, self._arena, results)
        reader = ProcessPool(1, self._timeout, self._arena, tasks, Launcher())
        for pool in reader, decoders:
            self.meters.add(pool.meters)
        return reader, decoders

    def _stop(self) -> None:
        self._cancel_timer()
        self._past_restarts = self.restarts
        pools, arena, self._pools, self._arena = self._pools, self._arena, None, None
        for pool in pools or ():
            pool.close()
            self.meters.retire(pool.meters)
        if arena is not None:
            arena.close()

    def _cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None


def local_processes(processes: int | RemoteWorkers | None) -> int:
    """How many may work on this machine."""
    return processes if isinstance(processes, int) else default_processes()


def _access_for_decoding(plan: Plan) -> Access:
    """Workers fetch only through an index, so without one they are sent no secrets."""
    return plan.access if plan.shuffle.needs_index else replace(plan.access, storage_options={})


def _checksum(functions: Iterable[tuple[str, Any]]) -> int:
    """Of their pickles. One that has none is refused by name."""
    checksum = 0
    for argument, function in functions:
        try:
            checksum = zlib.crc32(dumps(function), checksum)
        except Exception as error:
            name = getattr(function, "__qualname__", type(function).__qualname__)
            raise WorkerError(
                f"{name} in {argument} cannot be sent to a worker: {error}. "
                "Create locks, files and connections inside the function, or use processes=0."
            ) from None
    return checksum
