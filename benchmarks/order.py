"""What exactness costs, and how well the shuffle mixes."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import islice

import numpy as np
import psutil

from tests.support.many_ranks import Ranks
from webloader import MultiWebLoader, WebLoader

from . import corpus
from .contenders import BATCH, webloader_for
from .measure import in_turns, rate, ratios, run_table

BUFFER, MIXED_BATCH = 1000, 256


def first_batch(urls, state=None, steps=1, **options):
    started = time.perf_counter()
    with webloader_for("small", urls, **options) as loader:
        if state:
            loader.load_state_dict(state)
        assert len(list(islice(loader, steps))) == steps
        return time.perf_counter() - started


def resume_ratio(rounds, suffix):
    """On 128 shards of 8,192 samples: the corpus, listed eight times."""
    urls = corpus.shards("small", suffix) * 8
    with webloader_for("small", urls, decode=False, multi_pipe=None) as loader:
        steps = 8 * corpus.SAMPLES["small"] // BATCH["small"] * 9 // 10
        assert sum(1 for _ in islice(loader, steps)) == steps
        state = loader.state_dict()
    seconds = in_turns(rounds, fresh=lambda: first_batch(urls), resumed=lambda: first_batch(urls, state))
    return f"{seconds['resumed'] / seconds['fresh']:.2f}× ({seconds['resumed']:.2f} s)"


def many_shards(rounds):
    names = [f"/data/train-{n:06d}.tar" for n in range(100_000)]

    def build(urls):
        started = time.perf_counter()
        MultiWebLoader(urls)
        return time.perf_counter() - started

    seconds = in_turns(rounds, listed=lambda: build(names), pattern=lambda: build("/data/train-{000000..099999}.tar"))
    loader = WebLoader(corpus.shards("small") * 6250, fields="cls", shuffle=BUFFER, batch_size=256)
    assert len(list(islice(loader, 50))) == 50
    yield "building a loader on 100,000 names", f"{max(seconds.values()):.2f} s"
    yield "state in mid-epoch with 100,000 shards", f"{len(json.dumps(loader.state_dict())) / 1000:.1f} KB"


def agreement_job():
    """One of two ranks. Speed drifts by more than the cost, so the CPU time of the exchange is also taken directly."""
    import torch.distributed as dist

    from webloader.ranks.agreement import Agreement

    spent = [0.0]

    def timed(method):
        def wrapper(*arguments):
            started = time.thread_time()
            result = method(*arguments)
            spent[0] += time.thread_time() - started
            return result

        return wrapper

    for name in "_ballot", "_add", "_read", "tell":
        setattr(Agreement, name, timed(getattr(Agreement, name)))
    dist.init_process_group("gloo")
    shards = corpus.shards("small", ".tgz")[:8]
    loaders = {
        uneven: webloader_for("small", shards, uneven=uneven, processes=1) for uneven in ("allow", "pad", "drop")
    }
    seconds, shares = {name: [] for name in loaders}, {name: [] for name in loaders}
    for _ in range(int(os.environ["ROUNDS"]) + 1):
        for name, loader in loaders.items():
            dist.barrier()
            started, spent[0] = time.perf_counter(), 0.0
            rate(loader)
            dist.barrier()
            seconds[name].append(time.perf_counter() - started)
            shares[name].append(spent[0] / seconds[name][-1])
    if dist.get_rank() == 0:
        print(json.dumps({name: [statistics.median(each[name][1:]) for each in (seconds, shares)] for name in loaders}))
    dist.destroy_process_group()


def agreement(rounds):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    command = [*launch, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "-m", "benchmarks.order"]
    found = json.loads(subprocess.check_output(command, env=os.environ | {"ROUNDS": str(2 * rounds)}))
    for uneven in "pad", "drop":
        (seconds, share), (alone, _) = found[uneven], found["allow"]
        figures = f"epoch {seconds / alone - 1:+.1%}; the exchange's CPU time is {share:.1%} of it"
        yield f'agreement of two ranks on small, `"{uneven}"` against `"allow"`', figures


def streams(rounds):
    urls = corpus.shards("small")
    with webloader_for("small", urls) as one, webloader_for("small", urls, streams=8) as eight:
        rate(one), rate(eight)
        _, found = ratios(rounds, lambda: rate(one), eight=lambda: rate(eight))
    yield "eight streams on one rank, against one, on small", f"{found['eight']:.0%} of the rate"

    def halfway(rank, world_size):
        with webloader_for(
            "small", urls, decode=False, multi_pipe=None, rank=rank, world_size=world_size, uneven="allow"
        ) as loader:
            assert sum(1 for _ in islice(loader, 32)) == 32
            return loader.state_dict()

    states = [halfway(rank, 8) for rank in range(8)]
    resumed = partial(first_batch, urls, states, rank=0, uneven="allow")
    seconds, found = ratios(rounds, lambda: resumed(1, world_size=8), fewer=lambda: resumed(4, world_size=2))
    yield (
        "a batch of each of its streams after eight resume on 2 ranks, against on 8",
        f"{found['fewer']:.2f}× for four streams ({seconds:.2f} s for one)",
    )


def a_thousand_ranks(rounds):
    """Threads stand for the ranks. The store has a process of its own, so that its CPU time can be told."""
    from torch.distributed import TCPStore

    code = "import torch; print((s := torch.distributed.TCPStore('127.0.0.1', 0, None, True)).port); input()"
    with subprocess.Popen([sys.executable, "-uc", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        port, store = int(server.stdout.readline()), psutil.Process(server.pid)
        ranks = Ranks([TCPStore("127.0.0.1", port) for _ in range(4)], 1024)
        ranks.meet()
        for which, steps in ("the first step", 1), ("a later step", rounds):
            before = sum(store.cpu_times()[:2])
            requests = max(ranks.step(late=1) for _ in range(steps))
            seconds = (sum(store.cpu_times()[:2]) - before) / steps
            yield (
                f'{which} of 1,024 ranks under `"drop"`, one of them a second late',
                f"at most {requests} requests a rank; {seconds:.2f} s of the store's CPU",
            )
        ranks.leave()
        server.communicate(b"\n")


def mixing(per_class):
    """Distinct classes in a batch, on 128 shards of 1,000 samples that are sorted by class."""
    import torch
    import webdataset as wds

    def distinct(batches):
        return f"{statistics.mean(len(set(batch)) for batch in batches if len(batch) == MIXED_BATCH):.1f}"

    classes = np.arange(128_000) // per_class
    with tempfile.TemporaryDirectory() as folder:
        shards = [f"{folder}/{n:02d}.tar" for n in range(128)]
        for path, keys in zip(shards, np.split(np.arange(len(classes)), 128), strict=True):
            corpus.write_shard(path, ((key, {"cls": b"%d" % classes[key]}) for key in keys))
        for buffer in BUFFER, 10 * BUFFER:
            ours = WebLoader(shards, fields="cls", shuffle=buffer, batch_size=MIXED_BATCH)
            dataset = wds.WebDataset(shards, shardshuffle=128).shuffle(buffer, initial=buffer).to_tuple("cls")
            theirs = torch.utils.data.DataLoader(dataset.batched(MIXED_BATCH), batch_size=None, num_workers=2)
            every = WebLoader(shards, fields="cls", shuffle="all", batch_size=MIXED_BATCH, cache_dir=folder)
            perfect = np.random.default_rng(0).permutation(classes).reshape(-1, MIXED_BATCH)
            counts = [*(distinct(b for (b,) in loader) for loader in (ours, theirs, every)), distinct(perfect)]
            figures = '{}; webdataset {}; `"all"` {}; a perfect shuffle {}'.format(*counts)
            yield (
                f"classes in a batch of {MIXED_BATCH}: {per_class:,} samples a class, buffer of {buffer:,}",
                figures,
            )


def rows(rounds):
    for suffix in ".tar", ".tgz":
        yield (
            f"first batch after resuming at 90%, against a fresh start, `{suffix}`",
            resume_ratio(rounds, suffix),
        )
    yield from many_shards(rounds)
    yield from agreement(rounds)
    yield from streams(rounds)
    yield from a_thousand_ranks(rounds)
    yield from mixing(1280)  # as in ImageNet
    yield from mixing(128)


if __name__ == "__main__":
    if "TORCHELASTIC_RUN_ID" in os.environ:
        agreement_job()
    else:
        run_table("order", __doc__, rows)
