"""Run by test_trainers.py: the manual's recipes on two ranks. test_docs.py runs them on one."""

import contextlib
import re

import pytest
import torch.distributed as dist
from helpers import ROOT, SAMPLE, by_tarfile
from trainer_data import FOLDER

import webloader


@pytest.fixture(autouse=True)
def beside_the_data(monkeypatch):
    monkeypatch.setattr(webloader, "MultiWebLoader", webloader.WebLoader)  # a worker would take seconds to import timm
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    with contextlib.suppress(FileExistsError):
        (FOLDER / "testdata").symlink_to(ROOT / "testdata")
    with contextlib.chdir(FOLDER):
        yield


def run_recipe(heading):
    section = (ROOT / "docs/trainers.md").read_text().partition(f"## {heading}\n")[2]
    exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], scope := {"__name__": "__main__"})
    return scope


def test_lightning_logs_the_accuracy_of_the_whole_set(monkeypatch):
    monkeypatch.setenv("PL_TRAINER_DEVICES", "2")
    scope = run_recipe("Lightning")
    trainer, batches = scope["trainer"], scope["digits"](world_size=1)
    right = sum((trainer.lightning_module.layers(images).argmax(1) == labels).sum() for images, labels in batches)
    assert trainer.world_size == 2 and trainer.callback_metrics["accuracy"].item() == pytest.approx(right.item() / 90)


def test_timm_validates_on_every_sample_once():
    scope = run_recipe("timm")
    assert scope["totals"][1] == 90 and scope["validation"].stats().padded


def test_the_contrastive_loop_takes_the_steps_of_its_schedule():
    assert run_recipe("Images with text")["schedule"].last_epoch == 160 // (2 * 16)


def test_inference_writes_each_result_once():
    assert run_recipe("Inference on several ranks")["loader"].stats().padded
    dist.barrier()
    results = by_tarfile(*(f"results/part-0000{rank}.tar" for rank in range(2)))
    assert sorted(result["__key__"] for result in results) == sorted(sample["__key__"] for sample in by_tarfile(SAMPLE))
