"""The engine's own limits: the reader, the parent, memory, and scaling with the data."""

import os
import statistics
import time
from contextlib import closing
from itertools import islice

import psutil

from webloader import MultiWebLoader
from webloader.engine.jobs import ReadJob
from webloader.order.stream import Position
from webloader.stats import Tally
from webloader.tar.table import pack
from webloader.workers.pool import Pool

from . import corpus
from .contenders import BATCH, webloader_for
from .measure import in_turns, memory, rate, run_table


def reader_rate(workload, suffix=".tar"):
    """The reader's whole job in a process like its own, with nobody taking its tasks."""
    plan, samples = webloader_for(workload, corpus.shards(workload, suffix))._options.plan, corpus.SAMPLES[workload]

    def epoch(task, allocate, progress):
        started, number = time.perf_counter(), 0
        with closing(ReadJob(plan)) as job:
            while job([number, 8, pack(Position())], allocate, progress)[-1] is not None:
                number += 8
        return samples / (time.perf_counter() - started)

    with closing(Pool(1, 60, None, 0)) as pool:
        pool.begin(epoch)
        for _ in "warm-up", "timed":
            pool.submit(None)
            while not pool.ready():
                pool.wait()
            result = pool.pop()
        return result


def parent_cpu(loader):
    """Seconds of CPU a batch, in all of the parent's threads."""
    started = time.process_time()
    batches = sum(1 for _ in loader)
    return (time.process_time() - started) / batches


def peak_memory(loader):
    return max(memory() for step, _ in enumerate(loader) if step % 64 == 32)


def bookkeeping():
    """Seconds a batch that `stats()` needs: the clock readings and sums along the way."""
    tally, clock, started = Tally(), time.perf_counter, time.perf_counter()
    for _ in range(100_000):
        for _ in range(4):  # in the reader, the worker, the wait and the loop
            began = clock()
            tally.wait += clock() - began
            tally.samples += 1
    return (time.perf_counter() - started) / 100_000


def rows(rounds):
    rates = in_turns(
        rounds,
        small=lambda: reader_rate("small"),
        packed=lambda: reader_rate("small", ".tgz"),
        tokens=lambda: reader_rate("tokens"),
        photos=lambda: reader_rate("photos"),
    )
    photo = sum(map(os.path.getsize, corpus.shards("photos"))) / corpus.SAMPLES["photos"]
    yield "reader alone, small in `.tar`", f"{rates['small']:,.0f} samples/s", "150,000"
    yield "reader alone, small in `.tgz`", f"{rates['packed']:,.0f} samples/s", "150,000"
    yield "reader alone, tokens", f"{rates['tokens']:,.0f} samples/s", ""
    yield (
        "reader alone, photos",
        f"{rates['photos'] * photo / 1e9:.1f} GB/s, {rates['photos']:,.0f} samples/s",
        "1.5 GB/s",
    )

    small = corpus.shards("small")
    with MultiWebLoader(small, fields="cls", batch_size=256, shuffle=1000, processes=2) as loader:
        parent_cpu(loader)
        cpu = statistics.median(parent_cpu(loader) for _ in range(rounds))
    yield "parent's CPU a batch, labels only", f"{cpu * 1e6:.0f} µs", "200 µs"
    with webloader_for("tokens", corpus.shards("tokens"), multi_pipe=None) as loader:
        parent_cpu(loader)
        cpu, batch = statistics.median(parent_cpu(loader) for _ in range(rounds)), BATCH["tokens"] / rate(loader)
    yield "parent's CPU a batch, tokens (both cores full)", f"{cpu * 1e6:.0f} µs", ""
    yield "bookkeeping for `stats()`, of a tokens batch's time", f"{bookkeeping() / batch:.2%}", "1%"

    with webloader_for("photos", corpus.shards("photos")[:4]) as loader:
        rate(loader)
        time.sleep(0.5)
        resident = max(child.memory_info().rss for child in psutil.Process().children())
    yield (
        "resident size of an idle worker, after an epoch of photos",
        f"{resident / 1e6:.0f} MB",
        "100 MB",
    )

    yield from scaling("16 shards open in both", shuffle=256)
    yield from scaling("62 shards open against 16", shuffle=1000)


def scaling(label, shuffle):
    loaders = [webloader_for("tokens", corpus.shards("tokens") * copies, shuffle=shuffle) for copies in (1, 10)]
    peaks = []
    for loader in loaders:
        with loader:
            peaks.append(peak_memory(loader))
    with loaders[0] as once, loaders[1] as tenfold:
        # The long epoch is timed a tenth at a time, in turns with whole short ones.
        long, steps = iter(tenfold), corpus.SAMPLES["tokens"] // BATCH["tokens"]
        rates = in_turns(9, once=lambda: rate(once), tenfold=lambda: rate(islice(long, steps)))
    figures = f"time a sample {rates['once'] / rates['tenfold']:.2f}×, peak memory {peaks[1] / peaks[0]:.2f}×"
    yield f"tokens at ten times the data, {label}", figures, "1×"


if __name__ == "__main__":
    run_table("engine", __doc__, rows)
