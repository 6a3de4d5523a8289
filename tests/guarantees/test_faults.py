"""Bad samples, dying workers and stalls: raised or skipped by name, and never a hang."""

import os
import random
import signal
import sys
import time
import traceback
from pathlib import Path

import pytest
from helpers import labels, make_shards, numbered, stream, workers, write_tar

from webloader import LoaderError, MultiWebLoader, RandomResizedCrop, SampleError, ShardError, WebLoader, WorkerError


@pytest.fixture
def damaged(tmp_path, suffix):
    """Sample 3 has a broken image and 8 no label; the second shard is missing; the third ends after 24."""
    members = [
        (name, b"?" if name == "00003.png" else data) for name, data in numbered(range(20)) if name != "00008.cls"
    ]
    cut = write_tar(tmp_path / "c.tar", numbered(range(20, 30)))
    os.truncate(cut, 5 * 3072 + 600)
    last = write_tar(tmp_path / f"d{suffix}", numbered(range(30, 40)))
    return [write_tar(tmp_path / f"a{suffix}", members), str(tmp_path / "b.tar"), cut, last]


@pytest.mark.parametrize(("processes", "shuffle"), [(0, 0), (2, 10)])
def test_skipping_keeps_batches_full_and_lists_each_loss(damaged, processes, shuffle, caplog):
    loader = MultiWebLoader(
        damaged, fields="png cls", batch_size=5, errors="skip", processes=processes, shuffle=shuffle
    )
    batches = list(loader)
    assert sorted(labels(batches)) == [n for n in [*range(25), *range(30, 40)] if n not in (3, 8)]
    assert [len(classes) for _, classes in batches] == [5] * 6 + [3]
    losses = sorted((error.url, getattr(error, "key", "")) for error in loader.stats().skipped)
    assert losses == [(damaged[0], "00003"), (damaged[0], "00008"), (damaged[1], ""), (damaged[2], "")]
    assert caplog.messages == [f"skipped {error}" for error in loader.stats().skipped]


def test_samples_before_an_error_arrive_first(damaged):
    seen = []
    with pytest.raises(SampleError, match="key '00003', field 'png'"):
        seen += (n for _, n in MultiWebLoader(damaged, fields="png cls", processes=2))
    assert seen == [0, 1, 2]


def test_skipping_stops_past_max_errors(damaged):
    options = {"fields": "png cls", "errors": "skip", "epochs": 3}
    assert len(list(WebLoader(damaged, max_errors=4, **options))) == 99
    with pytest.raises(ShardError, match=r"c\.tar.*more than max_errors=3"):
        list(WebLoader(damaged, max_errors=3, **options))


def test_an_exception_in_a_worker_comes_with_its_sample_and_traceback(shards):
    def picky(n):
        return 1 // (n - 42)

    with pytest.raises(SampleError, match="ZeroDivisionError") as caught:
        list(MultiWebLoader(shards, fields="cls", transforms=picky, processes=2))
    assert (caught.value.url, caught.value.key, caught.value.field) == (shards[3], "00042", "cls")
    *before, last = traceback.format_exception(caught.value)
    assert "in picky" in caught.value.traceback and "in picky" in "".join(before)
    assert "key '00042'" in last and last.endswith('use errors="skip".\n')


