"""A torchrun job whose samples are decoded on other machines. Needs the `ray` extra.

ray start --address HEAD:6379 --num-cpus 0    # on each training host, which then lends no core to decoding
torchrun --nproc-per-node 2 examples/ray_torchrun.py testdata/sample.tgz
"""

import sys

import torch
import torch.distributed as dist
from torch import nn

from webloader import MultiWebLoader, RandomResizedCrop
from webloader.ray import Workers

dist.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Flatten(), nn.Linear(3 * 24 * 24, 10)))
optimizer, seen = torch.optim.SGD(model.parameters(), 0.1), torch.tensor(0)

with MultiWebLoader(
    sys.argv[1],
    fields="png cls",
    transforms=[RandomResizedCrop(24), None],
    shuffle=True,
    batch_size=8,
    converters="torch",
    processes=Workers(1),  # for each rank; this is the only line that knows of Ray
) as loader:
    for images, labels in loader:
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        seen += len(labels) - loader.padding

dist.all_reduce(seen)
if dist.get_rank() == 0:
    print(seen.item(), "samples")
dist.destroy_process_group()
