"""Ray Train, with the loader in its checkpoints and decoding on actors of its own. Needs `ray[train]` and a cluster.

python examples/ray_train.py SHARDS FOLDER    # both as the training nodes know them
"""

import sys
import tempfile

import ray.train
import torch
import torch.distributed as dist
from ray.train.torch import TorchTrainer, prepare_model
from torch import nn

from webloader import MultiWebLoader, stateful
from webloader.ray import Workers


def train(config):
    model = prepare_model(nn.Sequential(nn.Flatten(), nn.Linear(3 * 28 * 28, 10)))
    optimizer, keys, attempt = torch.optim.SGD(model.parameters(), 0.1), [], 1
    options = {"fields": "png cls __key__", "shuffle": True, "batch_size": 8, "converters": "torch"}
    loader = MultiWebLoader(config["shards"], processes=Workers(1), **options)
    parts = {"model": model, "optimizer": optimizer, "loader": stateful(loader)}
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            saved = torch.load(f"{folder}/state.pt")
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        keys, attempt = saved["keys"], saved["attempt"] + 1

    for step, (images, labels, names) in enumerate(loader, 1):
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_gather_object(of_ranks := [None] * dist.get_world_size(), names[: len(names) - loader.padding])
        keys += [key for own in of_ranks for key in own]
        if step % 3 == 0:
            state = {name: part.state_dict() for name, part in parts.items()}  # on every rank, since it gathers
            with tempfile.TemporaryDirectory() as folder:
                torch.save({**state, "keys": keys, "attempt": attempt}, f"{folder}/state.pt")
                checkpoint = ray.train.Checkpoint.from_directory(folder) if dist.get_rank() == 0 else None
                ray.train.report({"samples": len(keys), "different": len(set(keys)), "attempt": attempt}, checkpoint)
        if (step, attempt) == (4, 1):
            ray.train.get_all_reported_checkpoints()  # which waits until the last is stored
            raise RuntimeError("This stands for a node that is lost.")


ray.init(address="auto")
result = TorchTrainer(
    train,
    train_loop_config={"shards": sys.argv[1]},
    scaling_config=ray.train.ScalingConfig(num_workers=2),
    run_config=ray.train.RunConfig(storage_path=sys.argv[2], failure_config=ray.train.FailureConfig(max_failures=1)),
).fit()
print("{samples} samples, of which {different} differ, in {attempt} attempts".format(**result.metrics))
