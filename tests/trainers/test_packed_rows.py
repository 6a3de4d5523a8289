"""Under Transformers, the loss of a `Fit` batch is that of its samples run one by one."""

import numpy as np
import pytest
from helpers import write_tar

from webloader import Fit, LoaderError, MultiWebLoader, SampleError, WebLoader

TEXTS = [np.random.default_rng(n).integers(3, 60, length).tolist() for n, length in enumerate([9, 7, 5, 11, 6, 8])]
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
LANGUAGE = SIZES | {"vocab_size": 64, "num_key_value_heads": 4, "initializer_range": 0.3}


@pytest.fixture
def fitted(tmp_path):
    def loader(make=WebLoader, mask=1, **options):
        def tokenize(sample, texts=TEXTS):
            ids = texts[sample["cls"]]
            return {"input_ids": ids, "attention_mask": [1] * (len(ids) - 1) + [mask], "labels": ids}

        shard = write_tar(tmp_path / "x.tar", [(f"{n}.cls", b"%d" % n) for n in range(len(TEXTS))])
        return make(shard, map=tokenize, batching=Fit(24), batch_size=3, converters="torch", **options)

    return loader


def tiny(family, **options):
    """A model, and the loss that it should have."""
    import torch
    import transformers

    torch.manual_seed(0)
    if family == "llava":
        vision = SIZES | {"model_type": "clip_vision_model", "image_size": 32, "patch_size": 16}
        config = transformers.LlavaConfig(vision_config=vision, text_config=dict(LANGUAGE), image_token_index=63)
        model = transformers.LlavaForConditionalGeneration(config)
    else:
        config = transformers.AutoConfig.for_model(family, **LANGUAGE | options)
        model = transformers.AutoModelForCausalLM.from_config(config)
    losses = [model.eval()(input_ids=ids, labels=ids).loss.item() for ids in (torch.tensor([text]) for text in TEXTS)]
    return model, pytest.approx(np.average(losses, weights=[len(text) - 1 for text in TEXTS]), abs=1e-4)


def test_a_batch_can_be_moved_and_given_to_the_model_as_it_is(fitted):
    model, right = tiny("llama")
    with fitted(MultiWebLoader, processes=1) as loader:
        (batch,) = loader
    assert model.config.use_cache and model(**{name: v.to("cpu") for name, v in batch.items()}).loss.item() == right


def test_the_ends_of_the_samples_are_as_flash_attention_takes_them(fitted):
    import torch

    (batch,) = fitted()
    starts = (batch["position_ids"].flatten() == 0).nonzero().flatten().tolist()
    for side in "qk":
        ends = batch[f"cu_seq_lens_{side}"]
        assert ends.dtype == torch.int32 and ends.tolist() == [*starts, batch["input_ids"].numel()]
        assert batch[f"max_length_{side}"] == ends.diff().max() and len(batch["input_ids"]) > 1


def test_a_mask_with_zeros_is_refused(fitted):
    with pytest.raises(SampleError, match="Tokenize without padding"):
        list(fitted(mask=0))


def trained(model, loader, tmp_path):
    from transformers import TrainingArguments

    from webloader.huggingface import Trainer

    arguments = TrainingArguments(tmp_path, max_steps=1, learning_rate=0, use_cpu=True, save_strategy="no")
    return Trainer(model, arguments, train_dataset=loader).train().training_loss


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", ["llama", "llava", "mixtral"])
def test_the_trainer_trains_a_model_that_keeps_samples_apart(fitted, tmp_path, family):
    model, right = tiny(family)
    assert trained(model, fitted(), tmp_path) == right


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", ["mpt", "bloom", "mamba"])
@pytest.mark.parametrize("spread", [0.3, 0.02])
def test_the_trainer_refuses_one_that_does_not(fitted, tmp_path, family, spread):
    with pytest.raises(LoaderError, match="see each other"):
        trained(tiny(family, initializer_range=spread)[0], fitted(), tmp_path)
