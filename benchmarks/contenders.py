"""Each loader, set up as its own documentation advises, doing the same work.

A contender takes a workload and shards, and returns a function that iterates over one epoch of
(data, labels) tensors. Images come in the layout that is cheapest for each.
"""

import io
import multiprocessing
import subprocess
import sys
import tarfile
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import torch

from .corpus import KINDS, SAMPLES

WORKERS = 2
SHUFFLE = {"photos": 1000, "large": 32, "small": 1000, "tokens": 1000}
BATCH = {"photos": 64, "large": 8, "small": 256, "tokens": 256}
CROPPED = ("photos", "large")


def webloader_for(workload, shards, **more):
    from webloader import MultiWebLoader, RandomResizedCrop

    options = {
        "fields": [KINDS[workload][0], "cls"],
        "batch_size": BATCH[workload],
        "shuffle": SHUFFLE[workload],
        "processes": WORKERS,
        "multi_pipe": lambda batches: (tuple(map(torch.from_numpy, batch)) for batch in batches),
    }
    if workload in CROPPED:
        options |= {"decode": "rgb8", "transforms": [RandomResizedCrop(224), None]}
    return MultiWebLoader(shards, **options | more)


def webloader(workload, shards):
    return webloader_for(workload, shards).__iter__


def webdataset(workload, shards, codec="pillow", workers=WORKERS, **options):
    import webdataset as wds
    from PIL import Image
    from torchvision.io import decode_image
    from torchvision.transforms import v2

    crop = v2.RandomResizedCrop(224, antialias=True)

    def with_pillow(data):
        image = Image.open(io.BytesIO(data))
        image = image if image.mode == "RGB" else image.convert("RGB")
        return np.asarray(crop(image)) if workload in CROPPED else np.asarray(image, np.float32) / 255

    def with_torchvision(data):
        image = decode_image(torch.frombuffer(bytearray(data), dtype=torch.uint8), mode="RGB")
        return crop(image) if workload in CROPPED else image / 255

    def array(data):
        return np.lib.format.read_array(io.BytesIO(data))

    decode = array if workload == "tokens" else with_pillow if codec == "pillow" else with_torchvision
    dataset = (
        wds.WebDataset(shards, shardshuffle=len(shards))
        .shuffle(SHUFFLE[workload])
        .to_tuple(KINDS[workload][0], "cls")
        .map_tuple(decode, int)
        .batched(BATCH[workload])
    )
    return torch.utils.data.DataLoader(
        dataset, batch_size=None, num_workers=workers, persistent_workers=True, **options
    ).__iter__


def dali_indexes(shards):
    """DALI wants an index for each shard. Making them is not timed."""
    indexes = [shard.removesuffix(".tar") + ".idx" for shard in shards]
    for shard, index in zip(shards, indexes, strict=True):
        if not Path(index).exists():
            subprocess.run([Path(sys.executable).with_name("wds2idx"), shard, index], check=True, capture_output=True)
    return indexes


def dali(workload, shards):
    from nvidia.dali import fn, pipeline_def, types

    @pipeline_def(batch_size=BATCH[workload], num_threads=WORKERS, device_id=None)
    def graph():
        data, label = fn.readers.webdataset(
            paths=shards,
            index_paths=dali_indexes(shards),
            ext=[KINDS[workload][0], "cls"],
            random_shuffle=True,
            initial_fill=SHUFFLE[workload],
        )
        if workload in CROPPED:
            data = fn.decoders.image_random_crop(data, random_area=[0.08, 1], random_aspect_ratio=[3 / 4, 4 / 3])
            data = fn.resize(data, size=[224, 224], antialias=True)
        elif workload == "small":
            data = fn.decoders.image(data) * types.Constant(1 / 255).float32()
        else:
            data = fn.decoders.numpy(data)
        return data, fn.pad(label, shape=[4])

    pipeline = graph()
    pipeline.build()

    def epoch():
        for _ in range(SAMPLES[workload] // BATCH[workload]):
            data, labels = pipeline.run()
            digits = np.array(labels.as_tensor()).view("S4")[:, 0]
            yield torch.from_dlpack(data.as_tensor()), torch.from_numpy(digits.astype(np.int64))

    return epoch


_members = []


def _decode_many(workload, count):
    import pyspng
    import simplejpeg

    smallest = {"min_height": 1, "min_width": 1} if workload == "large" else {}
    decode = partial(pyspng.load, format="RGB") if workload == "small" else partial(simplejpeg.decode_jpeg, **smallest)
    for data in islice(cycle(_members), count):
        decode(data)
    return count


def codec(workload, shards):
    """The limit: our codec on bytes in memory, with no reading, cropping or batching."""
    with tarfile.open(shards[0]) as tar:
        _members[:] = [tar.extractfile(member).read() for member in tar if not member.name.endswith(".cls")]
    pool = multiprocessing.get_context("fork").Pool(WORKERS)
    tasks = [SAMPLES[workload] // 32] * 32
    return lambda: ((range(count), range(count)) for count in pool.imap(partial(_decode_many, workload), tasks))


CONTENDERS = {
    "webloader": webloader,
    "webdataset, Pillow": webdataset,
    "webdataset, torchvision": partial(webdataset, codec="torchvision"),
    "DALI": dali,
    "codec alone": codec,
}
