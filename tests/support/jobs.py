"""Random jobs for the property tests: their data, what they must deliver, and ranks that run them."""

import hashlib
import itertools
import json
import logging
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numpy as np
from helpers import described, document, make_manifest, make_shards, write_rows
from hypothesis import strategies as st

from webloader import Blocks, Buckets, Budget, Fit, Pack, Source, WebLoader
from webloader.ranks import agreement

SIZES = {"a": [23, 0, 31, 9, 17], "b": [25, 20]}
NUMBERS = {"a": range(80), "b": range(1000, 1045)}
WEIGHTS = {"a": 2, "b": 1}
SUBSET = 0.1, 1
EXCLUDED = [1, 2, 3, 4, 6, 8, 9, 31, 79, 1004, 1044]
ROW_SUFFIXES = ".parquet", ".jsonl", ".jsonl.gz"
BLOCKS = Blocks(11, 12_000)  # of four samples

BATCHING = {
    "fixed": {"fields": "cls txt?", "batch_size": 4},
    "unbatched": {"fields": "cls txt?"},
    "buckets": {"fields": "cls txt?", "batch_size": 4, "batching": Buckets(lambda s: s["cls"] % 3)},
    "budget": {"fields": "cls txt?", "batch_size": 6, "batching": Budget(30, lambda s: s["json"]["length"])},
    "pack": {"fields": "npy", "batch_size": 25, "batching": Pack(1)},
    "fit": {
        "fields": "cls txt?",
        "batch_size": 2,
        "batching": Fit(20, lambda item: len(document(item[0][0])), buffer=9),
    },
}

PLAIN = {
    "kind": "fixed",
    "mixed": False,
    "select": False,
    "subset": False,
    "pipeline": False,
    "join": None,
    "exclude": False,
    "expand": False,
    "schedule": False,
    "counted": False,
    "suffix": ".tar",
    "beside_tars": False,
    "shuffle": 0,
    "errors": "raise",
    "streams": 1,
    "epochs": 1,
    "uneven": "pad",
    "max_memory": 1 << 32,
}


def captions(ids):
    return ((f"{n:05d}.txt", b"caption %d" % n) for n in ids if n % 3)


def rows_of(ids):
    return [
        {"__key__": f"{n:05d}", "cls": n, "json": {"length": len(document(n))}, "npy": document(n).tolist()}
        for n in ids
    ]


class Data(dict):
    def _repr_pretty_(self, printer, cycle):
        printer.text("data")  # in a failing example


def make_data(folder):
    """Each source as plain and compressed shards, with and without counts, and with captions to join."""
    data = Data()
    for name, sizes in SIZES.items():
        first = NUMBERS[name].start
        for suffix in ".tar", ".tgz":
            data[name, suffix, False] = shards = make_shards(folder / (name + suffix), sizes, suffix, described, first)
            data[name, suffix, True] = make_manifest(shards, sizes)
        for suffix in ROW_SUFFIXES:
            starts = np.cumsum([first, *sizes]).tolist()
            paths = [folder / (name + suffix) / f"{n}{suffix}" for n in range(len(sizes))]
            files = [
                write_rows(path, rows_of(range(*ends)), 7)
                for path, ends in zip(paths, itertools.pairwise(starts), strict=True)
            ]
            data[name, suffix, False], data[name, suffix, True] = files, make_manifest(files, sizes)
        data[name, "shards"] = make_shards(folder / f"{name}-captions", sizes, members=captions, first=first)
        data[name, "table"] = table = folder / f"{name}-captions.jsonl"
        rows = [{"key": member[:5], "txt": text.decode()} for member, text in captions(NUMBERS[name])]
        table.write_text("\n".join(map(json.dumps, reversed(rows))))
        data[name], data[f"counted {name}"] = data[name, ".tar", False], data[name, ".tar", True]
    return data


