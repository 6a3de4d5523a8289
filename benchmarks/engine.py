"""The engine's own limits: the reader, the parent, memory, and scaling with the data."""

import logging
import statistics
import time
from contextlib import closing
from functools import partial
from itertools import islice

import numpy as np

from tests.support.helpers import workers
from webloader import MultiWebLoader
from webloader.engine.reading import ReadJob
from webloader.loader.loaders import run_of
from webloader.state.positions import START, EpochPosition
from webloader.workers.processes import ProcessPool

from . import corpus
from .contenders import BATCH, webloader_for
from .measure import in_turns, memory, rate, ratios, run_table


def reader_rate(workload, suffix=".tar", **options):
    """The reader's whole job in a process like its own, with nobody taking its tasks."""
    run = run_of(webloader_for(workload, corpus.shards(workload, suffix), **options))
    plan = run.plan(EpochPosition(), 1)
    samples = corpus.SAMPLES[workload]

    def epoch(task, allocate, progress):
        started = time.perf_counter()
        with closing(ReadJob(plan, run.options.mode, own_process=True)) as job:
            for number in range(0, samples // plan.task_size, 8):
                job([0, False, START, number, 8, 1], allocate, progress)
        return samples / (time.perf_counter() - started)

    with closing(ProcessPool(1, 60, None, 0)) as pool:
        _warm_up, timed = pool.map_in_order(epoch, [None, None], 1)
        return timed


def parent_cpu(loader):
    """Seconds of CPU a batch, in all of the parent's threads."""
    started = time.process_time()
    batches = sum(1 for _ in loader)
    return (time.process_time() - started) / batches


def peak_memory(loader):
    return max(memory() for step, _ in enumerate(loader) if step % 64 == 32)


def regrouping(rounds):
    """One sample in 1,000 is bad or filtered, so every batch but the first is made of two tasks."""

    def collate(items):
        deadline = time.thread_time() + 0.01
        while time.thread_time() < deadline:
            pass
        return np.stack([image for image, _ in items]), np.array([label for _, label in items])

    def loader(**options):
        return webloader_for("small", corpus.shards("small")[:4], collate=collate, multi_pipe=None, **options)

    logging.getLogger("webloader").setLevel(logging.ERROR)
    picky = [None, lambda label: label // (label % 1000 > 0)]
    loaders = {
        "plain": loader(),
        '`"skip"`': loader(errors="skip", transforms=picky),
        '`"replace"`': loader(errors="replace", transforms=picky),
        "`pipeline`": loader(pipeline=lambda samples: (sample for sample in samples if sample["cls"] % 1000)),
    }
    trials = {name: partial(parent_cpu, loader) for name, loader in loaders.items()}
    for trial in trials.values():
        trial()
    plain, others = ratios(rounds, trials.pop("plain"), **trials)
    for one in loaders.values():
        one.close()
    figures = ", ".join(f"{name} {ratio:.2f}×" for name, ratio in others.items())
    yield "parent's CPU a batch, with a `collate` of 10 ms", f"{plain * 1e6:.0f} µs; {figures}"


def rows(rounds):
    rates = in_turns(
        rounds,
        **{
            "small in `.tar`": lambda: reader_rate("small"),
            "small in `.tgz`": lambda: reader_rate("small", ".tgz"),
            "tokens": lambda: reader_rate("tokens"),
            "photos": lambda: reader_rate("photos"),
            'tokens with `shuffle="all"`': lambda: reader_rate("tokens", shuffle="all"),
        },
    )
    for name, samples in rates.items():
        yield f"reader alone, {name}", f"{samples:,.0f} samples/s"

    with MultiWebLoader(corpus.shards("small"), fields="cls", batch_size=256, shuffle=1000, processes=2) as loader:
        parent_cpu(loader)
        cpu = statistics.median(parent_cpu(loader) for _ in range(rounds))
    yield "parent's CPU a batch, labels only", f"{cpu * 1e6:.0f} µs"
    yield from regrouping(rounds)

    with webloader_for("photos", corpus.shards("photos")[:4]) as loader:
        rate(loader)
        time.sleep(0.5)
        resident = max(child.memory_info().rss for child in workers())
    yield "resident size of an idle worker, after an epoch of photos", f"{resident / 1e6:.0f} MB"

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
    yield f"tokens at ten times the data, {label}", figures


if __name__ == "__main__":
    run_table("engine", __doc__, rows)
