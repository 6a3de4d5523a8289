"""An image and its mask, cropped and flipped together in `map`."""

import random
import tempfile

import numpy as np

from webloader import MultiWebLoader, RandomResizedCrop, TarWriter

CLASSES = np.array([0, 7, 15], np.uint8)
for_images = RandomResizedCrop(32, flip=0.5)
for_masks = RandomResizedCrop(32, flip=0.5, interpolation="nearest")  # any other filter would invent classes


def augment(sample):
    # The loader seeds `random` for each task, so these crops repeat with the seed and survive a resume.
    before = random.getstate()
    sample["png"] = for_images(sample["png"])
    random.setstate(before)  # the same draws give the same box
    sample["mask.png"] = for_masks(sample["mask.png"])
    return sample


with tempfile.TemporaryDirectory() as folder:
    with TarWriter(f"{folder}/scenes.tar") as shard:
        for n in range(8):
            regions = np.random.default_rng(n).integers(3, size=(4, 4)).repeat(24, 0).repeat(32, 1)
            shard.write({"__key__": n, "png": np.eye(3)[regions], "mask.png": CLASSES[regions]})  # a colour a class

    loader = MultiWebLoader(
        folder,
        fields="png mask.png",
        decoders={"mask.png": "raw"},  # class numbers as stored, not colours
        map=augment,
        batch_size=4,
        converters="torch",
    )
    for images, masks in loader:
        aligned = (CLASSES[images.argmax(1)] == masks.numpy()).mean() > 0.97
        print(tuple(images.shape), tuple(masks.shape), "aligned:", aligned, "classes:", masks.unique().tolist())