@st.composite
def jobs(draw, epochs=(1, 2, None), shuffles=(0, 9, "all", BLOCKS)):
    choices = {
        "kind": list(BATCHING),
        "mixed": [False, True],
        "select": [False, False, True],
        "subset": [False, False, True],
        "pipeline": [False, False, True],
        "join": [None, None, "table", "shards", "both"],
        "exclude": [False, False, True],
        "expand": [False, False, True],
        "schedule": [False, True],
        "counted": [False, True],
        "suffix": [".tar", ".tgz", ".parquet", *ROW_SUFFIXES],
        "beside_tars": [False, True],
        "shuffle": list(shuffles),
        "errors": ["raise", "skip", "replace"],
        "streams": [1, 2, 3, 4],
        "epochs": epochs,
        "uneven": ["pad", "short", "drop", "allow"],
        "max_memory": [1 << 32, 1 << 32, 1 << 16],
    }
    job = {name: draw(st.sampled_from(values)) for name, values in choices.items()}
    if (job["kind"], job["uneven"]) == ("unbatched", "short"):
        job["uneven"] = "allow"
    return job | {"expand": False} if job["shuffle"] == "all" else job


def noisy(value):
    return np.concatenate([np.ravel(value), np.array([random.randrange(-99, 0)])])


def is_bad(n):
    return n % 13 == 0 or 40 <= n < 52


def picky(sample):
    return 1 / 0 if is_bad(sample["cls"]) else sample


def thinned(samples):
    return (sample for sample in samples if sample["cls"] % 7)


def weight(job, name, first):
    if not job["mixed"] or job["epochs"]:
        return None
    return {0: first, 15: 0 if name == "b" else 1, 40: 3} if job["schedule"] else first


def joins(data, job, name):
    if job["join"] == "both":
        return {"": data[name, "table"], "again": data[name, "shards"]}
    return job["join"] and data[name, job["join"]]


def copies(job, n):
    return (1, 2, 0, 3)[n % 4] if job["expand"] else 1


def build(data, job, make=WebLoader, weights=WEIGHTS, **more):
    sources = {
        name: Source(
            data[name, ".tar" if name == "b" and job["beside_tars"] else job["suffix"], job["counted"]],
            weight=weight(job, name, weights[name]),
            subset=SUBSET if job["subset"] else None,
            join=joins(data, job, name),
            expand=(lambda sample: [{"part": n} for n in range(copies(job, sample["cls"]))]) if job["expand"] else None,
        )
        for name in names(job)
    }
    options = BATCHING[job["kind"]] | {name: job[name] for name in ("shuffle", "errors", "epochs", "uneven")}
    options |= {
        "max_memory": job["max_memory"],
        "transforms": {options["fields"].split()[0]: noisy},
        "map": None if job["errors"] == "raise" else picky,
        "select": (lambda sample: sample["cls"] % 5) if job["select"] else None,
        "pipeline": thinned if job["pipeline"] else None,
        "max_errors": None,
        "exclude": [f"{n:05d}" for n in EXCLUDED] if job["exclude"] else None,
        "collate": list if job["kind"] == "fit" else None,
    }
    return make(sources if job["mixed"] else sources["a"], **options | more)


def names(job):
    return "ab" if job["mixed"] else "a"


def fate(job, n):
    """What becomes of a sample: it is "filtered", "bad" or "good"."""
    place = (int.from_bytes(hashlib.blake2b(b"%05d" % n, digest_size=8).digest()) >> 11) / 2**53
    if (job["subset"] and place < SUBSET[0]) or (job["select"] and n % 5 == 0):
        return "filtered"
    if not copies(job, n) or (job["exclude"] and n in EXCLUDED):
        return "filtered"
    if job["errors"] != "raise" and is_bad(n):
        return "bad"
    return "filtered" if job["pipeline"] and n % 7 == 0 else "good"


def numbers(job, wanted):
    return [n for name in names(job) for n in NUMBERS[name] if fate(job, n) == wanted]


