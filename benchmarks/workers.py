"""What a worker costs to start and to keep, where it needs torchvision."""

import logging
import time
from itertools import islice

from tests.support.helpers import own_processes, workers

from . import corpus
from .contenders import webloader_for
from .measure import in_turns, run_table


def endless(workload, processes, batch_size):
    return webloader_for(workload, corpus.shards("photos"), processes=processes, epochs=None, batch_size=batch_size)


def starting(processes):
    """CPU seconds until the workers have made 16 batches of two samples, and all are idle."""
    with endless("recipe", processes, 2) as loader:
        batches = iter(loader)
        list(islice(batches, 16))
        time.sleep(1)
        return sum(sum(process.cpu_times()[:2]) for process in own_processes())


def memory_in_use(processes):
    """Without the batches in flight, which lie in shared memory."""
    with webloader_for("recipe", corpus.shards("photos")[:8], processes=processes) as loader:
        batches = iter(loader)
        sum(1 for _ in islice(batches, 24))
        maps = (part for process in own_processes() for part in process.memory_maps())
        return sum(part.pss for part in maps if "memfd" not in part.path)


def replacing(workload):
    """Seconds from the death of the only worker until its successor has answered."""
    with endless(workload, 1, 8) as loader:
        batches = iter(loader)
        list(islice(batches, 8))
        started = time.perf_counter()
        workers()[1].kill()
        while not loader.stats().restarts:
            next(batches)
        next(batches)
        return time.perf_counter() - started


def rows(rounds):
    logging.getLogger("webloader").setLevel(logging.ERROR)
    sizes = in_turns(1, one=lambda: memory_in_use(1), eight=lambda: memory_in_use(8))
    yield "memory of each further worker, on recipe", f"{(sizes['eight'] - sizes['one']) / 7e6:.0f} MB"
    cpu = in_turns(rounds, one=lambda: starting(1), eight=lambda: starting(8))
    yield (
        "CPU time to start eight workers on recipe, against one",
        f"{cpu['eight'] / cpu['one']:.2f}× {cpu['one']:.1f} s",
    )
    seconds = in_turns(rounds, recipe=lambda: replacing("recipe"), photos=lambda: replacing("photos"))
    yield "a replaced worker's first batch of 8", "{recipe:.2f} s on recipe, {photos:.2f} s on photos".format(**seconds)


if __name__ == "__main__":
    run_table("workers", __doc__, rows)
