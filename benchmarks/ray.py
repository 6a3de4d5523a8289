"""Workers on Ray: a cluster of two nodes on this machine, of which the trainer's has no core for them."""

import io
import logging
import os
import random
import subprocess
import sys
import time
from itertools import islice

import numpy as np
import psutil

from tests.support.helpers import own_processes
from tests.support.isolated import NO_NAMESPACE, can_isolate, check_isolated, isolated

from . import corpus
from .contenders import BATCH, WORKERS, webloader_for
from .measure import rate, ratios, run_table


def trainers_cpu(loader, other_node):
    """Seconds for an epoch in this process, in its reader and workers, and in Ray's processes but the other node's."""

    def now():
        elsewhere = {other_node, *other_node.children(recursive=True)}
        here = {psutil.Process(), *psutil.Process().children(recursive=True)} - elsewhere
        return {process: sum(process.cpu_times()[:2]) for process in here}

    before = now()
    rate(loader)
    spent = {process: seconds - before.get(process, 0) for process, seconds in now().items()}
    loop, ours = spent[psutil.Process()], sum(spent.get(process, 0) for process in own_processes())
    return np.array([loop, ours, sum(spent.values()) - loop - ours])


def offloading(rounds, other_node):
    from webloader.ray import Workers

    shards = corpus.shards("photos")
    with (
        webloader_for("photos", shards) as local,
        webloader_for("photos", shards, processes=Workers(WORKERS)) as remote,
    ):
        rate(local), rate(remote)
        here, there = np.median([[trainers_cpu(own, other_node) for own in (local, remote)] for _ in range(rounds)], 0)
    each = there / corpus.SAMPLES["photos"] * BATCH["photos"] * 1000
    parts = "for a batch, {:.0f} ms in the training process, {:.0f} in the reader and {:.0f} in Ray's".format(*each)
    yield (
        "CPU time on the trainer's node, for photos",
        f"{there.sum() / here[:2].sum():.0%} of that with local workers: {parts}",
    )


def scaling():
    from webloader.ray import Workers

    def sleeping(count):
        options = {"fields": "cls", "batch_size": 10, "epochs": None, "transforms": lambda n: time.sleep(0.02) or n}
        with webloader_for(
            "small", corpus.shards("small"), processes=Workers(count, num_cpus=0.1), **options
        ) as loader:
            rate(islice(batches := iter(loader), 6 * count))
            return rate(islice(batches, 30 * count))

    _, found = ratios(1, lambda: sleeping(1), many=lambda: sleeping(16))
    yield "16 actors against one, with a transform that sleeps", f"{found['many'] / 16:.0%} of linear"


def against_ray_data(rounds):
    import ray.data

    from webloader.ray import Workers

    def decode(row):
        from PIL import Image

        image, area, ratio = (
            Image.open(io.BytesIO(row["jpg"])),
            random.uniform(0.08, 1),
            (4 / 3) ** random.uniform(-1, 1),
        )
        width, height = (
            min(side, (image.width * image.height * area * r) ** 0.5)
            for side, r in zip(image.size, (ratio, 1 / ratio), strict=True)
        )
        left, top = random.uniform(0, image.width - width), random.uniform(0, image.height - height)
        image = (
            image.convert("RGB")
            .crop((left, top, left + width, top + height))
            .resize((224, 224), Image.Resampling.BILINEAR)
        )
        return {"image": np.asarray(image), "label": int(row["cls"])}

    def theirs():
        dataset = ray.data.read_webdataset(shards, decoder=None, shuffle="files").map(decode)
        return rate((batch["image"], batch["label"]) for batch in dataset.iter_batches(batch_size=BATCH["photos"]))

    ray.data.DataContext.get_current().enable_progress_bars = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    shards = corpus.shards("photos")
    with webloader_for(
        "photos", shards, processes=Workers(WORKERS, num_cpus=0)
    ) as ours:  # they take turns at the cores
        rate(ours), theirs()
        base, found = ratios(rounds, theirs, ours=lambda: rate(ours))
    yield "photos, against Ray Data's `read_webdataset`", f"{base * found['ours']:,.0f} samples/s, {found['ours']:.2f}×"


def rows(rounds):
    import ray
    from ray.cluster_utils import Cluster

    check_isolated()
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False})
    try:
        raylet = cluster.add_node(num_cpus=WORKERS, object_store_memory=2 << 30).all_processes["raylet"][0]
        ray.init(cluster.address, logging_level=logging.ERROR)
        yield from offloading(rounds, psutil.Process(raylet.process.pid))
        yield from scaling()
        yield from against_ray_data(rounds)
    finally:
        ray.shutdown()
        cluster.shutdown()


if __name__ == "__main__":
    if "RAY_TMPDIR" in os.environ:
        run_table("ray", __doc__, rows)
    else:
        sys.exit(subprocess.call(isolated(sys.executable, *sys.orig_argv[1:])) if can_isolate() else NO_NAMESPACE)
