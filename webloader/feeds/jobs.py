"""Batches from slow jobs, run in worker processes."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, Self

from ..common import checks
from ..decode.collate import stack_nested
from ..device.devices import Device
from ..device.transfer import Mover
from ..errors import WorkerError
from ..storage.access import DEFAULT_TIMEOUT
from ..workers.arena import Arena
from ..workers.pool import TICK, Crash, Pool, Ticket
from ..workers.processes import ProcessPool
from .background import Background, Channel, Producer

DataSource = Callable[[int], Sequence[Any]]

_READY_BATCHES = 2
_SLOTS = 64


@dataclass
class PendingBatch:
    samples: list[Any]
    tickets: deque[Ticket]  # of its chunks that are still to come


class AsyncDataLoader(Background):
    """Its own iterator, at work from the moment it is built.

    `data_source(batch_size)` gives callables for workers to run, or finished samples, until it raises StopIteration.
    """

    def __init__(
        self,
        data_source: DataSource,
        batch_size: int,
        device: Device = "cpu",
        chunk_size: int | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_workers: int = 0,
        *,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> None:
        batch_size, workers = checks.whole("batch_size", batch_size), checks.whole("num_workers", num_workers, 0)
        chunk_size = checks.whole_or_none("chunk_size", chunk_size) or -(-batch_size // max(workers, 1))
        produce = partial(
            _batches,
            partial(_requests, checks.function("data_source", data_source), batch_size),
            chunk_size if workers else 1,  # so that close() is noticed between two jobs
            checks.function("collate_fn", collate_fn or stack_nested),
            workers,
            checks.seconds("timeout", timeout),
        )
        super().__init__(produce, Mover(device), _READY_BATCHES)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        if hasattr(self, "_stop"):
            self.close()


def _requests(source: DataSource, batch_size: int, stop: threading.Event) -> Generator[list[Any], None, None]:
    while not stop.is_set():
        try:
            jobs = source(batch_size)
        except StopIteration:
            return
        if not isinstance(jobs, list | tuple) or not 0 < len(jobs) <= batch_size:
            found = f"{len(jobs)} samples" if isinstance(jobs, list | tuple) else f"a {type(jobs).__name__}"
            raise ValueError(f"data_source gave {found}, not a list of 1 to {batch_size}. To end, raise StopIteration.")
        yield list(jobs)


def _run(jobs: list[Any], allocate: object, progress: Callable[[int], None]) -> list[Any]:
    samples = []
    for number, job in enumerate(jobs):
        progress(number)
        samples.append(job() if callable(job) else job)
    return samples


def _batches(
    request: Producer,
    chunk_size: int,
    collate: Callable[[list[Any]], Any],
    workers: int,
    timeout: float,
    stop: threading.Event,
) -> Generator[Any, None, None]:
    with ExitStack() as stack:
        # The source has a thread of its own, since it may be slow or wait for the consumer.
        requests = stack.enter_context(closing(Channel(request, 1)))
        if arena := Arena.create(_SLOTS) if workers else None:
            stack.callback(arena.close)
        pool = stack.enter_context(closing(ProcessPool(workers, timeout, arena, _SLOTS))) if workers else None
        if pool:
            pool.begin(_run)
        pending: deque[PendingBatch] = deque()
        end: Exception | None = None
        while (pending or end is None) and not stop.is_set():
            # Going past the current batch keeps the workers busy while its last chunk runs.
            later = sum(len(batch.tickets) for batch in islice(pending, 1, None))
            room = not pending or (pending[-1].tickets and later < 2 * workers)
            if end is None and room and requests.ready(0 if pending else TICK):
                try:
                    pending.append(_submit(pool, next(requests), chunk_size))
                except Exception as error:
                    end = error
            elif pending and not pending[0].tickets:
                samples = pending.popleft().samples
                yield collate(samples if pool else [job() if callable(job) else job for job in samples])
            elif pending and pending[0].tickets[0].done:
                pending[0].samples += _result(pending[0].tickets.popleft())
            elif pool:
                pool.wait(block=bool(pending))
        if not (end is None or isinstance(end, StopIteration)):
            raise end


def _submit(pool: Pool | None, jobs: list[Any], chunk_size: int) -> PendingBatch:
    if pool is None or not any(map(callable, jobs)):
        return PendingBatch(jobs, deque())
    try:
        return PendingBatch([], deque(pool.start(jobs[at : at + chunk_size]) for at in range(0, len(jobs), chunk_size)))
    except Exception as error:
        raise WorkerError(f"A job cannot be sent to a worker: {error}. Use num_workers=0 for such jobs.") from None


def _result(ticket: Ticket) -> Any:
    try:
        return ticket.get()
    except Crash as crash:
        raise WorkerError(f"{crash} Debug the job with num_workers=0.") from None
