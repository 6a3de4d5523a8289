"""Run by test_trainers.py, on two ranks and on one."""

import gc
import json

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader
from trainer_data import (
    RANKS,
    SAMPLES,
    after_two_ranks,
    by_plain_loop,
    folder_for,
    in_turns_of_two_ranks,
    loader_for,
    of_all_ranks,
    with_and_without_length,
)
from transformers import LlamaConfig, LlamaForCausalLM, TrainingArguments

from webloader import LoaderError, MultiWebLoader, StateError, async_gpu_transfer
from webloader.huggingface import Trainer, prepare

gc.freeze()  # each training run starts with a collection, which would go through all that was imported


class Recorder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.seen = []

    def forward(self, labels):
        if self.training:
            self.seen.append(labels.tolist())
        return {"loss": (self.weight * labels - 3).square().mean(), "logits": labels[..., None] * torch.ones(2)}


def inputs_for(counted, **options):
    return loader_for(counted, collate=lambda rows: {"labels": np.array(rows)[:, 0]}, **options)


def trainer_for(name, loader=None, model=None, more=None, **options):
    options = {"save_steps": 1, "learning_rate": 0.01, "disable_tqdm": True, "logging_strategy": "no", **options}
    backend = "gloo" if RANKS > 1 else None
    arguments = TrainingArguments(
        folder_for(name), use_cpu=True, ddp_backend=backend, report_to=[], data_seed=0, **options
    )
    return Trainer(model or Recorder(), arguments, train_dataset=loader, **more or {})


def train(name, loader, resume=None, **options):
    trainer = trainer_for(name, loader, **options)
    trainer.train(resume and str(resume))
    trainer.accelerator.wait_for_everyone()
    return trainer


def labels_of(batches):
    return [batch[2] for batch in batches]


@pytest.mark.parametrize(
    ("counted", "limit", "window"),
    [(True, "num_train_epochs", 1), (True, "num_train_epochs", 3), (True, "max_steps", 3), (False, "max_steps", 3)],
)
def test_the_trainer_resumes_with_the_same_batches(counted, limit, window):
    expected, name = by_plain_loop(counted, 3), f"trainer-{counted}-{limit}-{window}"
    starts = [n for n, (_, step, *_) in enumerate(expected) if step % window == 0]  # of each optimizer step
    options = {"gradient_accumulation_steps": window, limit: len(starts) if limit == "max_steps" else 3}
    unbroken = train(name, inputs_for(counted), **options)
    assert (unbroken.model.seen, unbroken.state.global_step) == (labels_of(expected), len(starts))
    an_epoch = sum(expected[start][0] == 0 for start in starts)
    for step in 1, an_epoch, an_epoch + 1, len(starts) - 1:
        path = folder_for(name) / f"checkpoint-{step}"
        resumed = train(name, inputs_for(counted), path, save_strategy="no", **options)
        assert resumed.model.seen == labels_of(expected[starts[step] :]), step
        assert (resumed.model.weight, resumed.state.global_step) == (unbroken.model.weight, len(starts))


def test_a_checkpoint_holds_every_rank_so_nothing_consumed_is_decoded():
    decoded = []
    options = {"errors": "skip", "uneven": "drop", "transforms": lambda n: decoded.append(n) or n}
    first = train("trainer-decoded", inputs_for(True, **options), max_steps=2)
    decoded.clear()
    whole = labels_of(by_plain_loop(True, 1, uneven="drop"))
    rest = trainer_for("trainer-decoded", inputs_for(True, **options), max_steps=len(whole))
    rest.train(resume_from_checkpoint=True)
    assert decoded and not set(first.model.seen[0]) & set(decoded)
    assert first.model.seen + rest.model.seen == whole
    assert rest.get_total_train_batch_size(rest.args) == 4 * RANKS


def test_padding_and_origins_are_of_the_batch_that_the_model_has():
    loader, model, found = inputs_for(True), Recorder(), []
    model.register_forward_hook(lambda *_: found.append(([int(key) for _, key in loader.origins], loader.padding)))
    train("trainer-origins", loader, model=model, num_train_epochs=1, gradient_accumulation_steps=3, save_strategy="no")
    assert found == [batch[2:] for batch in by_plain_loop(True, 1)]


def test_epochs_that_end_short_of_their_length_resume_too():
    odd = {"pipeline": lambda samples: (sample for sample in samples if sample["cls"] % 2), "batches": 50}
    expected, options = by_plain_loop(False, 3, **odd), {"num_train_epochs": 3, "save_strategy": "epoch"}
    unbroken = train("trainer-short", inputs_for(False, **odd), **options)
    step = sum(epoch == 0 for epoch, *_ in expected)
    resumed = train(
        "trainer-short", inputs_for(False, **odd), folder_for("trainer-short") / f"checkpoint-{step}", **options
    )
    assert (resumed.model.seen, resumed.model.weight) == (labels_of(expected[step:]), unbroken.model.weight)


