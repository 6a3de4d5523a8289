"""An image and its mask, cropped and flipped together in a `pipeline`."""

import random
import tempfile

import numpy as np

from webloader import MultiWebLoader, TarWriter

SIZE = 32


def augment(samples):
    # The loader seeds `random` for each task, so these crops repeat with the seed and survive a resume.
    for sample in samples:
        top, left = (random.randint(0, side - SIZE) for side in sample["mask.png"].shape)
        step = random.choice([1, -1])
        yield {field: sample[field][top : top + SIZE, left : left + SIZE][:, ::step] for field in ("png", "mask.png")}


with tempfile.TemporaryDirectory() as folder:
    with TarWriter(f"{folder}/scenes.tar") as shard:
        for n in range(8):
            mask = np.random.default_rng(n).integers(3, size=(48, 64), dtype=np.uint8)
            shard.write({"__key__": n, "png": np.eye(3)[mask], "mask.png": mask})  # each class in its own colour

    loader = MultiWebLoader(
        folder,
        fields="png mask.png",
        decoders={"mask.png": "raw"},  # class numbers as stored, not colours
        pipeline=augment,
        batch_size=4,
        converters="torch",
    )
    for images, masks in loader:
        print(tuple(images.shape), tuple(masks.shape), "aligned:", bool((images.argmax(1) == masks).all()))
