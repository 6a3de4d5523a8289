"""Long runs that are too slow for CI: `make soak`."""

import hashlib
import itertools
import os
import random
import resource
import tempfile
import threading
import time
import warnings
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil
from bombs import write_bombs
from commands import facts
from helpers import described, labels, make_shards, numbered, own_processes, stream, workers
from servers import Web, serving

from webloader import Blocks, Buckets, MultiWebLoader, Pack, RandomResizedCrop, SampleError, Source, WebLoader

OPTIONS = {"fields": "png cls", "shuffle": 200, "batch_size": 16, "transforms": [RandomResizedCrop(32, flip=0.5), None]}


@contextmanager
def killing(rng, victims):
    """Kill one of our processes, or all of them, up to twice. A third death on one task would rightly be an error."""
    done = threading.Event()

    def kill():
        for _ in range(2):
            if done.wait(rng.uniform(0.05, 0.9)):
                return
            found = own_processes()
            for victim in found if rng.random() < 0.5 else rng.sample(found, min(len(found), 1)):
                with suppress(psutil.NoSuchProcess):
                    victim.kill()
                    victims.append(victim.pid)

    thread = threading.Thread(target=kill)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def megabytes():
    return sum(process.memory_full_info().pss for process in [psutil.Process(), *own_processes()]) / 1e6


class Job:
    """A run that is stopped after a few steps again and again, and resumed on another number of simulated ranks."""

    def __init__(self, urls, **options):
        self.urls, self.options = urls, {"epochs": None, "streams": 2, **options}
        self.states, self.done, self.checksum = None, 0, hashlib.sha1()

    def go_on(self, world_size, steps, trouble):
        ranks, states, restarts = [], [], 0
        for rank in range(world_size):
            with MultiWebLoader(self.urls, rank=rank, world_size=world_size, processes=2, **self.options) as loader:
                self.states and loader.load_state_dict(self.states)
                with trouble():
                    ranks.append(stream(itertools.islice(loader, steps)))
                states.append(loader.state_dict())
                restarts += loader.stats().restarts
        for batch in itertools.chain.from_iterable(zip(*ranks, strict=True)):
            self.checksum.update(repr(batch).encode())
        self.states, self.done = states, self.done + world_size * steps
        return restarts

    def unbroken(self):
        batches = stream(itertools.islice(WebLoader(self.urls, **self.options), self.done))
        return hashlib.sha1("".join(map(repr, batches)).encode()).hexdigest()


def dealt_again(manifest, rng, trouble):
    """The labels of an epoch that is resized every few steps, with samples waiting in buckets."""
    options = OPTIONS | {"shuffle": Blocks(200, 50_000), "batching": Buckets(lambda sample: sample["cls"] % 5)}
    seen, states = [], None
    while not states or not all(state["finished"] for state in states):
        world_size, saved, states = rng.choice([1, 2, 3]), states, []
        for rank in range(world_size):
            ranks = {"rank": rank, "world_size": world_size, "streams": "ranks", "uneven": "allow"}
            with MultiWebLoader(manifest, processes=2, **options, **ranks) as loader, trouble():
                saved and loader.load_state_dict(saved)
                loader.set_epoch(0)
                seen += labels(itertools.islice(loader, 25))
                states.append(loader.state_dict())
    return sorted(seen)


def faults(shards):
    """Kills and cut connections together, over a mix, packing, the index, blocks and changes of the world size."""
    rng, folder = random.Random(0), Path(shards[0]).parent
    texts = make_shards(folder / "texts", [900] * 4, ".tgz", described)
    with serving(Web(folder)) as web:
        remote = [f"{web.url}/{Path(path).relative_to(folder)}" for path in (*shards[10:14], *texts)]
        facts("index", *shards[10:14], "-o", folder / "indexed.json", "--offsets")
        manifest = f"{web.url}/indexed.json"
        jobs = [
            Job(
                {"near": Source(shards[:3], select=lambda s: s["cls"] % 3), "far": Source(remote[:4], weight=2)},
                **OPTIONS,
            ),
            Job({"near": texts[:1], "far": remote[4:]}, fields="npy", shuffle=50, batch_size=4, batching=Pack(64, 0)),
            Job(shards[:12], **OPTIONS | {"shuffle": "all", "cache_dir": folder}),
            Job(manifest, **OPTIONS | {"shuffle": Blocks(200, 50_000)}),
        ]
        cuts = restarts = resumes = 0

        def cut_or_not():
            nonlocal cuts
            cuts += (cutting := rng.random() < 0.3)
            return rng.randrange(1, 9000) if cutting else None

        web.faults = itertools.repeat(cut_or_not)
        kills = partial(killing, random.Random(1), victims := [])
        while len(victims) + cuts < 1000 or len(victims) < 200:
            restarts += jobs[resumes % len(jobs)].go_on(rng.choice([1, 2, 3]), rng.randrange(50, 200), kills)
            resumes += 1
        assert dealt_again(manifest, rng, kills) == sorted(labels(WebLoader(shards[10:14], fields="cls", batch_size=9)))
        web.faults = iter(())
        assert [job.checksum.hexdigest() for job in jobs] == [job.unbroken() for job in jobs]
    return (
        f"{len(victims)} kills, {restarts} restarts, {cuts} cut connections and {resumes} resumes; the checksums hold"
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
    warnings.filterwarnings("ignore", "With 2 streams on")
    os.environ["no_proxy"] = "127.0.0.1"
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    with tempfile.TemporaryDirectory() as folder:
        shards = [path for suffix in (".tar", ".tgz") for path in make_shards(folder, [400] * 12, suffix, numbered)]
        for trial in memory, descriptors, faults:
            print(f"{trial.__name__}: {trial(shards)}", flush=True)
        print(f"bombs: {bombs(Path(folder))}")
