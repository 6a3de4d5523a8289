"""An image and its mask, cropped and flipped together."""

import tempfile

import numpy as np

from webloader import MultiWebLoader, RandomResizedCrop, TarWriter

CLASSES = np.array([0, 7, 15], np.uint8)

with tempfile.TemporaryDirectory() as folder:
    with TarWriter(f"{folder}/scenes.tar") as shard:
        for n in range(8):
            regions = np.random.default_rng(n).integers(3, size=(4, 4)).repeat(24, 0).repeat(32, 1)
            shard.write({"__key__": n, "png": np.eye(3)[regions], "mask.png": CLASSES[regions]})  # a colour a class

    loader = MultiWebLoader(
        folder,
        fields="png mask.png",
        decoders={"mask.png": "raw"},  # class numbers as stored, not colours
        transforms=RandomResizedCrop(32, flip=0.5),  # one box for both, and no classes are blended
        batch_size=4,
        converters="torch",
    )
    for images, masks in loader:
        aligned = (CLASSES[images.argmax(1)] == masks.numpy()).mean() > 0.97
        print(tuple(images.shape), tuple(masks.shape), "aligned:", aligned, "classes:", masks.unique().tolist())