@with_and_without_length
def test_evaluation_counts_every_sample_once(counted):
    def compute_metrics(found):
        assert np.array_equal(found.predictions[:, 0], found.label_ids) and len(found.losses) == len(SAMPLES)
        return {"labels": sorted(found.label_ids.tolist())}

    more = {"eval_dataset": {"a": inputs_for(counted), "b": inputs_for(counted, batch_size=5)}}
    options = {"eval_strategy": "steps", "eval_steps": 2, "include_for_metrics": ["loss"], "save_strategy": "no"}
    with inputs_for(counted, kind=MultiWebLoader, processes=1, multi_pipe=async_gpu_transfer("cpu")) as loader:
        trainer = train(
            "trainer-evaluated", loader, more=more | {"compute_metrics": compute_metrics}, max_steps=3, **options
        )
    assert trainer.model.seen == labels_of(by_plain_loop(counted, 1)[:3])
    metrics, loss = trainer.evaluate(), np.mean((trainer.model.weight.item() * np.array(SAMPLES) - 3) ** 2)
    assert metrics["eval_a_labels"] == metrics["eval_b_labels"] == SAMPLES
    assert [metrics["eval_a_loss"], metrics["eval_b_loss"]] == pytest.approx([loss] * 2)
    assert sorted(trainer.predict(inputs_for(counted)).predictions[:, 0]) == SAMPLES
    assert trainer.evaluation_loop(trainer.get_eval_dataloader("b"), "").num_samples == len(SAMPLES)


def test_a_language_models_loss_is_that_of_the_whole_set():
    def collate(rows):
        tokens = torch.tensor(rows) + torch.arange(5)
        return {"input_ids": tokens, "labels": tokens}

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=32, **sizes)).eval()
    expected = model(**collate([[n] for n in SAMPLES])).loss.item()
    metrics = trainer_for("trainer-language", model=model).evaluate(loader_for(False, collate=collate))
    assert metrics["eval_loss"] == pytest.approx(expected)


@pytest.mark.parametrize("errors", ["raise", "replace"])
def test_evaluation_is_exact_when_collate_joins_a_batch_into_one_row(errors):
    def check(label):
        return label if errors == "raise" or label % 5 else 1 / 0

    good = np.array([n for n in SAMPLES if errors == "raise" or n % 5])
    loader = loader_for(False, collate=lambda rows: {"labels": np.array(rows).T}, transforms=check, errors=errors)
    trainer = trainer_for("trainer-joined")
    output = trainer.evaluation_loop(trainer.get_eval_dataloader(loader), "", prediction_loss_only=True)
    assert (output.num_samples, output.metrics["eval_loss"]) == (len(good), pytest.approx(np.mean((good - 3) ** 2)))


def test_a_loader_whose_length_would_be_an_estimate_needs_max_steps():
    loader = inputs_for(True, pipeline=lambda samples: (s for s in samples for _ in range(3)))
    with pytest.raises(ValueError, match="max_steps"):
        train("trainer-outrun", loader, num_train_epochs=1, save_strategy="no")


def test_the_trainer_goes_on_through_epochs_that_do_not_rewind():
    endless, options = {"epochs": None, "batches": 3, "rewind": False}, {"num_train_epochs": 3}
    expected = labels_of(by_plain_loop(False, 1, epochs=None, batches=9))
    assert train("trainer-rewind", inputs_for(False, **endless), **options).model.seen == expected
    for step in 3, 4:
        path = folder_for("trainer-rewind") / f"checkpoint-{step}"
        resumed = train("trainer-rewind", inputs_for(False, **endless), path, save_strategy="no", **options)
        assert resumed.model.seen == expected[step:]


def test_an_untested_transformers_is_refused_when_the_trainer_is_built(monkeypatch):
    monkeypatch.setattr("webloader.huggingface.trainer.transformers.__version__", "4.57.1")
    with pytest.raises(LoaderError, match=r"transformers 4\.57\.1.*pip install"):
        trainer_for("trainer-old")


