"""The order of the second release, over every combination of its choices and up to every constant that decides it.

Run with a file name, it records the streams and states. No codec writes the shards, so they never change.
"""

import hashlib
import itertools
import json
import logging
import lzma
import os
import random
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np

from webloader import Buckets, Budget, Pack, Source, WebLoader

EPOCH = 2
COUNTS = {"a": [31, 0, 44, 9, 27], "b": [25, 38], "wide": [40] * 70, "long": [35_000, 35_000]}


def member(name, data):
    """A USTAR member. tarfile would take seconds over the long shards."""
    header = name.encode().ljust(124, b"\0") + b"%011o\0" % len(data) + bytes(12) + b" " * 8 + b"0" + bytes(100)
    header = (header + b"ustar\x0000").ljust(512, b"\0")
    return header[:148] + b"%06o\0 " % sum(header) + header[156:] + data + bytes(-len(data) % 512)


def write_shards():
    numbers = itertools.count()
    for name, counts in COUNTS.items():
        Path(name).mkdir()
        for shard, count in enumerate(counts):
            members = [member(f"{n:06d}.cls", b"%d" % n) for n in itertools.islice(numbers, count)]
            Path(name, f"{shard:02d}.tar").write_bytes(b"".join(members) + bytes(1024))
    documents = [member(f"{n:06d}.cls", b"%d" % n + b" " * (n % 5 * 9000)) for n in range(400)]
    Path("heavy.tar").write_bytes(b"".join(documents) + bytes(1024))


def noisy(n):
    return n + random.random()


def tokens(n):
    return [n] * (n % 7) + [random.randrange(99)]


def picky(sample):
    return sample if sample["cls"] % 13 and not 40 <= sample["cls"] < 60 else 1 / 0


def thinned(samples):
    return (sample for sample in samples for _ in range(random.choice([0, 1, 1, 2])))


def length(sample):
    return 1 + sample["cls"] * 7 % 11


PACKED = {"batching": Pack(16, 0), "transforms": tokens, "batch_size": 3}
CHOICES = [
    {"stored": {"shuffle": 0}, "window": {"shuffle": 30}, "all": {"shuffle": "all"}},
    {"alone": {}, "mixed": {"urls": {"a": Source("a", weight=3), "b": Source("b", weight=2)}}},
    {
        "fixed": {"batch_size": 5, "batch_transforms": noisy},
        "unbatched": {},
        "buckets": {"batch_size": 5, "batching": Buckets(lambda sample: sample["cls"] % 4)},
        "budget": {"batching": Budget(40, length)},
        "pack": PACKED,
    },
    {"raise": {}, "skip": {"errors": "skip", "map": picky}, "replace": {"errors": "replace", "map": picky}},
    {"direct": {}, "pipeline": {"pipeline": thinned}},
    {"whole": {}, "select": {"select": lambda sample: sample["cls"] % 5}},
]
RANKS = {
    "one rank": {},
    "padded streams": {"streams": 3},
    "dropping streams": {"streams": 2, "uneven": "drop"},
    "a shared stream": {"streams": 3, "rank": 1, "world_size": 2, "epochs": 2, "uneven": "allow"},
}


def grid():
    """Every combination of CHOICES. The ways of RANKS are spread over them by a hash."""
    for combination in itertools.product(*(choice.items() for choice in CHOICES)):
        name = ", ".join(label for label, _ in combination)
        ranks = list(RANKS)[hashlib.sha1(name.encode()).digest()[0] % len(RANKS)]
        options = {"urls": "a", "transforms": noisy}
        for _, part in combination:
            options |= part
        yield f"{name}, {ranks}", options | RANKS[ranks]


def rare(every):
    return Buckets(lambda sample: sample["cls"] % every == 0)


def mostly_bad(sample):
    return 1 / (sample["cls"] % 1500 < 3)


