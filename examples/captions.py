"""Images with captions, tokenized in the workers through `collate`."""

import tempfile

import numpy as np
from PIL import Image

from webloader import CenterCrop, MultiWebLoader, TarWriter

CAPTIONS = {"red": "a red square", "green": "green", "blue": "a large and very blue square"}
VOCABULARY = {word: n for n, word in enumerate(sorted(set(" ".join(CAPTIONS.values()).split())), 1)}


def tokenizer(texts):
    """Pads to the longest text. A Hugging Face tokenizer with `padding=True` fits in the same place."""
    ids = np.zeros((len(texts), max(len(text.split()) for text in texts)), np.int64)
    for row, text in zip(ids, texts, strict=True):
        row[: len(text.split())] = [VOCABULARY[word] for word in text.split()]
    return {"input_ids": ids, "attention_mask": ids > 0}


def collate(items):
    images, texts = zip(*items, strict=True)
    return {"image": np.stack(images), **tokenizer(texts)}


with tempfile.TemporaryDirectory() as folder:
    with TarWriter(f"{folder}/pairs.tar") as shard:
        for colour, caption in CAPTIONS.items():
            shard.write({"__key__": colour, "jpg": Image.new("RGB", (300, 400), colour), "txt": caption})

    loader = MultiWebLoader(
        folder,
        fields="jpg txt",
        transforms=[CenterCrop(224, resize=256), None],
        batch_size=3,
        collate=collate,
        converters="torch",
    )
    for batch in loader:
        print(tuple(batch["image"].shape), tuple(batch["input_ids"].shape), batch["attention_mask"].sum(1).tolist())