def test_gather_for_metrics_takes_tensors_and_text_together():
    accelerator, found = Accelerator(cpu=True), []
    for labels, keys in prepare(accelerator, loader_for(False, fields="cls __key__")):
        both = accelerator.gather_for_metrics((labels, keys))
        named = accelerator.gather_for_metrics({"array": labels.numpy(), "keys": tuple(keys), "more": [labels, keys]})
        assert both[0].tolist() == named["array"].tolist() == named["more"][0].tolist()
        assert both[1] == named["keys"] == named["more"][1] == [f"{n:05d}" for n in both[0]]
        found += both[0].tolist()
    assert sorted(found) == SAMPLES


def test_other_datasets_work_as_before_and_mistakes_are_named():
    rows = [{"labels": n} for n in SAMPLES]
    plain = train("trainer-plain", rows, more={"eval_dataset": rows}, num_train_epochs=1)
    assert set(of_all_ranks([n for batch in plain.model.seen for n in batch])) == set(SAMPLES)
    assert "eval_loss" in plain.evaluate()
    path = folder_for("trainer-plain") / "checkpoint-1"
    with pytest.raises(StateError, match="ignore_data_skip=True"):
        train("trainer-mistaken", inputs_for(True), path)
    assert train("trainer-mistaken", inputs_for(True), path, ignore_data_skip=True, max_steps=2).model.seen
    with pytest.raises(TypeError, match="dicts of the model's arguments"):
        train("trainer-mistaken", loader_for(True))


@with_and_without_length
def test_gather_for_metrics_gives_every_sample_once(counted):
    accelerator = Accelerator(cpu=True)
    loader, theirs = prepare(accelerator, loader_for(counted)), accelerator.prepare(DataLoader(SAMPLES, 4))
    tensors, objects = [], []
    for (labels,) in accelerator.prepare(loader):
        found = accelerator.gather_for_metrics({"rows": labels[:, None], "scalar": labels.sum()})
        assert found["scalar"].numel() == RANKS
        tensors += found["rows"][:, 0].tolist()
        objects += accelerator.gather_for_metrics([str(n) for n in labels.tolist()])
    assert sorted(tensors) == SAMPLES and objects == list(map(str, tensors))
    assert [n for batch in theirs for n in accelerator.gather_for_metrics(batch).tolist()] == SAMPLES


def accelerated(counted, name, resume=None, window=3):
    """Three epochs, saving at each optimizer step. Gives each batch's labels and whether it ended a window."""
    accelerator, model, seen = Accelerator(cpu=True, gradient_accumulation_steps=window), Recorder(), []
    wrapped, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.001, momentum=0.9))
    loader = prepare(accelerator, loader_for(counted))
    if resume:
        accelerator.load_state(resume)
    for epoch in range(loader.loader.state_dict()["epoch"], 3):
        loader.set_epoch(epoch)
        for (labels,) in loader:
            with accelerator.accumulate(wrapped):
                accelerator.backward(wrapped(labels)["loss"])
                optimizer.step()
                optimizer.zero_grad()
            seen.append((labels.tolist(), accelerator.sync_gradients))
            if accelerator.sync_gradients and not resume:
                accelerator.save_state(folder_for(name) / str(len(seen)))
    accelerator.wait_for_everyone()
    return seen, model.weight.item()


@with_and_without_length
def test_accumulate_save_state_and_load_state(counted):
    expected, name = by_plain_loop(counted, 3), f"accelerate-{counted}"
    ends = [following[1] % 3 == 0 for following in expected[1:]] + [True]
    seen, weight = accelerated(counted, name)
    assert seen == list(zip(labels_of(expected), ends, strict=True))
    for step in [n + 1 for n, end in enumerate(ends) if end][:4]:
        assert accelerated(counted, name, folder_for(name) / str(step)) == (seen[step:], weight)


@after_two_ranks
@pytest.mark.parametrize("step", [1, 4, 6])
@pytest.mark.parametrize("window", [1, 2])
def test_one_rank_finishes_the_epochs_that_two_began(step, window):
    path = folder_for("trainer-True-num_train_epochs-1", 2) / f"checkpoint-{step}"
    assert len(json.loads((path / "webloader.json").read_text())["states"]) == 2
    options = {"num_train_epochs": 3, "gradient_accumulation_steps": window, "save_strategy": "no"}
    trainer = train("trainer-resized", inputs_for(True), path, **options)
    expected = in_turns_of_two_ranks(3)[2 * step :]
    assert trainer.model.seen == expected
    assert trainer.state.global_step == trainer.state.max_steps and trainer.lr_scheduler.get_last_lr()[0] == 0


@after_two_ranks
def test_one_accelerator_goes_on_with_the_batches_of_two():
    seen, _ = accelerated(True, "", folder_for("accelerate-True", 2) / "3", window=2)
    assert seen == [(labels, n % 2 == 1) for n, labels in enumerate(in_turns_of_two_ranks(3)[6:])]
