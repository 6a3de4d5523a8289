"""AsyncDataLoader and EasyTimer."""

import os
import queue
import threading
import time
from functools import partial

import numpy as np
import pytest
import torch
from helpers import eventually, frozen, stream, workers

from webloader import AsyncDataLoader, EasyTimer, WorkerError


def source_of(job, total):
    numbers = iter(range(total))

    def source(size):
        return [partial(job, n) for _, n in zip(range(size), numbers, strict=False)] or next(numbers)

    return source


@pytest.mark.parametrize(("num_workers", "chunk_size"), [(0, None), (2, 1), (3, 2)])
def test_batches_and_samples_come_in_request_order(device, num_workers, chunk_size):
    def job(n):
        time.sleep(0.02 * (n % 3 == 0))
        return [np.full((256, 256), n, np.float32), n]

    loader = AsyncDataLoader(source_of(job, 14), 3, device, chunk_size, num_workers=num_workers)
    assert iter(loader) is loader
    batches = list(loader)
    numbers = torch.arange(14).split(3)
    assert frozen(batches) == frozen([[n.float()[:, None, None].expand(-1, 256, 256), n] for n in numbers])
    assert {tensor.device.type for batch in batches for tensor in batch} == {device}
    assert list(loader) == []


def test_tensors_cross_from_the_workers():
    ((values, numbers),) = AsyncDataLoader(source_of(lambda n: [torch.full((256, 256), n / 2), n], 2), 2, num_workers=1)
    assert (values.dtype, values.shape, values[:, 0, 0].tolist()) == (torch.float32, (2, 256, 256), [0, 0.5])
    assert (numbers.dtype, numbers.tolist()) == (torch.int64, [0, 1])


def test_finished_dicts_collate_by_key_and_the_source_runs_here():
    def source(size):
        return [{"obs": {"x": torch.ones(2)}, "pid": os.getpid(), "name": str(n)} for n in range(size)]

    with AsyncDataLoader(source, 2, num_workers=1) as loader:
        expected = {"obs": {"x": torch.ones(2, 2)}, "pid": torch.tensor([os.getpid()] * 2), "name": ["0", "1"]}
        assert frozen(next(loader)) == frozen(expected)


@pytest.mark.parametrize("num_workers", [0, 2])
def test_batches_are_collated_before_they_are_asked_for(num_workers):
    collated = []
    source = source_of(lambda n: n, 99)
    with AsyncDataLoader(
        source, 3, collate_fn=lambda ns: collated.append(ns) or sum(ns), num_workers=num_workers
    ) as loader:
        assert eventually(lambda: len(collated) == 2)
        assert next(loader) == 0 + 1 + 2
        assert eventually(lambda: len(collated) == 3)


def test_work_overlaps_across_batches(tmp_path):
    def job(n):
        (tmp_path / str(n)).touch()
        while n == 0 and not (tmp_path / "3").exists():  # only the next batch's first job can release it
            time.sleep(0.01)
        return n

    loader = AsyncDataLoader(source_of(job, 6), 3, chunk_size=3, num_workers=2)
    assert stream(loader) == stream(torch.arange(6).split(3))


def test_a_source_may_wait_for_the_consumer():
    turns = queue.Queue()
    with AsyncDataLoader(lambda size: turns.get() or next(iter(())), 1, num_workers=1) as loader:
        for n in range(3):
            turns.put([partial(int, n)])
            assert next(loader).tolist() == [n]
        turns.put(None)
        assert list(loader) == []


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize("where", ["source", "job", "collate_fn"])
def test_an_exception_is_raised_by_next_in_its_turn(where, num_workers):
    def check(place, n):
        return 1 // (n - 2) * 0 + n if place == where else n

    jobs = source_of(partial(check, "job"), 9)
    calls = iter(range(9))
    source = lambda size: (check("source", next(calls)), jobs(size))[1]  # noqa: E731
    loader = AsyncDataLoader(source, 1, collate_fn=lambda ns: check("collate_fn", ns[0]), num_workers=num_workers)
    assert [next(loader), next(loader)] == [0, 1]
    with pytest.raises(ZeroDivisionError):
        next(loader)


@pytest.mark.parametrize(
    ("jobs", "error", "words"),
    [
        ([partial(os._exit, 5)], WorkerError, "3 times.*status 5"),
        ([partial(time.sleep, 99)], WorkerError, "no progress"),
        ([threading.Lock().locked], WorkerError, "cannot be sent"),
        ([int] * 3, ValueError, "gave 3 samples"),
        ([partial(np.ones, 1), partial(np.ones, 2)], ValueError, r"shape \(2,\)"),
    ],
)
def test_bad_jobs_give_a_clear_error(jobs, error, words):
    with pytest.raises(error, match=words):
        next(AsyncDataLoader(lambda size: jobs, 2, num_workers=1, timeout=0.5))
    assert not workers()


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("ending", ["close", "drop"])
def test_no_thread_or_process_is_left(num_workers, ending):
    before = set(threading.enumerate())
    loader = AsyncDataLoader(
        source_of(lambda n: time.sleep(0.1) or np.ones(10_000) * n, 99), 2, num_workers=num_workers
    )
    kept = next(loader)
    if ending == "close":
        loader.close(), loader.__del__(), loader.close()
        assert list(loader) == []
    del loader
    assert eventually(lambda: set(threading.enumerate()) <= before and not workers())
    assert kept[:, 0].tolist() == [0, 1]


def test_the_timer_holds_the_last_blocks_seconds():
    timer = EasyTimer()
    for seconds in 0.05, 0.001:
        started = time.perf_counter()
        with timer:
            time.sleep(seconds)
        assert seconds <= timer.value <= time.perf_counter() - started


@pytest.mark.cuda
def test_the_timer_waits_for_the_gpu():
    done = torch.cuda.Event()
    with EasyTimer():
        torch.cuda._sleep(200_000_000)
        done.record()
    assert done.query()
