"""Run by torchrun for test_rank_habits.py: what programs do on one rank alone."""

import gc
import json
import logging
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from helpers import eventually, labels

from webloader import LoaderError, MultiWebLoader, WebLoader, async_gpu_transfer, common, stateful

dist.init_process_group("gloo")
RANK, FOUND = dist.get_rank(), {}


def loader_for(kind=WebLoader, **options):
    return kind("shard-*.tar", **{"fields": "cls", "batch_size": 4, "timeout": 40} | options)


def outcome(name, function):
    try:
        FOUND[name] = function()
    except LoaderError as error:
        FOUND[name] = str(error)


def saved_alone(name, after, **options):
    """Rank 0 saves after its second step. Then all resume, and say what they saw in all."""
    loader, seen, saved = loader_for(**options), [], [None]
    for step, (own,) in enumerate(loader, 1):
        dist.all_reduce(torch.ones(1))
        seen += own.tolist() if step <= 2 else []
        if step == 2 and RANK == 0:
            saved = [stateful(loader).state_dict()]
        if step == after:
            break
    dist.broadcast_object_list(saved)
    stateful(resumed := loader_for(**options)).load_state_dict(saved[0])
    FOUND[name] = len(json.loads(saved[0]["states"])), seen + labels(resumed)


def saved_alone_between_epochs():
    """The others wait for it at the start of the next epoch, in a group of the loader's own."""
    loader = loader_for(shuffle=20, group=dist.new_group())
    list(loader)
    states = RANK == 0 and len(json.loads(stateful(loader).state_dict()["states"]))
    FOUND["between epochs"] = states, labels(loader)


def in_a_second_group():
    """A model keeps the first alive, which has made more collectives."""
    global kept
    gc.disable()  # no reference cycle of ours may hold the store
    list(loader_for())
    kept = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    dist.destroy_process_group()
    dist.init_process_group("gloo", f"file://{Path('store').absolute()}", rank=RANK, world_size=2)
    late_but_busy()
    dist.barrier()
    dist.destroy_process_group()
    FOUND["store is gone"] = eventually(lambda: not Path("store").exists(), 5)  # or it could not serve again


def late_but_busy():
    """It is in torch's code, and in no collective."""
    common.LONG_WAIT, records = 1, []
    logging.getLogger("webloader").addFilter(lambda record: records.append(record.getMessage()))
    loader, layer, end = loader_for(), torch.nn.Linear(600, 600), time.monotonic() + 4
    while RANK == 1 and time.monotonic() < end:
        layer(layer.weight)
    FOUND["late"], common.LONG_WAIT = (labels(loader), records), 30


def only_rank_0_validates(then):
    train = loader_for(shuffle=20)
    validation = loader_for(MultiWebLoader, processes=0, multi_pipe=async_gpu_transfer("cpu"))
    list(train)
    if RANK == 0:
        outcome("validation", lambda: labels(validation))
    if then == "barrier":
        dist.barrier()
    elif then == "trains" and RANK == 1:
        outcome("validation", lambda: labels(train))
    dist.destroy_process_group()


if sys.argv[1] == "barrier":
    late_but_busy()
    saved_alone("at a barrier", 2, shuffle=20)
    saved_alone("a step ahead", 3, shuffle=True, streams="ranks")
    saved_alone_between_epochs()
if sys.argv[1] == "again":
    in_a_second_group()
else:
    only_rank_0_validates(sys.argv[1])
Path(f"found-{RANK}.json").write_text(json.dumps(FOUND))
