"""What the jobs of test_trainers.py share. Each sample's label is its number."""

import os
import tomllib
from pathlib import Path

import pytest
import torch.distributed as dist
from helpers import ROOT

from webloader import WebLoader

COUNTS = [13, 4, 9]
SAMPLES = list(range(sum(COUNTS)))
FOLDER = Path(os.environ.get("TRAINER_FOLDER", ""))
RANKS = int(os.environ.get("WORLD_SIZE", 1))

with_and_without_length = pytest.mark.parametrize("counted", [True, False], ids=["counted", "uncounted"])
after_two_ranks = pytest.mark.skipif(RANKS > 1, reason="resumes what two ranks saved")


def with_entry_points(folder):
    """An environment that has pyproject.toml's entry points, whenever the package was installed."""
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    (metadata := folder / "webloader-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: webloader\nVersion: 0\n")
    sections = [f"[{group}]\nwebloader = {entries['webloader']}\n" for group, entries in groups.items()]
    (metadata / "entry_points.txt").write_text("".join(sections))
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)])}


def loader_for(counted, kind=WebLoader, **options):
    urls = FOLDER / ("sizes.json" if counted else "shard-*.tar")
    return kind(urls, **{"fields": "cls", "batch_size": 4, "shuffle": 10, "timeout": 30, **options})


def by_plain_loop(counted, loops, **options):
    """The oracle: (epoch, step, labels, padding) of this rank's batches, with no trainer."""
    loader = loader_for(counted, **options)
    return [(e, step, batch[0].tolist(), loader.padding) for e in range(loops) for step, batch in enumerate(loader)]


def in_turns_of_two_ranks(epochs):
    """The labels of a two-rank run's batches, in the order in which one rank takes them."""
    ranks = [by_plain_loop(True, epochs, rank=rank, world_size=2) for rank in range(2)]
    return [batch[2] for step in zip(*ranks, strict=True) for batch in step]


def of_all_ranks(values):
    if RANKS == 1:
        return values
    dist.all_gather_object(lists := [None] * RANKS, values)
    return [value for part in lists for value in part]


def folder_for(name, ranks=RANKS):
    return FOLDER / f"{name}-on-{ranks}"