LONG = {"urls": "long"}
BUDGET = {"batching": Budget(300, length), "batches": 60}
LARGE = {
    "the fewest open shards": {"urls": "wide", "shuffle": 100, "batch_size": 50},
    "the most open shards": {"urls": "wide", "shuffle": 2000, "batch_size": 50},
    "the longest run": LONG | {"shuffle": 1000, "batch_size": 50, "batches": 40},
    "a window that memory closes": {"urls": "wide", "shuffle": 2000, "batch_size": 50, "max_memory": 1 << 18},
    "a permutation of few": {"urls": "b/00.tar", "shuffle": "all", "batch_size": 5, "epochs": 3},
    "a permutation of many": LONG | {"shuffle": "all", "batch_size": 500, "batches": 40},
    "an endless mix": CHOICES[1]["mixed"] | {"shuffle": 30, "batch_size": 5, "epochs": None, "batches": 90},
    "a subset": {"urls": Source("wide", subset=(0.2, 0.7)), "batch_size": 50},
    "the shortest wait": LONG | {"batching": rare(5000), "batch_size": 50, "batches": 360},
    "a wait of 128 batches": LONG | {"batching": rare(5000), "batch_size": 150, "batches": 150},
    "the longest wait": LONG | {"batching": rare(5000), "batch_size": 600},
    "a wait of 16 batches": LONG | {"batching": rare(5000), "batch_size": 4100, "epochs": 2, "batches": 20},
    "buckets that memory closes": {"urls": "wide", "batching": rare(50), "batch_size": 40, "max_memory": 1 << 17},
    "a budget in stored order": LONG | BUDGET,
    "a budget in a permutation": LONG | BUDGET | {"shuffle": "all"},
    "a budget in a large window": LONG | BUDGET | {"shuffle": 70_000},
    "many short documents": {"urls": "wide"} | PACKED | {"batch_size": 20},
    "few long documents": {"urls": "heavy.tar"} | PACKED,
    "many errors in a task": LONG
    | {"select": mostly_bad, "errors": "skip", "max_errors": None, "batch_size": 4, "batches": 3, "transforms": noisy},
    "batches with no good row": {
        "urls": "wide",
        "map": lambda sample: sample if sample["cls"] < 300 else 1 / 0,
        "errors": "replace",
        "max_errors": 1000,
        "batch_size": 7,
        "batches": 40,
    },
}
CASES = dict(grid()) | LARGE


def has_lost_its_weights(case):
    """A finite mix takes none now, so only its state still gives the release's order."""
    return isinstance(CASES[case]["urls"], dict) and CASES[case].get("epochs", 1) is not None


def loader_for(case, make=WebLoader, **more):
    options = {"fields": "cls", "seed": 5, "uneven": "pad", "rewind": True} | CASES[case] | more
    if has_lost_its_weights(case):
        options["urls"] = {name: source.urls for name, source in options["urls"].items()}
    loader = make(**options)
    loader.set_epoch(EPOCH)
    return loader


def steps(loader):
    """A digest of each step: its batch, its padding and its origins."""
    for batch in loader:
        arrays = [(array.dtype.str, array.shape, array.tobytes()) for array in map(np.asarray, batch)]
        yield hashlib.sha256(repr((arrays, loader.padding, loader.origins)).encode()).digest()


def digest(steps):
    return hashlib.sha256(b"".join(steps)).hexdigest()[:16]


def record(case):
    loader, taken, states = loader_for(case), [], []
    for step in steps(loader):
        taken.append(step)
        states.append(loader.state_dict())
    loader.load_state_dict(state := states[len(states) // 3])
    loader.set_epoch(EPOCH)
    return {"whole": digest(taken), "state": state, "rest": digest(steps(loader))}


if __name__ == "__main__":
    logging.disable()
    warnings.simplefilter("ignore")
    target = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as folder, lzma.open(target, "xt") as file:
        os.chdir(folder)
        os.environ["XDG_CACHE_HOME"] = folder
        write_shards()
        from released import surface

        json.dump({"surface": sorted(surface()), "streams": {case: record(case) for case in CASES}}, file)
