"""Long runs that are too slow for CI: `make soak`."""

import hashlib
import itertools
import random
import resource
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from helpers import make_shards, numbered, stream, workers
from test_members import write_bombs

from webloader import MultiWebLoader, RandomResizedCrop, SampleError, WebLoader

OPTIONS = {"fields": "png cls", "shuffle": 200, "batch_size": 16, "transforms": [RandomResizedCrop(32, flip=0.5), None]}


@contextmanager
def killing(rng):
    """Kill one of our workers, or all of them, every so often. Yields the list of victims."""
    victims, done = [], threading.Event()

    def kill():
        while not done.wait(rng.uniform(0.05, 1.0)):
            found = workers()
            for victim in found if rng.random() < 0.15 else rng.sample(found, min(len(found), 1)):
                with suppress(psutil.NoSuchProcess):
                    victim.kill()
                    victims.append(victim.pid)

    thread = threading.Thread(target=kill)
    thread.start()
    try:
        yield victims
    finally:
        done.set()
        thread.join()


def checksum(loader, epoch):
    loader.set_epoch(epoch)
    return hashlib.sha1(repr(stream(loader)).encode()).hexdigest()


def megabytes():
    return sum(process.memory_full_info().pss for process in [psutil.Process(), *workers()]) / 1e6


def kills(shards):
    expected = [checksum(WebLoader(shards, **OPTIONS), epoch) for epoch in range(5)]
    with MultiWebLoader(shards, processes=2, **OPTIONS) as loader, killing(random.Random(0)) as victims:
        for epoch in itertools.count():
            assert checksum(loader, epoch % 5) == expected[epoch % 5]
            if len(victims) >= 200:
                return (
                    f"{len(victims)} kills and {loader.stats().restarts} restarts in {epoch + 1} epochs, none changed"
                )


def descriptors(shards):
    with MultiWebLoader(shards, epochs=None, processes=2, **OPTIONS) as loader:
        batches = iter(loader)
        next(batches)
        counts = [psutil.Process().num_fds()]
        for _ in range(1000):
            next(batches := iter(loader))
        counts.append(psutil.Process().num_fds())
        kept = list(itertools.islice(batches, 5000))
        counts.append(psutil.Process().num_fds())
        most = max(worker.num_fds() for worker in workers())
    assert len(kept) == 5000 and len(set(counts)) == 1, counts
    return f"{counts} at first, after 1,000 abandoned iterators and with 5,000 kept batches; {most} in a child"


def peak(loader):
    return max(megabytes() for step, _ in enumerate(loader) if step % 50 == 25)


def memory(shards):
    with MultiWebLoader(shards, processes=2, **OPTIONS) as loader:
        levels = [peak(loader) for _ in range(50)]
    with MultiWebLoader(shards * 10, processes=2, **OPTIONS) as loader:
        tenfold = peak(loader)
        asleep = max(time.sleep(1) or megabytes() for _ in itertools.islice(loader, 15))
    assert max(levels[-1], tenfold, asleep) < 1.15 * levels[0], (levels, tenfold, asleep)
    return (
        f"{levels[0]:.0f} MB in the first epoch, {levels[-1]:.0f} in the fiftieth, "
        f"{tenfold:.0f} at ten times the data, {asleep:.0f} under a consumer that sleeps"
    )


def bombs(folder):
    seconds = []
    for path in write_bombs(folder):
        started = time.perf_counter()
        with suppress(SampleError):
            list(WebLoader(path))
            raise AssertionError(f"{path} was accepted")
        seconds.append(time.perf_counter() - started)
    assert max(seconds) < 1, seconds
    return f"the slowest of {len(seconds)} bombs was refused in {max(seconds):.2f} s"


if __name__ == "__main__":
    import logging

    logging.getLogger("webloader").setLevel(logging.ERROR)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    with tempfile.TemporaryDirectory() as folder:
        shards = [path for suffix in (".tar", ".tgz") for path in make_shards(folder, [400] * 12, suffix, numbered)]
        for trial in memory, descriptors, kills:
            print(f"{trial.__name__}: {trial(shards)}", flush=True)
        print(f"bombs: {bombs(Path(folder))}")
