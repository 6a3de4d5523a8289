"""Run by torchrun for test_ranks.py: one model trained on 4, 3, 2 and 6 of the ranks, and once on one alone."""

import json
import sys
import warnings
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
from helpers import frozen

from webloader import MultiWebLoader, RandomResizedCrop, Source, WebLoader

BATCHES_A_STEP, STEPS = 12, 2


def train(group, checkpoint, steps):
    size = group.size() if group else 1
    sources = {"a": Source(folder / "a", weight=3, select=lambda s: s["cls"] % 7), "b": folder / "b"}
    options = {"fields": "png cls", "transforms": [RandomResizedCrop(4), None], "batch_size": 3, "converters": "torch"}
    options |= {"group": group} if group else {"world_size": 1, "streams": 4}
    loader = (MultiWebLoader if size == 2 else WebLoader)(sources, epochs=None, shuffle=20, processes=1, **options)
    torch.manual_seed(0)
    model, seen = torch.nn.Linear(48, 1), []
    if checkpoint:
        model.load_state_dict(checkpoint["model"])
        loader.load_state_dict(checkpoint["loaders"])
    optimizer, batches = torch.optim.SGD(model.parameters(), 0.001), iter(loader)
    for _ in range(steps):
        optimizer.zero_grad()
        for images, classes in islice(batches, BATCHES_A_STEP // size):
            (model(images.flatten(1))[:, 0] - classes % 3).square().mean().backward()
            seen.append(frozen((images, classes)))
        for parameter in model.parameters() if group else ():
            dist.all_reduce(parameter.grad, group=group)
        optimizer.step()
    gathered = [(loader.state_dict(), seen)] * size
    if group:
        dist.all_gather_object(gathered, gathered[0], group=group)
    loader.close()
    states, seen = zip(*gathered, strict=True)
    return {
        "model": model.state_dict(),
        "loaders": states,
        "seen": [b for turn in zip(*seen, strict=True) for b in turn],
    }


if __name__ == "__main__":
    folder, latest, seen = Path(sys.argv[1]), [None], []
    warnings.filterwarnings("ignore", "With 4 streams on")
    dist.init_process_group("gloo")
    for size in 4, 3, 2, 6:
        group = dist.new_group(list(range(size)))
        if dist.get_rank() < size:
            latest = [train(group, latest[0], STEPS)]
        dist.broadcast_object_list(latest)
        seen += latest[0]["seen"]

    # Two groups of three read their own data at once, each for as many steps as that has.
    halves = [dist.new_group(ranks) for ranks in ([0, 1, 2], [3, 4, 5])]
    half = dist.get_rank() // 3
    loader = WebLoader(folder / "ab"[half], fields="cls", batch_size=2, uneven="drop", group=halves[half])
    steps = [None] * 6
    dist.all_gather_object(steps, sum(dist.all_reduce(torch.ones(1), group=halves[half]) or 1 for _ in loader))

    if dist.get_rank() == 0:
        unbroken = train(None, None, 4 * STEPS)
        weights = [run["model"]["weight"].tolist() for run in (latest[0], unbroken)]
        (folder / "report.json").write_text(
            json.dumps({"seen": [seen, unbroken["seen"]], "weights": weights, "steps": steps})
        )
    dist.barrier()
    dist.destroy_process_group()