def oracle(job):
    """Every label or token of a finite epoch."""
    good = [n for n in numbers(job, "good") for _ in range(copies(job, n))] * job["epochs"]
    return Counter([token for n in good for token in document(n).tolist()] if job["kind"] == "pack" else good)


class Batch(NamedTuple):
    rows: list  # each a label or token, and the noise that was added to it
    captions: list
    padding: int
    keys: list

    @property
    def values(self):
        return [row[0] for row in self.rows[: len(self.rows) - self.padding] if row[0] >= 0]


def received(job, loader, batch):
    keys = [key.partition("#")[0] for _, key in loader.origins]
    if job["kind"] == "fit":  # as if each sample were a row
        assert all(sum(len(document(label)) for (label, _), _ in row) <= 20 for row in batch)
        repeats = sum(map(len, batch[len(batch) - loader.padding :]))
        samples = [sample for row in batch for sample in row]
        return Batch([label.tolist() for label, _ in samples], [text for _, text in samples], repeats, keys)
    columns = [[value] for value in batch] if job["kind"] == "unbatched" else batch
    texts = [] if job["kind"] == "pack" else list(columns[1])
    return Batch([row.tolist() for row in columns[0]], texts, loader.padding, keys)


def values(batches):
    return Counter(value for batch in batches for value in batch.values)


@contextmanager
def taking_turns():
    """Threads run one at a time, so that each has the global generators to itself, and give way while they poll."""
    turn = threading.Lock()

    def sleep(_):
        turn.release()
        time.sleep(0.001)
        turn.acquire()

    def agreement_in(group, *arguments):
        return agreement.Agreement(group.history, group.rank(), *arguments)

    with (
        mock.patch.object(agreement, "time", SimpleNamespace(sleep=sleep, monotonic=time.monotonic)),
        mock.patch.object(agreement, "_HOST_LINGER", 0),
        mock.patch.object(logging.getLogger("webloader"), "disabled", True),
        mock.patch("webloader.engine.epoch.agreement_in", agreement_in),
    ):
        yield turn


def launch(data, job, world_size, states=None, steps=None, epoch=0, **more):
    """Run ranks that agree through a real store. Return each one's batches, state, stats and length."""
    from torch.distributed import HashStore

    store, stopped = HashStore(), threading.Barrier(world_size)

    def run_rank(rank):
        group = SimpleNamespace(rank=lambda: rank, size=lambda: world_size, history=agreement.History(store))
        options = {"group": group, "streams": None if states else job["streams"], "timeout": 30} | more
        try:
            with turn:
                loader = build(data, job, **options)
                if states:
                    loader.load_state_dict(states)
                loader.set_epoch(epoch)
                iterator = iter(loader)
                batches = [received(job, loader, batch) for batch in itertools.islice(iterator, steps)]
                state = json.loads(json.dumps(loader.state_dict()))
        finally:
            stopped.wait()  # to leave a loop early would end it for the others
        with turn:
            loader.close()
            return SimpleNamespace(batches=batches, state=state, stats=loader.stats(), length=length(loader))

    with taking_turns() as turn, ThreadPoolExecutor(world_size) as threads:
        return list(threads.map(run_rank, range(world_size)))


def length(loader):
    try:
        return len(loader)
    except TypeError:
        return None


def in_turn(ranks):
    return [batch for step in itertools.zip_longest(*(rank.batches for rank in ranks)) for batch in step if batch]


def run(data, job, world_size, states=None, steps=None, **more):
    """The batches of some steps, in the order of the ranks' turns, and the ranks' states after them."""
    ranks = launch(data, job, world_size, states, steps, **more)
    if job["uneven"] != "allow" or not job["epochs"]:
        assert len({len(rank.batches) for rank in ranks}) == 1
    return in_turn(ranks), [rank.state for rank in ranks]
