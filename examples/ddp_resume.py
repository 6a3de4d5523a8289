"""DDP training that can be killed at any step and ends with the same weights.

torchrun --standalone --nproc-per-node=2 --max-restarts=3 examples/ddp_resume.py testdata/sample.tgz checkpoint.pt
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

from webloader import MultiWebLoader, RandomResizedCrop, async_gpu_transfer

EPOCHS = 3
DEVICE = "cuda" if torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1)) else "cpu"


def train(urls, checkpoint):
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, 10)).to(DEVICE))
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    crop = RandomResizedCrop(16, scale=(0.6, 1))
    loader = MultiWebLoader(
        urls,
        fields="png cls",
        transforms=[crop, None],
        shuffle=True,
        batch_size=8,
        converters="torch",
        multi_pipe=async_gpu_transfer(DEVICE),
    )
    first_epoch = 0
    if os.path.exists(checkpoint):
        saved = torch.load(checkpoint, map_location="cpu")
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        loader.load_state_dict(saved["loaders"])
        first_epoch = saved["epoch"]

    for epoch in range(first_epoch, EPOCHS):
        loader.set_epoch(epoch)  # for the checkpoint's own epoch, this keeps the position
        for images, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()

            loaders = [None] * dist.get_world_size()  # a real job would save less often
            dist.all_gather_object(loaders, loader.state_dict())
            if dist.get_rank() == 0:
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                torch.save({**state, "loaders": loaders, "epoch": epoch}, f"{checkpoint}.new")
                os.replace(f"{checkpoint}.new", checkpoint)
    loader.close()
    return model


def join_group():
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))  # or every rank would use the first GPU
    # torchrun's store can outlive a restart, and gloo would then dial the dead processes' addresses.
    store, rank, world_size = next(dist.rendezvous("env://"))
    attempt = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo", store=attempt, rank=rank, world_size=world_size)


if __name__ == "__main__":
    join_group()
    train(*sys.argv[1:])
    dist.destroy_process_group()
