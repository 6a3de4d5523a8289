"""Each loader, set up as its own documentation advises, doing the same work.

A contender takes a workload and shards, and returns a function that iterates over one epoch of
(data, labels) tensors. Images come in the layout that is cheapest for each.
"""

import io
import json
import logging
import multiprocessing
import os
import random
import subprocess
import sys
import tarfile
import tempfile
from functools import partial
from itertools import count, cycle, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from .corpus import KINDS, LEAST_SIMILARITY, SAMPLES, tokenizer

WORKERS = 2


class Workload(NamedTuple):
    corpus: str
    batch_size: int
    shuffle: int
    contenders: tuple[str, ...]
    shards: int | None = None  # if not all


_OURS = "webloader", "webloader, Blocks", "webloader, shuffle all"
_WEBDATASET = "webdataset, Pillow", "webdataset, torchvision"
WORKLOADS = {
    "photos": Workload(
        "photos", 64, 1000, ("webloader", "webloader, shuffle all", *_WEBDATASET, "DALI", "SPDL", "codec alone")
    ),
    "large": Workload("large", 8, 32, ("webloader", *_WEBDATASET, "DALI", "codec alone")),
    "small": Workload("small", 256, 1000, (*_OURS, *_WEBDATASET, "DALI", "codec alone")),
    "tokens": Workload("tokens", 256, 1000, (*_OURS, "webdataset", "DALI")),
    "web": Workload("web", 64, 1000, ("webloader", *_WEBDATASET)),
    "recipe": Workload("photos", 64, 1000, ("webloader", "webloader, own crop", "webdataset"), shards=8),
    "normalized": Workload("photos", 64, 1000, ("webloader", "TurboLoader")),
}
BATCH = {name: workload.batch_size for name, workload in WORKLOADS.items()}
SHUFFLE = {name: workload.shuffle for name, workload in WORKLOADS.items()}
CROPPED = ("photos", "large", "web", "normalized")
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def main_field(workload):
    return KINDS[WORKLOADS[workload].corpus][0]


def recipe():
    """An ordinary torchvision recipe for PIL images."""
    from torchvision.transforms import v2

    return [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), v2.RandAugment(), v2.PILToTensor()]


def tokenize():
    """A closure, since a function of this module would make webloader's workers import torch with it."""
    trained = tokenizer()
    return lambda text: np.array(trained.encode(text).ids)


def webloader_for(workload, shards, **more):
    from webloader import MultiWebLoader, RandomResizedCrop, normalize

    options = {
        "fields": [main_field(workload), "cls"],
        "batch_size": BATCH[workload],
        "shuffle": SHUFFLE[workload],
        "processes": WORKERS,
        "multi_pipe": lambda batches: (tuple(map(torch.from_numpy, batch)) for batch in batches),
    }
    if workload in CROPPED:
        options |= {"decode": "rgb8", "transforms": [RandomResizedCrop(224), None]}
    if workload == "web":
        logging.getLogger("webloader").setLevel(logging.ERROR)  # the peer skips silently too
        options |= {
            "select": lambda sample: sample["json"]["similarity"] > LEAST_SIMILARITY,
            "errors": "skip",
            "fields": {"image": "jpg", "text": "txt"},
            "transforms": {"image": RandomResizedCrop(224), "text": tokenize()},
            "multi_pipe": lambda batches: (tuple(map(torch.from_numpy, batch.values())) for batch in batches),
        }
    elif workload == "recipe":
        options |= {"decode": "PIL", "transforms": [recipe(), None], "converters": "torch", "multi_pipe": None}
    elif workload == "normalized":
        options |= {"converters": "torch", "multi_pipe": normalize(MEAN, STD)}
    return MultiWebLoader(shards, **options | more)


def webloader(workload, shards, **more):
    return webloader_for(workload, shards, **more).__iter__


def webloader_with_own_crop(workload, shards):
    from webloader import RandomResizedCrop

    return webloader(workload, shards, transforms=[[RandomResizedCrop(224, flip=0.5), *recipe()[2:]], None])


def webloader_with_blocks(workload, shards):
    from webloader import Blocks

    return webloader(workload, shards, shuffle=Blocks())


