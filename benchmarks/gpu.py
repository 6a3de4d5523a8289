"""Copy bandwidth of both pipes, and ResNet-50 training fed from photo shards. Needs a CUDA GPU."""

import itertools
import time

import torch
from webloader.engine.crew import default_processes

from webloader import async_gpu_transfer, normalize, sync_gpu_transfer
from webloader.device.transfer import wait_for_gpu

from . import contenders, corpus
from .measure import in_turns, run_table

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def per_second(items, count, work=lambda item: None, warm_up=5):
    for number, item in enumerate(itertools.islice(items, warm_up + count)):
        if number == warm_up:
            wait_for_gpu()
            started = time.perf_counter()
        work(item)
    wait_for_gpu()
    return count / (time.perf_counter() - started)


def bandwidth(rounds, device, steps):
    batch = torch.randint(256, (256, 3, 224, 224), dtype=torch.uint8)
    pinned = batch.pin_memory() if device == "cuda" else batch
    rates = in_turns(
        rounds,
        plain=lambda: per_second((pinned.to(device, non_blocking=True) for _ in itertools.count()), steps),
        sync=lambda: per_second(sync_gpu_transfer(device)(itertools.repeat(batch.numpy())), steps),
        overlapped=lambda: per_second(async_gpu_transfer(device)(itertools.repeat(batch.numpy())), steps),
    )
    for label, name in ("sync", "sync"), ("async", "overlapped"):
        figures = f"{rates[name] * batch.nbytes / 1e9:.1f} GB/s, {rates[name] / rates['plain']:.0%} of a pinned copy"
        yield f"`{label}_gpu_transfer`", figures, "90%"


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
    workers = min(default_processes(), len(shards))
    ours = contenders.webloader_for("photos", shards, processes=workers, multi_pipe=[async_gpu_transfer(device), stage])
    theirs = contenders.webdataset("photos", shards, "pillow", workers, pin_memory=device == "cuda")
    resident = next(iter(ours))

    def fed_by_webdataset():
        return stage([tensor.to(device, non_blocking=True) for tensor in batch] for batch in theirs())

    rates = in_turns(
        rounds,
        resident=lambda: per_second(itertools.repeat(resident), steps, step),
        webloader=lambda: per_second(ours, steps, step),
        webdataset=lambda: per_second(fed_by_webdataset(), steps, step),
    )
    for name in "webloader", "webdataset":
        figures = f"{rates[name]:.1f} steps/s, {rates[name] / rates['resident']:.0%} of a resident batch"
        yield f"ResNet-50 fed by {name}, {workers} workers", figures, "97%" if name == "webloader" else ""


def rows(rounds):
    torch.backends.cudnn.benchmark = True
    yield "card", torch.cuda.get_device_name(), ""
    yield from bandwidth(rounds, "cuda", 100)
    yield from training(rounds, "cuda", 200)


if __name__ == "__main__":
    if torch.cuda.is_available():
        run_table("gpu", __doc__, rows)
    else:
        print("This benchmark needs a CUDA GPU, and torch sees none.")
