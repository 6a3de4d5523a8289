"""What the index costs, how that grows with the data, and what smaller stored images gain."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from zlib_ng import zlib_ng

from webloader.index.building import index_shard
from webloader.storage.access import Access

from . import corpus
from .contenders import webloader_for
from .measure import first_batch, rate, ratios, run_table, served


def true_shuffle(rounds, folder):
    plain, packed = corpus.manifest("photos", ".tar"), corpus.manifest("photos", ".tgz")
    with served(corpus.DATA) as (web, url):
        loaders = [webloader_for("photos", urls, shuffle="all") for urls in (plain, url(plain), packed)]
        local, remote, compressed = (lambda loader=loader: rate(loader) for loader in loaders)
        local(), compressed(), remote()
        fetched = sum(web.sent) / sum(map(os.path.getsize, corpus.shards("photos")))
        _, found = ratios(rounds, local, remote=remote, compressed=compressed)
        for loader in loaders:
            loader.close()
    yield 'photos with `"all"` from remote `.tar`', f"{found['remote']:.0%} of the local rate; {fetched:.2f}× the bytes"
    yield 'photos with `"all"` from local `.tgz`', f"{found['compressed']:.0%} of the rate on `.tar`"


def building(rounds, folder):
    def inflate(paths):
        started = time.perf_counter()
        for path in paths:
            stream = zlib_ng.decompressobj(31)
            with open(path, "rb") as file:
                while data := file.read(1 << 18):
                    stream.decompress(data)
        return 1 / (time.perf_counter() - started)

    def index(paths):
        started = time.perf_counter()
        parts[:] = [index_shard(path, "", Access(), int, last_dot=False, portable=suffix == ".tgz") for path in paths]
        return 1 / (time.perf_counter() - started)

    for workload, suffix in ("photos", ".tgz"), ("small", ".tgz"):
        paths, parts = corpus.shards(workload, suffix)[:4], []
        alone, found = ratios(rounds, lambda paths=paths: inflate(paths), index=lambda paths=paths: index(paths))
        stored = sum(map(os.path.getsize, paths))
        speed = f"{alone * found['index'] * stored / 1e6:.0f} MB/s, {found['index']:.0%} of inflating alone"
        yield (
            f"indexing {workload} in `.tgz`, on one core",
            f"{speed}; the index is {sum(map(len, parts)) / stored:.2%} of them",
        )
    suffix, samples = ".tar", corpus.SAMPLES["tokens"] // 4
    speed = max(index(corpus.shards("tokens")[:4]) for _ in range(rounds)) * samples
    size = sum(map(len, parts)) / samples
    yield "indexing tokens in `.tar` on first use, on one core", f"{speed:,.0f} samples/s; {size:.0f} bytes a sample"


def growth(rounds, folder):
    """The shards are links, so that each is indexed by itself."""

    def peak_memory(copies):
        (own := Path(folder, str(copies))).mkdir()
        for number, shard in enumerate(corpus.shards("photos", ".tgz") * copies):
            (own / f"{number:03d}.tgz").symlink_to(shard)
        command = [sys.executable, "-m", "webloader", "index", own, "-o", own / "all.json", "--offsets"]
        peak = 0
        with psutil.Popen(command, stdout=subprocess.DEVNULL) as indexer:
            while indexer.poll() is None:
                with suppress(psutil.Error):
                    peak = max(
                        peak, sum(process.memory_info().rss for process in [indexer, *indexer.children(recursive=True)])
                    )
                time.sleep(0.05)
        return peak

    def start(copies):
        return first_batch(lambda: webloader_for("photos", f"{folder}/{copies}/all.json", shuffle="all"))

    memory = peak_memory(10) / peak_memory(1)
    _, times = ratios(2 * rounds, lambda: start(1), tenfold=lambda: start(10))
    yield "160 shards against 16", f"the indexer's memory {memory:.2f}×, a loader's first batch {times['tenfold']:.2f}×"


def shorter_side(rounds, folder):
    shards = corpus.shards("photos")
    command = [sys.executable, "-m", "webloader", "repack", *shards, f"{folder}/%02d.tar", "--shorter-side", "256"]
    subprocess.run(command, check=True, capture_output=True)
    with webloader_for("photos", shards) as stored, webloader_for("photos", folder) as smaller:
        rate(stored), rate(smaller)
        _, found = ratios(rounds, lambda: rate(stored), smaller=lambda: rate(smaller))
    yield "photos after `repack --shorter-side 256`, which is different work", f"{found['smaller']:.2f}× the rate"


def rows(rounds):
    for measure in true_shuffle, building, growth, shorter_side:
        with tempfile.TemporaryDirectory() as folder:
            yield from measure(rounds, folder)


if __name__ == "__main__":
    run_table("index", __doc__, rows)
