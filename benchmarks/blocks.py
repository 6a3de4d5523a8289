"""What `Blocks` gives and costs. Remote shards come from a server on loopback that takes 30 ms for a request."""

import gzip
import json
import os
import shutil
import statistics
import tarfile
import tempfile
import time
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from webloader import Blocks, WebLoader
from webloader.index.format import Index, Summary
from webloader.order.sequences import BlockSequence

from . import corpus
from .contenders import litdata, webloader_for
from .engine import reader_rate
from .measure import first_batch, in_turns, rate, ratios, run_table, served

PHOTO = 112_640  # bytes in the archive


def classes(rounds, folder):
    """200 classes as large as ImageNet's. Samples are empty, and a block has as many as it would of photos."""
    shards = [f"{folder}/{n:03d}.tar" for n in range(256)]
    for path, keys in zip(shards, np.split(np.arange(256_000), 256), strict=True):
        with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as tar:
            for key in keys:
                tar.addfile(tarfile.TarInfo(f"{key}.cls"))

    def distinct(shuffle, world_size):
        options = {"fields": "__key__", "batch_size": 256, "rank": 0, "world_size": world_size, "cache_dir": folder}
        loader = WebLoader(shards, shuffle=shuffle, uneven="allow", **options)
        return statistics.mean(len({int(key) // 1280 for key in keys}) for (keys,) in islice(loader, 15))

    blocks, best = Blocks(size=(1 << 20) * 512 // PHOTO), distinct("all", 1)
    for world_size in 1, 64:
        found, window = distinct(blocks, world_size), distinct(10_000, world_size)
        figures = f"{found:.0f}, {found / best:.0%} of a true shuffle's; a window of 10,000 gives {window:.0f}"
        yield f"classes in a batch of 256 on {world_size} rank{'s' * (world_size > 1)}", figures


def remote_photos(rounds, folder):
    with served(corpus.DATA) as (web, url):
        for suffix in ".tar", ".tgz":
            web.sent.clear()
            with webloader_for("photos", url(corpus.manifest("photos", suffix)), shuffle=Blocks()) as loader:
                rate(loader)
            share = sum(web.sent) / sum(map(os.path.getsize, corpus.shards("photos", suffix)))
            yield f"bytes fetched in an epoch of photos in `{suffix}`", f"{share:.2f}× the data"
        manifest = corpus.manifest("photos", ".tgz")
        local, remote = (webloader_for("photos", urls, shuffle=Blocks()) for urls in (manifest, url(manifest)))
        theirs = litdata("photos", corpus.shards("photos"), web.url, folder)
        with local, remote:
            rate(local), rate(remote)
            ours, found = ratios(rounds, partial(rate, remote), local=partial(rate, local), peer=lambda: rate(theirs()))
    figures = f"{ours:,.0f} samples/s, {1 / found['local']:.0%} of the local rate; {1 / found['peer']:.2f}× LitData's"
    yield "photos from remote `.tgz`", figures


def resuming(rounds, folder):
    """Shards of the photos: many of 10 MB, or two of 1 GB, which repeat them."""
    small = Path(folder, "small.tgz")
    with tarfile.open(corpus.shards("photos")[0]) as tar:
        members = [(member.name.partition(".")[2], tar.extractfile(member).read()) for member in tar]
    samples = [dict(members[n : n + 2]) for n in range(0, len(members), 2)]
    for name, count, copies in ("10 MB", 90, 200), ("1 GB", 9000, 2):
        corpus.write_shard(plain := Path(folder, "plain.tar"), ((n, samples[n % len(samples)]) for n in range(count)))
        with open(plain, "rb") as source, gzip.open(small, "wb", 1) as packed:
            shutil.copyfileobj(source, packed)
        manifest = Path(corpus.indexed([small], f"{folder}/all.json"))
        document = json.loads(manifest.read_text())
        manifest.write_text(json.dumps(document | {"shardlist": document["shardlist"] * copies}))
        with served(folder) as (_, url):
            build = partial(webloader_for, "photos", url(manifest), shuffle=Blocks(1000))
            with build(decode=False, transforms=None, multi_pipe=None) as loader:
                assert sum(1 for _ in islice(loader, len(loader) * 9 // 10))
                state = loader.state_dict()
            fresh, found = ratios(rounds, partial(first_batch, build), resumed=partial(first_batch, build, state))
        figures = f"{found['resumed']:.2f}× a fresh start's {fresh:.2f} s"
        yield f"first batch after resuming remote `.tgz` at 90%, shards of {name}", figures


def resizing(rounds, folder):
    """Each rank is a loader in this process, with blocks of 16 samples. The server does not wait."""
    window, rng = 256, np.random.default_rng(0)
    corpus.write_shard(f"{folder}/0.tar", ((n, {"bin": rng.bytes(3584)}) for n in range(2048)))
    manifest = Path(corpus.indexed([f"{folder}/0.tar"], f"{folder}/all.json"))
    (entry,) = json.loads(manifest.read_text())["shardlist"]
    mean = entry["filesize"] / 2048
    options = {"fields": "bin", "shuffle": Blocks(window, int(16 * mean)), "batch_size": 16, "streams": "ranks"}
    for before, after in (8, 7), (512, 504):
        manifest.write_text(json.dumps({"shardlist": [entry] * before}))
        states = []
        for rank in range(before):
            loader = WebLoader(manifest, rank=rank, world_size=before, **options)
            assert len(list(islice(loader, 7))) == 7
            states.append(loader.state_dict())
        share, most = before * (2048 - 7 * 16) / after * mean, 0
        with served(folder) as (web, url):
            web.latency = 0
            for rank in {0, 1, after // 2, after - 1}:
                (loader := WebLoader(url(manifest), rank=rank, world_size=after, **options)).load_state_dict(states)
                web.sent.clear()
                rate(loader)
                most = max(most, sum(web.sent))
        figures = f"{most / share:.2f}× its share of the rest, of which a window is {window * mean / share:.2f}"
        yield f"bytes that a rank fetches when {before} ranks resume on {after}", figures


def reading(rounds, folder):
    window = partial(reader_rate, "small", ".tgz")
    _, found = ratios(rounds, window, blocks=partial(window, shuffle=Blocks()))
    yield "reader alone, small in `.tgz`", f"{found['blocks']:.2f}× its rate in a window"


def scale(rounds, folder):
    """A rank's first window on 1,000 shards that are only counted. Opening parts does not depend on their number."""

    def start(blocks):
        summaries = [Summary(b"", 0, 0, blocks * 8 // 1000, 0, 0, "", False)] * 1000
        started = time.perf_counter()
        BlockSequence(Index([""] * 1000, summaries), 8, ("blocks",)).samples(0, 0, 10_000)
        return time.perf_counter() - started

    def state(copies):
        Path(manifest).write_text(json.dumps({"shardlist": [entry] * copies}))
        next(iter(loader := WebLoader(manifest, fields="cls", shuffle=Blocks(100, 1), batch_size=8)))
        return len(json.dumps(loader.state_dict()))

    corpus.write_shard(f"{folder}/0.tar", ((n, {"cls": b"1"}) for n in range(10_000)))
    manifest = corpus.indexed([f"{folder}/0.tar"], f"{folder}/all.json")
    (entry,) = json.loads(Path(manifest).read_text())["shardlist"]
    seconds = in_turns(3 * rounds, few=lambda: start(10**4), many=lambda: start(10**8))
    figures = f"a state {state(10_000) / state(1):.2f}×, working out a window {seconds['many'] / seconds['few']:.2f}×"
    yield "10⁸ blocks against 10⁴", figures


def rows(rounds):
    for measure in classes, remote_photos, resuming, resizing, reading, scale:
        with tempfile.TemporaryDirectory(dir=corpus.DATA) as folder:
            yield from measure(rounds, folder)


if __name__ == "__main__":
    run_table("blocks", __doc__, rows)
