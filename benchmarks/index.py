"""What the index costs, how that grows with the data, and what smaller stored images gain."""

import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import psutil

from . import corpus
from .contenders import webloader_for
from .measure import in_turns, rate, ratios, run_table


def private_memory():
    """Less the mapped index, which ranks share through the page cache."""
    processes = psutil.Process().children()
    maps = [part for process in processes for part in process.memory_maps() if not part.path.endswith(".index")]
    return sum(part.private_dirty for part in maps)


def growth(rounds, folder):
    shards, samples = corpus.shards("tokens"), corpus.SAMPLES["tokens"]

    def loader(copies):
        return webloader_for("tokens", shards * copies, shuffle="all", cache_dir=folder)

    started = time.perf_counter()
    len(loader(1))
    seconds, (index,) = time.perf_counter() - started, Path(folder).rglob("*.index")
    yield "building the index of tokens, from a warm cache", f"{samples / seconds:,.0f} samples/s"
    yield (
        "its size, with two fields and keys of 7 bytes",
        f"{index.stat().st_size / samples - 7:.0f} bytes a sample beside the keys",
    )
    len(loader(10))

    def first_batch(copies):
        started = time.perf_counter()
        with loader(copies) as one:
            next(iter(one))
            return time.perf_counter() - started

    def memory(copies):
        with loader(copies) as one:
            return max(private_memory() for step, _ in enumerate(islice(one, 600)) if step % 200 == 199)

    _, times = ratios(2 * rounds, lambda: first_batch(1), tenfold=lambda: first_batch(10))
    sizes = in_turns(1, once=lambda: memory(1), tenfold=lambda: memory(10))
    figures = f"first batch {times['tenfold']:.2f}×, private memory {sizes['tenfold'] / sizes['once']:.2f}×"
    yield "at ten times the samples", figures


def shorter_side(rounds, folder):
    shards = corpus.shards("photos")
    command = [sys.executable, "-m", "webloader", "repack", *shards, f"{folder}/%02d.tar", "--shorter-side", "256"]
    subprocess.run(command, check=True, capture_output=True)
    with webloader_for("photos", shards) as stored, webloader_for("photos", folder) as smaller:
        rate(stored), rate(smaller)
        _, found = ratios(rounds, lambda: rate(stored), smaller=lambda: rate(smaller))
    yield "photos after `repack --shorter-side 256`, which is different work", f"{found['smaller']:.2f}× the rate"


def rows(rounds):
    for measure in growth, shorter_side:
        with tempfile.TemporaryDirectory() as folder:
            yield from measure(rounds, folder)


if __name__ == "__main__":
    run_table("index", __doc__, rows)
