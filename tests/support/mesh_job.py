"""Run by test_trainers.py on four processes: two data-parallel ranks, each with a tensor-parallel peer."""

import itertools

import lightning
import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from trainer_data import FOLDER, SAMPLES, by_plain_loop, loader_for
from transformers import TrainingArguments

from webloader import stateful
from webloader.huggingface import Trainer, prepare

dist.init_process_group("cpu:gloo")
RANK = dist.get_rank() // 2
EXPECTED = [batch[2] for batch in by_plain_loop(True, 2, rank=RANK, world_size=2)]


def layers():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.Linear(4, 2))


def sharded(model, data_mesh, tensor_mesh=None):
    if tensor_mesh:
        parallelize_module(model, tensor_mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})
    return fully_shard(model, mesh=data_mesh)


def loss_of(model, labels):
    return model(torch.as_tensor(labels)[:, None] / 26).square().mean()


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers, self.seen = layers(), []

    def configure_model(self):
        sharded(self.layers, self.device_mesh["data_parallel"], self.device_mesh["tensor_parallel"])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

    def training_step(self, batch):
        self.seen.append(batch[0].tolist())
        return loss_of(self.layers, batch[0])


def under_lightning():
    def fit(steps, resume=None):
        strategy = ModelParallelStrategy(2, 2, save_distributed_checkpoint=False, process_group_backend="gloo")
        options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(accelerator="cpu", devices=4, strategy=strategy, max_steps=steps, **options)
        trainer.fit(model := Model(), loader_for(True), ckpt_path=resume)
        trainer.save_checkpoint(FOLDER / f"mesh{steps}.ckpt")
        return model.seen

    assert fit(3) + fit(len(EXPECTED), FOLDER / "mesh3.ckpt") == EXPECTED


class Recorder(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.seen = []

    def forward(self, labels):
        self.seen.append(labels.tolist())
        return {"loss": self.weight.sum() * 0 + labels.float().mean(), "logits": labels[:, None]}


def under_accelerate_and_transformers(peers):
    """Accelerate builds its mesh only on GPUs, so it is given one."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp_shard", peers))
    accelerator = Accelerator(cpu=True)
    accelerator.state.device_mesh = mesh
    seen, gathered = [], []
    for labels, keys in prepare(accelerator, loader_for(False, fields="cls __key__")):
        seen.append(labels.tolist())
        gathered += zip(*accelerator.gather_for_metrics((labels, keys)), strict=True)
    assert seen == [batch[2] for batch in by_plain_loop(False, 1, rank=RANK, world_size=2)]
    assert sorted(gathered) == [(n, f"{n:05d}") for n in SAMPLES]

    def inputs():
        return loader_for(True, collate=lambda rows: {"labels": np.array(rows)[:, 0]})

    options = {"num_train_epochs": 2, "save_strategy": "no", "disable_tqdm": True, "ddp_find_unused_parameters": True}
    arguments = TrainingArguments(
        FOLDER / "mesh", use_cpu=True, ddp_backend="gloo", report_to=[], data_seed=0, **options
    )
    trainer = Trainer(Recorder(), arguments, train_dataset=inputs())
    trainer.accelerator.state.device_mesh = mesh
    trainer.train()
    assert trainer.model.seen == EXPECTED and trainer.get_total_train_batch_size(arguments) == 8
    assert sorted(trainer.predict(inputs()).predictions[:, 0]) == SAMPLES


def with_distributed_checkpoints():
    """A run that is saved in the middle ends with the same weights, and goes on with the same batches on four ranks."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))

    def run(steps, *, load=None, save=None, flat=False):
        meshes = [init_device_mesh("cpu", (4,))] if flat else [mesh["dp"], mesh["tp"]]
        model = sharded(layers(), *meshes)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        loader, seen = loader_for(False, epochs=None, group=meshes[0].get_group()), []

        def everything():
            weights, moments = get_state_dict(model, optimizer)
            return {"model": weights, "optimizer": moments, "loader": stateful(loader)}

        if load:
            dcp.load(state := everything(), checkpoint_id=load)
            set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        for (labels,) in itertools.islice(loader, steps):
            seen.append(labels.tolist())
            loss_of(model, labels).backward()
            optimizer.step(), optimizer.zero_grad()
        if save:
            dcp.async_save(everything(), checkpoint_id=save).result()
        return seen, [weight.full_tensor().tolist() for weight in model.parameters()]

    (seen, weights), path = run(7), FOLDER / "distributed"
    run(3, save=path)
    assert run(4, load=path) == (seen[3:], weights)
    assert run(2, load=path, flat=True)[0] == by_turn(dist.get_rank() + 6, 4, 2)


def by_turn(first, stride, count):
    loader = loader_for(False, epochs=None, streams=2, world_size=1)
    return [labels.tolist() for (labels,) in itertools.islice(loader, first, first + stride * count, stride)]


with_distributed_checkpoints()
under_lightning()
under_accelerate_and_transformers("tp")
under_accelerate_and_transformers("cp")
