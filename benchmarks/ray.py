"""Workers on Ray: a cluster of two nodes on this machine, of which the trainer's has no core for them."""

import io
import logging
import os
import subprocess
import sys
import time
from itertools import islice

import numpy as np
import psutil

from tests.isolated import NO_NAMESPACE, can_isolate, check_isolated, isolated

from . import corpus
from .contenders import BATCH, WORKERS, webloader_for
from .measure import rate, ratios, run_table


def trainers_cpu(loader, other_node):
    """Seconds for an epoch, in all processes but those of the other node."""

    def now():
        elsewhere = {other_node, *other_node.children(recursive=True)}
        here = {psutil.Process(), *psutil.Process().children(recursive=True)} - elsewhere
        return {process: sum(process.cpu_times()[:2]) for process in here}

    before = now()
    rate(loader)
    return sum(seconds - before.get(process, 0) for process, seconds in now().items())


def offloading(rounds, other_node):
    from webloader.ray import Workers

    shards = corpus.shards("photos")
    with (
        webloader_for("photos", shards) as local,
        webloader_for("photos", shards, processes=Workers(WORKERS)) as remote,
    ):
        rate(local), rate(remote)
        base, found = ratios(
            rounds, lambda: trainers_cpu(local, other_node), ray=lambda: trainers_cpu(remote, other_node)
        )
    each = base * found["ray"] / corpus.SAMPLES["photos"] * BATCH["photos"] * 1000
    yield (
        "CPU time on the trainer's node, for photos",
        f"{found['ray']:.0%} of that with local workers; {each:.0f} ms a batch",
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
        from torchvision.transforms import v2

        image = v2.RandomResizedCrop(224)(Image.open(io.BytesIO(row["jpg"])).convert("RGB"))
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
