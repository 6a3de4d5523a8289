"""The loaders whose streams and states are pinned. Run with a file name, once a release, it records them."""

import hashlib
import inspect
import itertools
import json
import logging
import lzma
import os
import random
import struct
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np
from helpers import make_manifest, tar_bytes

import webloader
from webloader import RandomResizedCrop, WebLoader
from webloader.cli import group

# More shards than are ever open, and shards longer than one turn at them.
COUNTS = {"many": [1 + 7 * n % 31 for n in range(71)], "long": [170, 0, 90, 135]}


def members(ids, damaged):
    """No codec writes these, so that their sizes, which the states hold, never change."""
    for n in ids:
        pixels = bytes((n + at) % 256 for at in range(16 * 16 * 3))
        if not (damaged and n % 53 == 9):
            yield f"{n:05d}.cls", b"%d" % n
        yield f"{n:05d}.ppm", b"?" if damaged and n % 41 == 5 else b"P6 16 16 255 " + pixels
        yield f"{n:05d}.bin", bytes(n % 5 * 700)


def stored_gzip(data):
    blocks = [data[at : at + 60_000] for at in range(0, len(data), 60_000)]
    body = b"".join(struct.pack("<BHH", 0, len(block), len(block) ^ 0xFFFF) + block for block in blocks)
    return b"\x1f\x8b\x08" + bytes(7) + body + b"\x01\0\0\xff\xff" + struct.pack("<II", zlib.crc32(data), len(data))


def write_shards():
    for (name, counts), form, damaged in itertools.product(COUNTS.items(), ("tar", "tgz"), (False, True)):
        (folder := Path(f"{name}-{'damaged' if damaged else 'sound'}-{form}")).mkdir()
        paths = [folder / f"{n:02d}.{form}" for n in range(len(counts))]
        for path, (start, stop) in zip(paths, itertools.pairwise(np.cumsum([0, *counts])), strict=True):
            data = tar_bytes(members(range(start, stop), damaged))
            path.write_bytes(stored_gzip(data) if form == "tgz" else data)
        make_manifest(paths, counts)


def draws(value):
    import torch

    return value + random.random() + np.random.rand() + torch.rand(1).item()


def thinned(samples):
    return (sample for sample in samples for _ in range(random.choice([0, 1, 1, 2])))


def collate(items):
    return np.stack([image for image, _ in items]), np.array([draws(label) for _, label in items])


CROP = RandomResizedCrop(8, scale=(0.25, 0.25), ratio=(1, 1), flip=0.5)  # it moves pixels, and resamples none
KINDS = {
    "plain": {},
    "unbatched": {"batch_size": None, "transforms": [None, draws]},
    "crop": {"transforms": [CROP, None]},
    "random": {"transforms": [CROP, draws], "batch_transforms": [None, draws]},
    "collate": {"collate": collate, "epochs": 2},
    "pipeline": {"pipeline": thinned, "collate": collate},
    "skip": {"errors": "skip", "transforms": [None, draws], "batch_transforms": [None, draws]},
    "tight": {"fields": "bin cls", "max_memory": 1 << 17, "epochs": 2},
    "endless": {"epochs": None, "batches": 70, "shardshuffle": True, "rewind": True},
}


def cases():
    """Every pair of choices occurs, at a fraction of the whole grid's time."""
    choices = [list(COUNTS), ["tar", "tgz", "manifest"], [0, 40, 300, 1100], list(KINDS), ["0of1", "1of3"]]
    grid, seen = list(itertools.product(*choices)), set()
    for case in sorted(grid, key=lambda case: hashlib.sha1(repr(case).encode()).digest()):
        if not (pairs := set(itertools.combinations(case, 2))) <= seen:
            seen |= pairs
            yield "-".join(map(str, case))


def loader_for(case, make=WebLoader, **more):
    name, form, shuffle, kind, ranks = case.split("-")
    folder = f"{name}-{'damaged' if kind == 'skip' else 'sound'}-{'tgz' if form == 'tgz' else 'tar'}"
    rank, world_size = map(int, ranks.split("of"))
    options = {"fields": "ppm cls", "decode": "rgb8", "batch_size": 7, "shuffle": int(shuffle), "seed": 5}
    options |= {"rank": rank, "world_size": world_size}
    options["uneven"] = "pad" if form == "manifest" and kind not in ("pipeline", "skip") else "allow"
    return make(f"{folder}/sizes.json" if form == "manifest" else folder, **options | KINDS[kind] | more)