def test_a_pipeline_that_reads_ahead_loses_only_the_culprit(shards):
    def picky(samples):
        return [sample for sample in list(samples) if 1 // (sample["cls"] - 42) is not None]

    loader = WebLoader(shards, fields="cls", batch_size=10, pipeline=picky, errors="skip")
    assert labels(loader) == [n for n in range(100) if n != 42]
    assert [error.key for error in loader.stats().skipped] == ["00042"]


@pytest.mark.parametrize("argument", ["collate", "batch_transforms"])
def test_a_failing_batch_function_is_never_skipped(shards, argument):
    with pytest.raises(SampleError, match=f"{argument} failed.*ZeroDivisionError"):
        list(WebLoader(shards, fields="cls", batch_size=10, errors="skip", **{argument: lambda _: 1 / 0}))


@pytest.mark.parametrize("victims", [slice(0, 1), slice(1, 2), slice(None)], ids=["reader", "worker", "all"])
@pytest.mark.parametrize("step", [0, 9])
def test_the_stream_goes_on_bit_for_bit_after_a_kill(tmp_path, suffix, victims, step):
    shards = make_shards(tmp_path, [40, 25, 60], suffix)
    options = {"fields": "png cls", "shuffle": 30, "batch_size": 4, "epochs": 2}
    options["transforms"] = [RandomResizedCrop(64), None]
    loader, seen = MultiWebLoader(shards, processes=2, **options), []
    for number, batch in enumerate(loader):
        seen += stream([batch])
        if number == step:
            killed = workers()[victims]
            for victim in killed:
                victim.kill()
            time.sleep(0.1)
    assert seen == stream(WebLoader(shards, **options))
    assert loader.stats().restarts == len(killed)


def test_workers_killed_between_epochs_are_replaced(shards):
    loader = MultiWebLoader(shards, fields="cls", batch_size=10, processes=1)
    list(loader)
    for worker in workers():
        worker.kill()
    assert labels(loader) == list(range(100))
    assert loader.stats().restarts == 2


def test_a_frozen_reader_or_worker_is_replaced_after_the_timeout(shards):
    loader, seen = MultiWebLoader(shards, fields="cls", batch_size=2, processes=1, timeout=1), []
    for (batch,) in loader:
        if not seen:
            for worker in workers():
                worker.suspend()
        seen += batch.tolist()
    assert seen == list(range(100))
    assert loader.stats().restarts == 2


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "signal 9"),
        (lambda: sys.exit(3), "status 3"),
        (lambda: time.sleep(99), "timeout"),
    ],
    ids=["crash", "exit", "stall"],
)
def test_a_sample_that_always_ends_its_worker_is_named_then_raised_or_skipped(shards, fault, cause):
    options = {"fields": "cls", "batch_size": 10, "processes": 1, "timeout": 0.7 if cause == "timeout" else 60}
    options["transforms"] = lambda n: fault() if n == 42 else n
    with pytest.raises(SampleError, match=cause) as caught:
        list(MultiWebLoader(shards, **options))
    assert (caught.value.url, caught.value.key) == (shards[3], "00042")
    loader = MultiWebLoader(shards, errors="skip", **options)
    assert labels(loader) == [n for n in range(100) if n != 42]
    assert [error.key for error in loader.stats().skipped] == ["00042"]


@pytest.mark.parametrize("culprit", [90, 92])
def test_a_crash_among_quick_tasks_that_travel_in_pairs_is_pinned_on_its_sample(shards, culprit):
    options = {"fields": "cls", "batch_size": 2, "processes": 1, "errors": "skip"}
    loader = MultiWebLoader(shards, transforms=lambda n: os._exit(1) if n == culprit else n, **options)
    assert labels(loader) == [n for n in range(100) if n != culprit]
    assert ([error.key for error in loader.stats().skipped], loader.stats().restarts) == ([f"{culprit:05d}"], 3)


def test_a_task_that_kills_its_worker_with_no_sample_to_blame_is_an_error(shards):
    with pytest.raises(WorkerError, match=r"Task 0.*key '00000'.*3 times.*status 7"):
        list(MultiWebLoader(shards, fields="cls", batch_size=10, collate=lambda _: os._exit(7), processes=1))


def test_a_slow_task_that_makes_progress_is_no_stall(shards):
    loader = MultiWebLoader(
        shards, 1, fields="cls", batch_size=30, transforms=lambda n: time.sleep(0.05) or n, timeout=1
    )
    assert labels(loader) == list(range(30))
    assert loader.stats().restarts == 0


def test_a_function_that_a_worker_cannot_load_is_an_error(shards):
    class Unloadable:
        def __init__(self, *how):
            self.how = how

        def __call__(self, value):
            return value

        def __reduce__(self):
            return self.how

    with pytest.raises(WorkerError, match=r"no_such_module.*imported"):
        list(MultiWebLoader(shards, transforms=Unloadable(__import__, ("no_such_module",)), processes=1))
    with pytest.raises(WorkerError, match="keep ending"):
        list(MultiWebLoader(shards, transforms=Unloadable(os._exit, (1,)), processes=1))


def test_a_result_that_cannot_be_sent_is_an_error(shards):
    with pytest.raises(LoaderError, match="generator"):
        list(MultiWebLoader(shards, fields="cls", transforms=lambda n: (n for _ in "a"), processes=1))


@pytest.mark.parametrize("processes", [0, 1])
def test_a_source_that_stalls_is_named_after_the_timeout(shards, processes):
    url = f"pipe:head -c 5000 {shards[0]}; sleep 60"
    with pytest.raises(ShardError, match=rf"{Path(shards[0]).name}.*no data for 1 s.*timeout"):
        list(MultiWebLoader(url, timeout=1, processes=processes))


def test_kills_at_random_moments_change_nothing(shards):
    from soak import killing

    options = {"fields": "png cls", "shuffle": 30, "batch_size": 8, "epochs": 3, "errors": "skip"}
    expected = stream(WebLoader(shards, **options))
    loader = MultiWebLoader(shards, processes=2, **options)
    rng = random.Random(0)
    while loader.stats().restarts < 12:
        with killing(rng, victims := []):
            while not victims:
                loader.set_epoch(0)
                assert stream(loader) == expected


def test_a_shard_that_always_ends_the_reader_is_named():
    with pytest.raises(ShardError, match=r"pipe:kill.*ended the reader 3 times.*signal 9"):
        list(MultiWebLoader("pipe:kill -9 $PPID", processes=1))