def webloader_index(workload, shards):
    """A first batch makes the index, which later loaders find."""
    from webloader import Blocks

    with webloader_for(workload, shards, shuffle=Blocks()) as loader:
        next(iter(loader))


def webdataset(workload, shards, codec="pillow", workers=WORKERS, **options):
    import webdataset as wds
    from PIL import Image
    from torchvision.io import decode_image
    from torchvision.transforms import v2

    crop, augment = v2.RandomResizedCrop(224, antialias=True), v2.Compose(recipe())

    def with_pillow(data):
        image = Image.open(io.BytesIO(data))
        image = image if image.mode == "RGB" else image.convert("RGB")
        if workload == "recipe":
            return augment(image)
        return np.asarray(crop(image)) if workload in CROPPED else np.asarray(image, np.float32) / 255

    def with_torchvision(data):
        image = decode_image(torch.frombuffer(bytearray(data), dtype=torch.uint8), mode="RGB")
        return crop(image) if workload in CROPPED else image / 255

    def array(data):
        return np.lib.format.read_array(io.BytesIO(data))

    decode = array if workload == "tokens" else with_pillow if codec == "pillow" else with_torchvision
    dataset = wds.WebDataset(shards, shardshuffle=len(shards))
    if workload == "web":
        encode = tokenize()
        dataset = (
            dataset.select(lambda sample: json.loads(sample["json"])["similarity"] > LEAST_SIMILARITY)
            .shuffle(SHUFFLE[workload])
            .to_tuple("jpg", "txt")
            .map_tuple(decode, lambda text: encode(text.decode()), handler=wds.ignore_and_continue)
        )
    else:
        dataset = dataset.shuffle(SHUFFLE[workload]).to_tuple(main_field(workload), "cls").map_tuple(decode, int)
    dataset = dataset.batched(BATCH[workload])
    return torch.utils.data.DataLoader(
        dataset, batch_size=None, num_workers=workers, persistent_workers=True, **options
    ).__iter__


