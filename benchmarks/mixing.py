"""What mixing, joining, buckets, budgets and packing cost."""

import tempfile
import time
from contextlib import ExitStack
from itertools import islice

import numpy as np

from tests.support.helpers import workers
from webloader import Buckets, Budget, MultiWebLoader, Pack, Source, WebLoader

from . import corpus
from .contenders import WORKERS, webloader_for
from .measure import rate, ratios, run_table


def against(rounds, base, other):
    with base, other:
        rate(base), rate(other)
        samples, found = ratios(rounds, lambda: rate(base), other=lambda: rate(other))
    return samples, found["other"]


def mixes(rounds):
    for workload in "photos", "small":
        shards = corpus.shards(workload)[:10]
        sources = {str(n): shard for n, shard in enumerate(shards)}
        _, ratio = against(rounds, webloader_for(workload, shards), webloader_for(workload, sources))
        yield f"a mix of ten sources, against one, on {workload}", f"{ratio:.0%} of the rate"


def buckets(rounds):
    shards = corpus.shards("photos")
    by_aspect = Buckets(lambda sample: round(np.divide(*sample.shape("jpg")), 1))
    _, ratio = against(rounds, webloader_for("photos", shards), webloader_for("photos", shards, batching=by_aspect))
    yield "photos in buckets by aspect, against plain batches", f"{ratio:.0%} of the rate"


def microseconds(loader, steps):
    """CPU time a step, after the first."""
    batches = iter(loader)
    next(batches)
    started = time.process_time()
    assert sum(1 for _ in islice(batches, steps)) == steps
    return (time.process_time() - started) / steps * 1e6


def at_scale(rounds, folder):
    sizes = {"web": 40_009, "books": 9_001, "code": 5_003, "maths": 997}
    for name, size in sizes.items():
        corpus.write_shard(f"{folder}/{name}.tar", ((n, {"cls": b"%d" % n}) for n in range(size)))
    options = {"fields": "cls", "epochs": None, "cache_dir": folder}

    def mix(world_size):
        sources = {name: Source(f"{folder}/{name}.tar", weight=size * 1001 + 7) for name, size in sizes.items()}
        loader = WebLoader(sources, shuffle="all", batch_size=256, rank=0, world_size=world_size, **options)
        return microseconds(loader, 200)

    def buckets(count):
        by_label = Buckets(lambda sample: sample["cls"] % count)
        return microseconds(
            WebLoader(f"{folder}/web.tar", shuffle=1000, batch_size=2, batching=by_label, **options), 9999
        )

    one, found = ratios(rounds, lambda: mix(1), many=lambda: mix(1024))
    yield (
        'a step of a mix by dataset sizes with `"all"`, on 1,024 ranks against one',
        f"{found['many']:.1f}× {one:,.0f} µs",
    )
    ten, found = ratios(rounds, lambda: buckets(10), many=lambda: buckets(10_000))
    yield "a batch of two from 10,000 buckets, against ten", f"{found['many']:.1f}× {ten:,.0f} µs"


def budget(folder):
    """Seconds as in read speech: log-normal around 6, from 0.5 to 35."""
    seconds = np.random.default_rng(0).lognormal(np.log(6), 0.7, 30_000).clip(0.5, 35)
    corpus.write_shard(f"{folder}/speech.tar", ((n, {"json": b"%.2f" % length}) for n, length in enumerate(seconds)))
    loader = WebLoader(f"{folder}/speech.tar", fields="json", shuffle=10_000, batching=Budget(600, lambda s: s["json"]))
    used, padded = np.sum([(batch.sum(), len(batch) * batch.max()) for (batch,) in loader], 0)
    yield "padding in budgets of 600 s of speech, with a window of 10,000", f"{1 - used / padded:.1%}"


def packing(rounds):
    shards = corpus.shards("tokens")
    packed = MultiWebLoader(
        shards, fields="npy", shuffle=1000, batch_size=64, batching=Pack(2048, 0), processes=WORKERS
    )
    samples, ratio = against(rounds, webloader_for("tokens", shards), packed)
    figures = f"{samples * ratio * 2048 / 1e6:.0f} million tokens/s, {ratio:.0%} of the tokens workload's"
    yield "`Pack` on tokens, into batches of 64 × 2,048", figures


def joined_table(rounds, folder):
    import pyarrow.parquet

    keys = [f"{n:07d}" for n in range(1_000_000)]
    table = pyarrow.table({"key": keys, "caption": [f"a caption of some length for picture {key}" for key in keys]})
    pyarrow.parquet.write_table(table, f"{folder}/captions.parquet")
    shards, sizes = corpus.shards("small")[:2], []

    def start(loader):
        started = time.perf_counter()
        next(batches := iter(loader))
        seconds = time.perf_counter() - started
        sum(1 for _ in batches)
        return seconds

    with ExitStack() as stack:
        loaders = []
        for urls, field in (shards, "__key__"), (Source(shards, join=f"{folder}/captions.parquet"), "caption"):
            others = set(workers())
            loaders.append(stack.enter_context(webloader_for("small", urls, fields=["png", field], multi_pipe=None)))
            start(loaders[-1])
            _, *decoders = (child for child in workers() if child not in others)
            sizes.append(
                max(
                    sum(part.private_dirty for part in child.memory_maps() if "memfd" not in part.path)
                    for child in decoders
                )
            )
        plain, found = ratios(2 * rounds, lambda: start(loaders[0]), joined=lambda: start(loaders[1]))
    memory, delay = (sizes[1] - sizes[0]) / 1e6, plain * (found["joined"] - 1) * 1000
    figures = f"a worker's memory {memory:+.1f} MB; a later epoch's first batch {delay:+.0f} ms"
    yield "a joined table of a million rows, on small", figures


def rows(rounds):
    yield from mixes(rounds)
    yield from buckets(rounds)
    yield from packing(rounds)
    with tempfile.TemporaryDirectory() as folder:
        yield from at_scale(rounds, folder)
        yield from budget(folder)
        yield from joined_table(rounds, folder)


if __name__ == "__main__":
    run_table("mixing", __doc__, rows)
