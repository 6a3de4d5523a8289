"""Runs that releases stopped halfway, chosen so that each depends on something that a later release does otherwise.

Run with the arguments `N FILE` and release N on the path, it records that release's runs. It goes on from the states of
the release before, if the file has any.
"""

import json
import logging
import lzma
import os
import sys
import tempfile
import warnings
from itertools import islice
from pathlib import Path

from helpers import tar_bytes

import webloader


def write_shards():
    def members(numbers, lacking=()):
        for n in numbers:
            yield f"{n:05d}.cls", b"%d" % n
            if n not in lacking:
                yield f"{n:05d}.0.txt", b"x"

    for folder in "sound", "unended", "lacking":
        Path(folder).mkdir()
        for shard in range(7):
            numbers = range(100 * shard, 100 * shard + 14 + 5 * shard)
            data = tar_bytes(members(numbers, numbers[4::9] if folder == "lacking" else ()))
            Path(folder, f"{shard}.tar").write_bytes(data[: 2048 * len(numbers)] if folder == "unended" else data)


def mix(first, second):
    """A finite mix took weights up to the third release."""
    weights = [{"weight": first}, {"weight": second}] if __name__ == "__main__" else [{}, {}]
    parts = "sound/{0..3}.tar", "sound/{4..6}.tar"
    return {name: webloader.Source(part, **own) for name, part, own in zip("ab", parts, weights, strict=True)}


def dealt(**options):
    return {"urls": "sound", "shuffle": webloader.Blocks(40, 9999), "streams": "ranks", "uneven": "allow"} | options


def rare():
    """So little memory that short buckets come all through the epoch."""
    return {"batching": webloader.Buckets(lambda s: s["cls"] % 7), "max_memory": 1 << 15, "shuffle": 0}


def fitted():
    options = {"map": lambda s: {"ids": [1] * (1 + s["cls"] % 5), "cls": s["cls"]}, "fields": None, "batch_size": 2}
    return options | {"batching": webloader.Fit(8, buffer=30)}


# By name: the release, the number of ranks, and the arguments.
RUNS = {
    "left-over shards": (1, 4, lambda: {"urls": "sound"}),
    "left-over shards in two passes": (1, 4, lambda: {"urls": "sound", "epochs": 2, "shuffle": 0}),
    "no end marks": (1, 1, lambda: {"urls": "unended", "errors": "skip"}),
    "no end marks on ranks": (1, 4, lambda: {"urls": "unended", "errors": "skip"}),
    "a wildcard": (2, 1, lambda: {"urls": "lacking", "fields": "*.txt cls", "errors": "skip"}),
    "a wildcard on ranks": (2, 2, lambda: {"urls": "lacking", "fields": "*.txt cls", "errors": "skip", "shuffle": 0}),
    "odd weights": (2, 2, lambda: {"urls": mix(0.123456789, 0.3141592653)}),
    "short buckets": (2, 3, lambda: {"urls": "sound", "streams": 1, "uneven": "drop", **rare()}),
    "dealt buckets": (3, 3, lambda: dealt(batching=webloader.Buckets(lambda s: s["cls"] % 5))),
    "dealt fit in a mix": (3, 3, lambda: dealt(urls=mix(1, 1), **fitted())),
    "dealt items": (3, 3, lambda: dealt(urls=webloader.Source("sound", expand=lambda s: [{}] * (s["cls"] % 3)))),
}


def advance(name, world_size, states, steps):
    """The labels of so many steps on each rank, and the states after them."""
    labels, after = [], []
    for rank in range(world_size):
        options = {"fields": "cls", "batch_size": 4, "shuffle": 30, "seed": 5, "uneven": "allow"} | RUNS[name][2]()
        if options["uneven"] == "drop":  # without a process group, only an endless run may drop
            options |= {"epochs": None}
        loader = webloader.WebLoader(**options, rank=rank, world_size=world_size)
        if states:
            loader.load_state_dict(states)
            loader.set_epoch(0)
        for batch in islice(loader, steps):
            found = batch["cls"] if isinstance(batch, dict) else batch[-1]
            labels += [int(label) for label in found[: len(found) - getattr(loader, "padding", 0)]]
        after.append(loader.state_dict())
    return labels, after


def record(release, earlier):
    """Each point has the labels that have come, and the states."""
    points = {name: list(own) for name, own in earlier.items()}
    for name, (first, world_size, _) in RUNS.items():
        if first == release:
            runs = (advance(name, world_size, None, steps) for steps in (1, 2, 3, 5, 8, 11, 12))
            points[name] = [{"seen": seen, "states": states} for seen, states in runs]
        for point in earlier.get(name, [])[1:5:3]:
            seen, states = advance(name, world_size, point["states"], 1)
            points[name].append({"seen": point["seen"] + seen, "states": states})
    return points


if __name__ == "__main__":
    logging.disable()
    warnings.simplefilter("ignore")
    target = Path(sys.argv[2]).absolute()
    earlier = json.loads(lzma.decompress(target.read_bytes())) if target.exists() else {}
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["XDG_CACHE_HOME"] = folder
        write_shards()
        target.write_bytes(lzma.compress(json.dumps(record(int(sys.argv[1]), earlier)).encode()))