def litdata(workload, shards, server, scratch):
    """From a server of the corpus's folder, which stands for S3, in its own format. Each epoch has an empty cache."""
    os.environ |= {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy", "AWS_DEFAULT_REGION": "us-east-1"}
    os.environ |= {"AWS_ENDPOINT_URL": server, "AWS_EC2_METADATA_DISABLED": "true"}
    os.environ |= {"LITDATA_DISABLE_VERSION_CHECK": "1", "DO_NOT_TRACK": "1"}
    from litdata import StreamingDataLoader, StreamingDataset
    from litdata.streaming import downloader
    from litdata.streaming.cache import Cache
    from torchvision.io import decode_image
    from torchvision.transforms import v2

    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # it has no setting for a server without TLS
    folder, crop = Path(shards[0]).with_name("litdata"), v2.RandomResizedCrop(224, antialias=True)
    if not (folder / "index.json").exists():
        folder.mkdir(exist_ok=True)
        chunks, numbers = Cache(str(folder), chunk_bytes="64MB"), count()
        for shard in shards:
            with tarfile.open(shard) as tar:
                members = [tar.extractfile(member).read() for member in tar]
            for label, image in zip(members[::2], members[1::2], strict=True):
                chunks[next(numbers)] = image, int(label)
        chunks.done(), chunks.merge()

    def decoded(sample):
        return crop(decode_image(torch.frombuffer(bytearray(sample[0]), dtype=torch.uint8), mode="RGB")), sample[1]

    def epoch():
        options = {"cache_dir": tempfile.mkdtemp(dir=scratch), "storage_options": {"endpoint_url": server}}
        dataset = StreamingDataset(f"s3://{folder.parent.name}/litdata", shuffle=True, transform=decoded, **options)
        yield from StreamingDataLoader(dataset, batch_size=BATCH[workload], num_workers=WORKERS)

    return epoch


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
            ext=[main_field(workload), "cls"],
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


def spdl(workload, shards):
    """Threads that decode, crop and resize with the system's FFmpeg. Only the shards are shuffled."""
    import spdl.io
    from spdl.pipeline import PipelineBuilder

    def samples():
        for shard in random.sample(shards, len(shards)):
            with open(shard, "rb") as file:
                members = (data for name, data in spdl.io.iter_tarfile(file) if "PaxHeader" not in name)
                yield from zip(members, members, strict=True)

    def cropped(image):
        area, ratio = random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
        width, height = f"min(iw,sqrt(iw*ih*{area * ratio}))", f"min(ih,sqrt(iw*ih*{area / ratio}))"
        crop = f"crop='{width}':'{height}':(iw-ow)*{random.random()}:(ih-oh)*{random.random()}"
        filters = f"{crop},scale=224:224:flags=bilinear,format=pix_fmts=rgb24"
        return spdl.io.decode_packets(spdl.io.demux_image(image), filter_desc=filters)

    def batch(rows):
        images = spdl.io.to_torch(spdl.io.convert_frames([cropped(image) for _, image in rows]))
        return images, torch.tensor([int(label) for label, _ in rows])

    def epoch():
        stages = PipelineBuilder().add_source(samples()).aggregate(BATCH[workload]).pipe(batch, concurrency=WORKERS)
        pipeline = stages.add_sink(4).build(num_threads=WORKERS)
        with pipeline.auto_stop():
            yield from pipeline.get_iterator(timeout=60)

    return epoch


def turboloader_archive(shards):
    """TurboLoader wants one tar of JPEGs, and the labels in an array. Making them is not timed."""
    archive = Path(shards[0]).parent / "joined" / "all.tar"
    labels = archive.with_suffix(".npy")
    if not labels.exists():
        archive.parent.mkdir(exist_ok=True)
        found = []
        with tarfile.open(archive, "w", format=tarfile.USTAR_FORMAT) as joined:
            for shard in shards:
                with tarfile.open(shard) as tar:
                    for member in tar:
                        if member.name.endswith(".cls"):
                            found.append(int(tar.extractfile(member).read()))
                        else:
                            joined.addfile(member, tar.extractfile(member))
        np.save(labels, found)
    return str(archive), np.load(labels)


def turboloader(workload, shards):
    import turboloader

    archive, labels = turboloader_archive(shards)
    loader = turboloader.DataLoader(
        archive,
        batch_size=BATCH[workload],
        num_workers=WORKERS,
        image_size=224,
        output_format="pytorch",
        transform=turboloader.ImageNetNormalize(),
        shuffle=True,
        train_aug=True,
        hflip_prob=0,
        antialias=True,
        pin_memory=True,  # which, also without a GPU, reuses a ring of batches
    )
    epochs = count()

    def epoch():
        loader.set_epoch(next(epochs))
        for images, facts in loader:
            yield images, torch.from_numpy(labels[facts["indices"]])

    return epoch


_members = []


def _decode_many(workload, samples):
    import pyspng
    import simplejpeg

    smallest = {"min_height": 1, "min_width": 1} if workload == "large" else {}
    decode = partial(pyspng.load, format="RGB") if workload == "small" else partial(simplejpeg.decode_jpeg, **smallest)
    for data in islice(cycle(_members), samples):
        decode(data)
    return samples


def codec(workload, shards):
    """libjpeg-turbo or libspng on whole pictures in memory, with no reading, cropping or batching."""
    with tarfile.open(shards[0]) as tar:
        _members[:] = [tar.extractfile(member).read() for member in tar if not member.name.endswith(".cls")]
    pool = multiprocessing.get_context("fork").Pool(WORKERS)
    tasks = [SAMPLES[workload] // 32] * 32
    return lambda: ((range(done), range(done)) for done in pool.imap(partial(_decode_many, workload), tasks))


CONTENDERS = {
    "webloader": webloader,
    "webloader, Blocks": webloader_with_blocks,
    "webloader, shuffle all": partial(webloader, shuffle="all"),
    "webloader, own crop": webloader_with_own_crop,
    "webdataset": webdataset,
    "webdataset, Pillow": webdataset,
    "webdataset, torchvision": partial(webdataset, codec="torchvision"),
    "DALI": dali,
    "SPDL": spdl,
    "TurboLoader": turboloader,
    "codec alone": codec,
}
