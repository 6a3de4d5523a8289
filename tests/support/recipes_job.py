"""Run by test_trainers.py: the manual's recipes and the examples on two ranks. test_docs.py runs the former on one."""

import contextlib
import re
import runpy
import shutil
import sys

import pytest
import torch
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
    assert scope["totals"][1] == 90 and scope["validation"].stats().samples == 45


def test_the_contrastive_loop_takes_the_steps_of_its_schedule():
    assert run_recipe("Images with text")["loader"].stats().batches == 160 // (2 * 16)


def test_inference_writes_each_result_once():
    run_recipe("Inference on several ranks")
    results = by_tarfile("results/sample.tar")
    assert sorted(result["__key__"] for result in results) == sorted(sample["__key__"] for sample in by_tarfile(SAMPLE))


def run_example(name, monkeypatch):
    """To its end, and once more from its first checkpoint, which must give the same weights."""
    monkeypatch.setattr(sys, "argv", [name, str(FOLDER / name)])
    unbroken = runpy.run_path(str(ROOT / f"examples/{name}.py"))
    dist.barrier()
    if dist.get_rank() == 0:
        for checkpoint in sorted((FOLDER / name).glob("checkpoint-*"), key=lambda path: int(path.name[11:]))[1:]:
            shutil.rmtree(checkpoint)
    dist.barrier()
    resumed = runpy.run_path(str(ROOT / f"examples/{name}.py"))
    assert resumed["trainer"].state.global_step == unbroken["trainer"].state.global_step
    assert resumed["trainer"].train_dataset.stats().batches < unbroken["trainer"].state.global_step
    torch.testing.assert_close(resumed["model"].state_dict(), unbroken["model"].state_dict(), rtol=0, atol=0)
    return unbroken


def test_packed_chats_have_the_loss_of_each_one_alone(monkeypatch):
    scope = run_example("chat", monkeypatch)
    model, source = scope["model"].eval(), webloader.Source(FOLDER / "chat/chats.tgz", subset=(0, 0.1))
    chats = [(s["input_ids"], s["labels"]) for s in webloader.WebLoader(source, map=scope["tokenize"], world_size=1)]
    targets = [(labels != -100).sum().item() for _, labels in chats]
    losses = [model(ids[None], labels=labels[None]).loss.item() for ids, labels in chats]
    alone = pytest.approx(sum(map(float.__mul__, losses, targets)) / sum(targets), rel=1e-5)
    assert scope["trainer"].evaluate()["eval_loss"] == alone

    (batch,) = webloader.WebLoader(
        source, map=scope["tokenize"], batching=webloader.Fit(256), batch_size=99, converters="torch", world_size=1
    )
    assert model(**batch).loss.item() == alone

    shifted, logits = scope["for_megatron"](batch), model(**batch).logits
    assert torch.nn.functional.cross_entropy(logits.flatten(0, 1), shifted["labels"].flatten()).item() == alone
    pieces = batch["input_ids"].flatten().split(shifted["cu_seqlens"].diff().tolist())
    assert sorted(piece.tolist() for piece in pieces if piece.any()) == sorted(ids.tolist() for ids, _ in chats)


def test_the_vision_language_mix_follows_its_schedule(monkeypatch):
    counts = {
        name: s["samples"] for name, s in run_example("vision_language", monkeypatch)["loader"].stats().sources.items()
    }
    assert counts["pages"] > 0 and 12 <= counts["captions"] <= 16


def test_whispers_batches_draw_on_many_recordings(monkeypatch):
    loader = run_example("whisper", monkeypatch)["loader"]
    assert len({key.partition("#")[0] for _, key in loader.origins}) >= 3


def test_each_video_is_classified_once(monkeypatch):
    assert run_example("video", monkeypatch)["trainer"].evaluate()["eval_videos"] == 22
