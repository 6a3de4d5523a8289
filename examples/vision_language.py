"""A vision-language model, on a mix that moves from captions to pages with several images, with text throughout.

python examples/vision_language.py FOLDER    # or under torchrun; a second run goes on from the last checkpoint
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image
from transformers import LlavaConfig, LlavaForConditionalGeneration, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

from webloader import CenterCrop, Fit, MultiWebLoader, Source, TarWriter
from webloader.huggingface import Trainer

IMAGE, TOKENS_AN_IMAGE = 0, 4
folder = Path(sys.argv[1])
arguments = TrainingArguments(folder, max_steps=8, save_steps=4, ddp_find_unused_parameters=True, use_cpu=True)

# Stand-ins for your shards, and for `from_pretrained`.
with arguments.main_process_first():
    for name, colours in {"captions": ["red"], "pages": ["red", "green", "blue"], "text": []}.items():
        if not (folder / f"{name}.tar").exists():
            with TarWriter(folder / f"{name}.tar") as shard:
                for n in range(40):
                    images = {f"{i}.jpg": Image.new("RGB", (60, 40 + n), colour) for i, colour in enumerate(colours)}
                    text = "".join(f"<image> is {colour}. " for colour in colours) + f"That was number {n}."
                    shard.write({"__key__": n, "txt": text, **images})
set_seed(0)
sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
vision = {"model_type": "clip_vision_model", "image_size": 32, "patch_size": 16, **sizes}
language = {"model_type": "llama", "vocab_size": 256, **sizes}
model = LlavaForConditionalGeneration(
    LlavaConfig(vision_config=vision, text_config=language, image_token_index=IMAGE, vision_feature_layer=-1)
)
if checkpoint := get_last_checkpoint(folder):  # LLaVA's weights are saved under older names, which only this knows
    model = LlavaForConditionalGeneration.from_pretrained(checkpoint)


def tokenize(sample):
    ids = np.array(list(sample["txt"].replace("<image>", chr(IMAGE) * TOKENS_AN_IMAGE).encode()))
    sample["ids"], sample["labels"] = ids, np.where(ids == IMAGE, -100, ids)
    return sample


def stack_images(of_each_sample):
    """They come in the order of their tokens."""
    images = [image for images in of_each_sample for image in images or []]
    return np.stack(images).transpose(0, 3, 1, 2) / np.float32(255) if images else None


loader = MultiWebLoader(
    {
        "captions": Source(folder / "captions.tar", weight={0: 8, 32: 1}),  # from 32 samples on, the weight is 1
        "pages": Source(folder / "pages.tar", weight={0: 0, 32: 7}),
        "text": Source(folder / "text.tar", weight=2),
    },
    epochs=None,
    shuffle=True,
    map=tokenize,
    decode="rgb8",
    fields={"input_ids": "ids", "labels": "labels", "pixel_values": "*.jpg?"},
    transforms={"pixel_values": CenterCrop(32, resize=32)},
    batching=Fit(128, buffer=16, fill={"input_ids": ord(" ")}),  # the default, 0, is this model's image token
    batch_size=2,
    batch_transforms={"pixel_values": stack_images},
)
trainer = Trainer(model, arguments, train_dataset=loader)
trainer.train(checkpoint)
print({name: source["samples"] for name, source in loader.stats().sources.items()})
