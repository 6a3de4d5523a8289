"""Text-to-image: batches of one aspect ratio, with new captions joined from a table. Needs the `parquet` extra."""

import tempfile

import pyarrow.parquet
from PIL import Image

from webloader import Buckets, MultiWebLoader, RandomResizedCrop, Source, TarWriter

SIZES = [(64, 64), (48, 80), (80, 48)]  # height and width


def nearest_size(sample):
    height, width = sample.shape("jpg")  # from the header: nothing is decoded to choose a bucket
    return min(SIZES, key=lambda size: abs(size[1] / size[0] - width / height))


def crop(sample):
    height, width = nearest_size(sample)
    sample["jpg"] = RandomResizedCrop((height, width), (0.8, 1), (width / height,) * 2)(sample["jpg"])
    return sample


with tempfile.TemporaryDirectory() as folder:
    with TarWriter(f"{folder}/00000.tar") as shard:
        for n in range(12):
            size = [(200, 210), (300, 170), (160, 280)][n % 3]
            shard.write({"__key__": f"{n:09d}", "jpg": Image.new("RGB", size, "teal"), "txt": "IMG_0001"})
    captions = {"key": [f"{n:09d}" for n in range(12)], "txt": [f"a teal rectangle, number {n}" for n in range(12)]}
    pyarrow.parquet.write_table(pyarrow.table(captions), f"{folder}/captions.parquet")

    loader = MultiWebLoader(
        Source(folder, join=f"{folder}/captions.parquet"),  # its column `txt` replaces the stored captions
        batching=Buckets(nearest_size),
        batch_size=4,
        decode="rgb8",
        map=crop,
        fields={"pixel_values": "jpg", "caption": "txt"},
        converters="torch",
    )
    for batch in loader:
        print(tuple(batch["pixel_values"].shape), batch["caption"][0])