SHARDS = {"many": "many-sound-tar", "long": "long-sound-tar"}
NEWER = {
    "left-over shards": lambda: {"urls": SHARDS["many"], "rank": 3, "world_size": 8, "uneven": "allow"},
    "all": lambda: {"urls": SHARDS["many"], "shuffle": "all", "epochs": 2, "transforms": draws},
    "mix": lambda: {"urls": {"a": webloader.Source(SHARDS["many"], subset=(0, 0.5)), "b": SHARDS["long"]}},
    "streams": lambda: {"urls": SHARDS["long"], "streams": 3, "transforms": draws},
    "replace": lambda: {"urls": "long-damaged-tgz", "fields": "ppm cls", "errors": "replace"},
    "buckets": lambda: {"urls": SHARDS, "batching": webloader.Buckets(lambda s: s["cls"] % 5)},
    "budget": lambda: {"urls": SHARDS, "batching": webloader.Budget(9000, lambda s: s.size("bin"))},
    "pack": lambda: {"urls": SHARDS, "batching": webloader.Pack(16, 0), "transforms": lambda n: [n] * (n % 7)},
    "select": lambda: {"urls": SHARDS, "select": lambda s: s["cls"] % 4, "batching": webloader.Buckets(len)},
}


def newer_loader(kind):
    return WebLoader(**{"fields": "cls", "decode": "rgb8", "batch_size": 7, "shuffle": 40, "seed": 5} | NEWER[kind]())


def _chat(sample):
    return {"ids": [sample["cls"]] * (sample["cls"] % 7)}


def _dealt():
    return {"urls": SHARDS, "shuffle": webloader.Blocks(40, 9999), "streams": "ranks"}


THIRD = {
    "window": lambda: {"urls": SHARDS["many"], "transforms": draws},
    "blocks": lambda: {"urls": SHARDS["many"], "shuffle": webloader.Blocks(40, 9999)},
    "dealt buckets": lambda: _dealt() | {"batching": webloader.Buckets(lambda s: s["cls"] % 5)},
    "dealt all": lambda: _dealt() | {"shuffle": "all", "select": lambda s: s["cls"] % 4},
    "dealt fit": lambda: _dealt() | {"batching": webloader.Fit(16, buffer=30), "map": _chat, "fields": {"ids": "ids"}},
    "expand": lambda: _dealt() | {"urls": webloader.Source(SHARDS["long"], expand=lambda s: [{}] * (s["cls"] % 3))},
    "schedule": lambda: {"urls": {"a": webloader.Source(SHARDS["many"], weight={0: 3, 60: 0.5}), "b": SHARDS["long"]}},
    "unrewound": lambda: {"urls": SHARDS["long"], "rewind": False},
}


def third_run(kind, world_size, states, steps):
    """Some steps of all ranks: a digest of them, and the states after them."""
    items, after = [], []
    for rank in range(world_size):
        options = {"fields": "cls", "batch_size": 7, "shuffle": 40, "seed": 5, "epochs": None, "batches": 40}
        loader = WebLoader(**options | THIRD[kind](), rank=rank, world_size=world_size)
        if states:
            loader.load_state_dict(states)
        items += [batch.values() if isinstance(batch, dict) else batch for batch in itertools.islice(loader, steps)]
        after.append(loader.state_dict())
    return digest(items), after


def digest(items):
    whole = hashlib.sha256()
    for part in map(np.asarray, itertools.chain.from_iterable(items)):
        whole.update(repr((part.dtype.str, part.shape)).encode() + part.tobytes())
    return whole.hexdigest()[:16]


CHANGED_DEFAULTS = {"WebLoader(*, uneven='pad')", "MultiWebLoader(*, uneven='pad')", "Source(*, weight=1)"}


def surface():
    """Each public name, member, argument with its place and default, and flag."""
    found = {f"{name} {flag}" for name, command in group.commands.items() for p in command.params for flag in p.opts}
    things = {name: getattr(webloader, name) for name in set(webloader.__all__) - {"loader"}}
    for name, thing in list(things.items()):
        if isinstance(thing, type) and not issubclass(thing, Exception | tuple):
            things |= {f"{name}.{member}": getattr(thing, member) for member in dir(thing) if member[0] != "_"}
    for name, thing in things.items():
        found.add(name)
        if callable(thing) and not (isinstance(thing, type) and issubclass(thing, Exception)):
            for place, p in enumerate(inspect.signature(thing).parameters.values()):
                default = "" if p.default is p.empty else f"={p.default!r}"
                found.add(f"{name}({'*' if p.kind == p.KEYWORD_ONLY else place}, {p.name}{default})")
    return found


def record(case):
    loader = loader_for(case)
    loader.set_epoch(2)
    items, states = [], [loader.state_dict()]
    for item in loader:
        items.append(item)
        states.append(loader.state_dict())
    return [{"state": states[step], "rest": digest(items[step:])} for step in (0, len(items) // 2, len(items) - 1)]


if __name__ == "__main__":
    logging.disable()
    target = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as folder, lzma.open(target, "xt") as file:
        os.chdir(folder)
        write_shards()
        json.dump({"surface": sorted(surface()), "streams": {case: record(case) for case in cases()}}, file)
