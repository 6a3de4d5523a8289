"""What a transfer costs the loop's thread. With a CUDA GPU, also copy bandwidth and ResNet-50 training."""

import itertools
import statistics
import tempfile
import time
from importlib.util import find_spec
from unittest import mock

import numpy as np
import torch

from webloader import MultiWebLoader, TarWriter, async_gpu_transfer, normalize, sync_gpu_transfer
from webloader.device.transfer import Mover, wait_for_gpu

from . import contenders, corpus
from .measure import in_turns, run_table

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SHAPE = (256, 3, 224, 224)  # 38.5 MB as uint8
STEP_SECONDS = 0.05  # the stand-in for a training step


def per_second(items, count, work=lambda item: None, warm_up=5):
    for number, item in enumerate(itertools.islice(items, warm_up + count)):
        if number == warm_up:
            wait_for_gpu()
            started = time.perf_counter()
        work(item)
    wait_for_gpu()
    return count / (time.perf_counter() - started)


def thread_milliseconds(batches, count=40, warm_up=20):
    """The median CPU time that this thread spends on getting a batch and letting go of the one before."""
    times, batches = [], iter(batches)
    for _ in range(warm_up + count):
        started = time.thread_time()
        _batch = next(batches)
        times.append(time.thread_time() - started)
        time.sleep(STEP_SECONDS)
    return 1000 * statistics.median(times[warm_up:])


def loop_thread(rounds):
    """Runs without a GPU. The stand-in copies into a buffer that is used again, as pinned memory is."""
    batch, staging = np.ones(SHAPE, np.uint8), np.empty(SHAPE, np.uint8)

    def stand_in(mover, copies, array):
        np.copyto(staging, array)
        return torch.from_numpy(staging)

    def from_shard(*stages):
        options = {"fields": "npy", "batch_size": SHAPE[0], "epochs": None, "processes": 1, "multi_pipe": stages}
        with MultiWebLoader(folder, **options) as loader:
            return thread_milliseconds(loader)

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(Mover, "_move", stand_in):
        with TarWriter(f"{folder}/arrays.tar") as shard:
            for number in range(4 * SHAPE[0]):
                shard.write({"__key__": str(number), "npy": batch[0]})
        trials = {
            "`sync_gpu_transfer`": lambda: thread_milliseconds(sync_gpu_transfer("cpu")(itertools.repeat(batch))),
            "`async_gpu_transfer`": lambda: thread_milliseconds(async_gpu_transfer("cpu")(itertools.repeat(batch))),
            "`MultiWebLoader`": from_shard,
            "`MultiWebLoader` with `async_gpu_transfer`": lambda: from_shard(async_gpu_transfer("cpu")),
        }
        times = in_turns(rounds, **trials)
    for name, milliseconds in times.items():
        yield f"CPU time of the loop's thread for a 38 MB batch, with a stand-in copy: {name}", f"{milliseconds:.2f} ms"


def bandwidth(rounds, device, steps):
    batch = torch.randint(256, SHAPE, dtype=torch.uint8)
    pinned = batch.pin_memory() if device == "cuda" else batch
    rates = in_turns(
        rounds,
        plain=lambda: per_second((pinned.to(device, non_blocking=True) for _ in itertools.count()), steps),
        sync=lambda: per_second(sync_gpu_transfer(device)(itertools.repeat(batch.numpy())), steps),
        overlapped=lambda: per_second(async_gpu_transfer(device)(itertools.repeat(batch.numpy())), steps),
    )
    for label, name in ("sync", "sync"), ("async", "overlapped"):
        figures = f"{rates[name] * batch.nbytes / 1e9:.1f} GB/s, {rates[name] / rates['plain']:.0%} of a pinned copy"
        yield f"`{label}_gpu_transfer`", figures


def training(rounds, device, steps):
    from torchvision.models import resnet50

    model = resnet50().to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    def step(batch):
        images, labels = batch
        with torch.autocast(device, torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(model(images.permute(0, 3, 1, 2)), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    shards, stage = corpus.shards("photos") * 16, normalize(MEAN, STD)
    ours = contenders.webloader_for("photos", shards, processes=None, multi_pipe=[async_gpu_transfer(device), stage])
    resident = next(iter(ours))
    workers = ours.stats().processes
    feeds = {"resident": lambda: itertools.repeat(resident), "webloader": lambda: ours}
    if find_spec("webdataset"):
        theirs = contenders.webdataset("photos", shards, "pillow", workers, pin_memory=device == "cuda")
        feeds["webdataset"] = lambda: stage([t.to(device, non_blocking=True) for t in batch] for batch in theirs())

    rates = in_turns(rounds, **{name: lambda f=feed: per_second(f(), steps, step) for name, feed in feeds.items()})
    for name in list(feeds)[1:]:
        figures = f"{rates[name]:.1f} steps/s, {rates[name] / rates['resident']:.0%} of a resident batch"
        yield f"ResNet-50 fed by {name}, {workers} workers", figures


def rows(rounds):
    yield from loop_thread(rounds)
    if not torch.cuda.is_available():
        yield "copy bandwidth and ResNet-50", "not run: there is no GPU"
        return
    torch.backends.cudnn.benchmark = True
    yield "card", torch.cuda.get_device_name()
    yield from bandwidth(rounds, "cuda", 100)
    yield from training(rounds, "cuda", 200)


if __name__ == "__main__":
    run_table("gpu", __doc__, rows)
