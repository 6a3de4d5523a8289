"""Run by torchrun for test_ranks.py. Every step has an all-reduce, so a miscount hangs."""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from helpers import described, make_manifest, make_shards, numbered, stream, write_tar

from webloader import Buckets, Budget, LoaderError, MultiWebLoader, Pack, Source, WebLoader, async_gpu_transfer

OPTIONS = {"fields": "png cls", "batch_size": 4, "timeout": 60}
BATCHING = {
    "buckets": {"fields": "json cls", "batching": Buckets(lambda s: s["cls"] % 3)},
    "budget": {"fields": "json cls", "batching": Budget(20, lambda s: s["json"]["length"])},
    "pack": {
        "fields": "npy",
        "batching": Pack(1),
        "collate": lambda rows: (None, np.array([row[0][0] for row in rows])),
    },
}


def prepare(folder):
    def shards(name, counts):
        (folder / name).mkdir()
        return make_shards(folder / name, counts)

    uneven = shards("uneven", [10, 10, 3])
    broken = [(name, b"?" if name[4:] in ("2.png", "5.png") else data) for name, data in numbered(range(10, 20))]
    return {
        "uneven": uneven,
        "counted": make_manifest(uneven, [10, 10, 3]),
        "one": shards("one", [23]),
        "empty": shards("empty", [9, 8, 1, 0, 5]),
        "broken": [uneven[0], write_tar(folder / "broken.tar", broken), uneven[2]],
        "barren": shards("barren", [5, 0, 5]),
        "described": make_shards(folder / "described", [9, 30, 4, 7], members=described),
        "tiny": shards("tiny", [2]),
    }


def epoch(loader, leave_after=None):
    report = {"real": [], "sizes": [], "padding": []}
    try:
        for _, classes in loader:
            dist.all_reduce(torch.ones(1))
            report["real"] += classes[: len(classes) - loader.padding].tolist()
            report["sizes"].append(len(classes))
            report["padding"] += classes[len(classes) - loader.padding :].tolist()
            if len(report["sizes"]) == leave_after:
                break
    except LoaderError as error:
        report["error"] = str(error)
    stats = loader.stats()
    return report | {"padded": stats.padded, "dropped": stats.dropped, "skipped": len(stats.skipped)}


def with_length(loader):
    return [epoch(loader) | {"len": len(loader)} for _ in range(3)]


def resumed(urls, **options):
    """Whether each step's state continues the stream, be it this rank's own or rank 0's."""
    loader, steps, states = WebLoader(urls, **options), [], []
    for batch in loader:
        steps += stream([(batch, loader.padding)])
        states.append(loader.state_dict())
    first_ranks = [states]
    dist.broadcast_object_list(first_ranks)
    same = []
    for step in range(len(steps) - 1):
        for state in states[step], first_ranks[0][step]:
            loader.load_state_dict(state)
            same.append(stream((batch, loader.padding) for batch in loader) == steps[step + 1 :])
    return same


def failing(batches):
    yield next(batches)
    raise LoaderError("a stage broke")


def alone(loader):
    """With no collective in the loop."""
    try:
        return {"steps": sum(1 for _ in loader), "dropped": loader.stats().dropped}
    except LoaderError as error:
        return {"error": str(error)}


def scenarios(data, rank):
    def odd_only(samples):
        return (sample for sample in samples if rank != 1 or sample["cls"] % 2)

    for uneven in "pad", "drop":
        for name in "uneven", "one", "empty", "barren", "tiny":
            yield f"{name} {uneven}", epoch(WebLoader(data[name], uneven=uneven, **OPTIONS))
        yield f"broken {uneven}", epoch(WebLoader(data["broken"], uneven=uneven, errors="skip", **OPTIONS))
        yield f"filtered {uneven}", epoch(WebLoader(data["uneven"], uneven=uneven, pipeline=odd_only, **OPTIONS))
        yield (
            f"counted {uneven}",
            with_length(WebLoader(data["counted"], uneven=uneven, shuffle=5, epochs=2, **OPTIONS)),
        )
        yield f"resumed {uneven}", resumed(data["uneven"] * 3, uneven=uneven, shuffle=5, **OPTIONS)
        for name, options in BATCHING.items():
            sources = {
                "even": Source(data["described"], select=lambda s: s["cls"] % 2 == 0),
                "few": data["described"][1],
            }
            yield f"{name} {uneven}", epoch(WebLoader(sources, uneven=uneven, shuffle=6, **OPTIONS | options))
        for streams in 2, 6:
            yield (
                f"{streams} streams {uneven}",
                epoch(WebLoader(data["one"], uneven=uneven, streams=streams, **OPTIONS)),
            )
            yield (
                f"resumed {streams} streams {uneven}",
                resumed(data["uneven"] * 3, uneven=uneven, streams=streams, **OPTIONS),
            )
        yield (
            f"all {uneven}",
            epoch(WebLoader(data["broken"], uneven=uneven, shuffle="all", errors="replace", **OPTIONS)),
        )
    yield "other batch size", epoch(WebLoader(data["counted"], **OPTIONS | {"batch_size": 2 + rank // 2}))
    yield "resumed in padding", resumed(data["uneven"], **OPTIONS | {"batch_size": 2})
    yield "counted filtered", epoch(WebLoader(data["counted"], pipeline=odd_only, uneven="pad", **OPTIONS))
    with MultiWebLoader(data["uneven"], shuffle=5, multi_pipe=async_gpu_transfer("cpu"), **OPTIONS) as loader:
        yield "left early", epoch(loader, leave_after=1)
        yield "workers pad", epoch(loader)
    yield "other shards", epoch(WebLoader(data["uneven"][: 2 if rank == 2 else 3], **OPTIONS))
    loader = WebLoader(data["counted"], **OPTIONS)
    loader.set_epoch(7 * (rank == 1))
    yield "other epoch", epoch(loader)
    yield "shared rank", epoch(WebLoader(data["one"], rank=rank // 2, world_size=2, **OPTIONS))
    yield "one rank's own", alone(WebLoader(data["one"], world_size=1, **OPTIONS)) if rank == 0 else None
    stage = failing if rank == 1 else None
    yield "one fails", alone(WebLoader(data["one"] * 9, uneven="drop", multi_pipe=stage, **OPTIONS))
    loader = WebLoader(data["one"] * 9, uneven="drop", **OPTIONS)
    yield "one leaves", {"steps": len([next(iter(loader))])} if rank == 1 else alone(loader)
    dist.barrier()
    yield "absent", time.sleep(1.5) if rank == 2 else epoch(WebLoader(data["one"], **OPTIONS | {"timeout": 1}))


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    dist.init_process_group("gloo")
    data = [prepare(folder) if rank == 0 else None]
    dist.broadcast_object_list(data)
    (folder / f"{rank}.json").write_text(json.dumps(dict(scenarios(data[0], rank))))
    dist.barrier()
    dist.destroy_process_group()
