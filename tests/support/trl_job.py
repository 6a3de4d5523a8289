"""Run by test_trainers.py, on two ranks and on one."""

import datasets
import numpy as np
import pytest
import torch
import trl
from helpers import write_rows
from tokenizers import Tokenizer, models, pre_tokenizers
from trainer_data import RANKS, folder_for
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from webloader import Fit, MultiWebLoader, WebLoader
from webloader.huggingface import Trainer

COUNT = 21
WORDS = ["<pad>", "<eos>", "user", "assistant", *map(str, range(COUNT + 9))]
TEMPLATE = "{% for m in messages %}{{ m.role }} {{ m.content }} <eos> {% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}assistant {% endif %}"


class Recording:
    def training_step(self, model, inputs, *arguments):
        vars(self).setdefault("seen", []).append(
            {name: value.tolist() for name, value in inputs.items() if torch.is_tensor(value)}
        )
        return super().training_step(model, inputs, *arguments)


class SFTTrainer(Recording, Trainer, trl.SFTTrainer):
    pass


class DPOTrainer(Recording, Trainer, trl.DPOTrainer):
    pass


def words(n, more=0):
    return " ".join(str(n + step) for step in range(1 + (n + more) % 4))


def said(role, text):
    return [{"role": role, "content": text}]


ROWS = {
    "text": lambda n: {"text": words(n)},
    "messages": lambda n: {"messages": said("user", words(n)) + said("assistant", words(n, 1))},
    "completion": lambda n: {"prompt": words(n), "completion": " " + words(n, 1)},
    "input_ids": lambda n: {"input_ids": list(range(4 + n, 6 + n + n % 3))},
    "preference": lambda n: {
        "prompt": said("user", words(n)),
        "chosen": said("assistant", "1 " + words(n, 1)),
        "rejected": said("assistant", "2"),
    },
}


def tokenizer():
    inner = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<pad>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<pad>", eos_token="<eos>", chat_template=TEMPLATE)


def model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    return LlamaForCausalLM(LlamaConfig(vocab_size=len(WORDS), **sizes))


def file_of(kind, tmp_path):
    return write_rows(tmp_path / "rows.parquet", list(map(ROWS[kind], range(COUNT))), 5)


def trainer_for(kind, dataset, evaluated=None, base=None, **options):
    options = {"save_steps": 1, "learning_rate": 0.01, "disable_tqdm": True, "logging_strategy": "no", **options}
    options |= {"use_cpu": True, "bf16": False, "report_to": [], "ddp_backend": "gloo" if RANKS > 1 else None}
    is_dpo = kind == "preference"
    arguments = (trl.DPOConfig if is_dpo else trl.SFTConfig)(
        str(folder_for(f"trl-{kind}")), gradient_checkpointing=False, **options
    )
    given = {"args": arguments, "train_dataset": dataset, "eval_dataset": evaluated, "processing_class": tokenizer()}
    return (base or (DPOTrainer if is_dpo else SFTTrainer))(
        model(), **given | ({"ref_model": model()} if is_dpo else {})
    )


def check_resumes(kind, loader, **options):
    unbroken = trainer_for(kind, loader(), **options)
    unbroken.train()
    unbroken.accelerator.wait_for_everyone()
    resumed = trainer_for(kind, loader(), save_strategy="no", **options)
    resumed.train(str(folder_for(f"trl-{kind}") / "checkpoint-2"))
    assert resumed.seen == unbroken.seen[2:] != []
    assert all(map(torch.equal, resumed.model.parameters(), unbroken.model.parameters()))
    assert not torch.equal(unbroken.model.lm_head.weight, model().lm_head.weight)
    return unbroken


@pytest.mark.parametrize("kind", ROWS)
def test_raw_rows_become_the_batches_that_trl_makes_of_a_dataset(kind, tmp_path):
    file = file_of(kind, tmp_path)
    loader = WebLoader(file, fields="__key__", batch_size=4, shuffle=True, seed=1)
    trainer = check_resumes(kind, lambda: WebLoader(file, batch_size=4, shuffle=True, seed=1), num_train_epochs=2)
    dataset = datasets.Dataset.from_list(list(map(ROWS[kind], range(COUNT))))
    theirs = trainer_for(kind, dataset, base=trl.DPOTrainer if kind == "preference" else trl.SFTTrainer)
    numbers = [[int(key.rpartition("/")[2]) for key in keys] for _ in range(2) for (keys,) in loader]
    expected = [theirs.data_collator([theirs.train_dataset[n] for n in own]) for own in numbers]
    assert trainer.seen == [{name: value.tolist() for name, value in batch.items()} for batch in expected]


def test_batches_that_are_ready_are_taken_as_they_are(tmp_path):
    def with_labels(sample):
        return {"input_ids": sample["input_ids"], "labels": sample["input_ids"]}

    file = file_of("input_ids", tmp_path)
    options = {"map": with_labels, "batching": Fit(8), "batch_size": 1, "shuffle": True, "processes": 0}
    trainer = check_resumes("ready", lambda: MultiWebLoader(file, **options), max_steps=4)
    assert np.shape(trainer.seen[0]["position_ids"]) == (1, 8)


@pytest.mark.parametrize("kind", ["text", "preference"])
def test_evaluation_takes_a_loader(kind, tmp_path):
    loader = WebLoader(file_of(kind, tmp_path), batch_size=4, **{"fields": "text"} if kind == "text" else {})
    trainer = trainer_for(kind, loader, loader)
    loss = trainer.evaluate()["eval_loss"]
    assert (
        loss
        == trainer.evaluate(loader)["eval_loss"]
        == pytest.approx(np.log(2 if kind == "preference" else len(WORDS)), 0.02)
    )
    assert trainer.evaluation_loop(trainer.get_eval_dataloader(), "", True).num_samples == COUNT


@pytest.mark.parametrize("kind", ["completion", "preference"])
def test_rows_with_nothing_to_learn_do_no_harm(kind, tmp_path):
    trainer = trainer_for(
        kind,
        WebLoader(file_of(kind, tmp_path), batch_size=1),
        max_length=1 + 3 * (kind == "preference"),
        max_steps=3,
        save_strategy="no",
    )
    trainer.train()
    assert all(parameter.isfinite().all() for parameter in trainer.model.parameters())


@pytest.mark.skipif(RANKS > 1, reason="TRL has the other ranks wait at a barrier")
def test_packing_names_fit(tmp_path):
    with pytest.raises(ValueError, match="batching=Fit"):
        trainer_for("text", WebLoader(file_of("text", tmp_path), batch_size=4), packing=True)
