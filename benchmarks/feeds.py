"""The front ends for data that is not in shards."""

import time
from functools import partial
from itertools import islice

import numpy as np
import torch

from webloader import AsyncDataLoader, DistributedDataLoader, batched_recycle, to_tensor_generator

from .measure import in_turns, rate, run_table


def slow_job(index):
    time.sleep(0.5)
    return [torch.ones(256, 256), index]


def waiting(workers, batch_size, chunk_size):
    """Seconds spent in next() over steps 4 to 10, with jobs of 0.5 s and a consumer that takes 1 s a step."""
    waits = []

    def source(size):
        return [partial(slow_job, n) for n in range(size)]

    with AsyncDataLoader(source, batch_size, chunk_size=chunk_size, num_workers=workers) as loader:
        for _ in range(10):
            started = time.perf_counter()
            next(loader)
            waits.append(time.perf_counter() - started)
            time.sleep(1)
    return sum(waits[3:])


def rows(rounds):
    data = np.random.default_rng(0).integers(256, size=(51_200, 32, 32, 3), dtype=np.uint8)

    def timed(make):
        return lambda: rate([batch] for batch in make())

    rates = in_turns(
        3 * rounds,
        recycled=timed(lambda: islice(to_tensor_generator(batched_recycle(data, 128)), len(data) // 128)),
        shuffled=timed(lambda: torch.utils.data.DataLoader(data, 128, shuffle=True)),
        blocks=timed(lambda: DistributedDataLoader(data, 0, 1, 128)),
        ordered=timed(lambda: torch.utils.data.DataLoader(data, 128)),
    )
    for label, ours, theirs in (
        ("`to_tensor_generator` over `batched_recycle`", "recycled", "shuffled"),
        ("`DistributedDataLoader`", "blocks", "ordered"),
    ):
        yield f"{label}, against torch's DataLoader", f"{rates[ours] / rates[theirs]:.1f}×"
    for setting in (0, 3, None), (2, 3, None), (4, 3, 1), (4, 3, 3), (4, 6, 1), (4, 6, 3):
        label = "`AsyncDataLoader` waits: {} workers, batches of {}, chunks of {}".format(
            *setting[:2], setting[2] or "default size"
        )
        yield label, f"{waiting(*setting) * 1000:,.1f} ms"


if __name__ == "__main__":
    run_table("feeds", __doc__, rows)
