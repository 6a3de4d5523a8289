"""The benchmark's shards, built once under benchmarks/data.

Pictures are cut from photographs in scikit-image that are in the public domain or CC0: by NASA,
SpaceX, Rachel Michetti, Stefan van der Walt and the Center for Microscopy and Molecular Imaging.
"""

import gzip
import hashlib
import io
import json
import shutil
import subprocess
import sys
import tarfile
from functools import cache
from itertools import cycle
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

DATA = Path(__file__).parent / "data"
SHARDS = 16
SAMPLES = {"photos": 4096, "large": 128, "small": 131_072, "tokens": 262_144, "web": 12_288}
LEAST_SIMILARITY = 0.3


@cache
def photographs():
    try:
        from skimage import data
    except ImportError:  # as on a GPU machine with no network
        print("scikit-image is absent, so the pictures are cut from smooth noise.")
        layers = np.random.default_rng(0).integers(256, size=(5, 48, 64, 3), dtype=np.uint8)
        return [Image.fromarray(layer).resize((600, 450), Image.Resampling.BICUBIC) for layer in layers]

    sources = data.astronaut, data.coffee, data.chelsea, data.rocket, data.immunohistochemistry
    return [Image.fromarray(source()) for source in sources]


def view(rng, size, least=0.7):
    source = photographs()[rng.integers(len(photographs()))]
    width, height = (side * rng.uniform(least, 1) for side in source.size)
    left, top = rng.uniform(0, source.width - width), rng.uniform(0, source.height - height)
    return source.resize(size, Image.Resampling.BICUBIC, (left, top, left + width, top + height))


def grainy(rng, image, strength):
    """Resampling smooths away the sensor noise that makes real JPEGs large and slow."""
    pixels = np.asarray(image) + strength * rng.standard_normal((image.height, image.width, 1), np.float32)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def saved(image, *args, **options):
    file = io.BytesIO()
    image.save(file, *args, **options)
    return file.getvalue()


def photo(rng):
    """Like ImageNet's: 110 KB and 0.2 megapixels on average, mostly 4:4:4, a fifth 4:2:0, a few grey."""
    size = [(500, 375), (375, 500), (500, 333), (500, 500), (640, 480)][rng.choice(5, p=[0.45, 0.2, 0.15, 0.1, 0.1])]
    image, kind = grainy(rng, view(rng, size), 1.7), rng.random()
    subsampling = 0 if kind < 0.78 else 2 if kind < 0.98 else 1
    return saved(image.convert("L") if kind < 0.02 else image, "JPEG", quality=96, subsampling=subsampling)


def large(rng):
    """Like a phone's: 12 megapixels, 4:2:0, about 3 MB."""
    image = Image.new("RGB", (4000, 3000))
    for tile in range(16):
        image.paste(view(rng, (1000, 750)), (tile % 4 * 1000, tile // 4 * 750))
    return saved(grainy(rng, image, 2), "JPEG", quality=92, subsampling=2)


def small(rng):
    return saved(view(rng, (32, 32), least=0.2), "PNG")


def thumbnail(rng):
    """As img2dataset makes it by default: fitted into 256×256 on white, at quality 95."""
    size = [(256, 256), (256, 192), (192, 256), (256, 170)][rng.integers(4)]
    return saved(ImageOps.pad(grainy(rng, view(rng, size), 1.7), (256, 256), color="white"), "JPEG", quality=95)


def tokens(rng):
    file = io.BytesIO()
    np.save(file, rng.integers(50_000, size=2048, dtype=np.int32))
    return file.getvalue()


# The field, its maker, and how many different members are made. They repeat too far apart for gzip to see.
KINDS = {
    "photos": ("jpg", photo, 512),
    "large": ("jpg", large, 8),
    "small": ("png", small, 2048),
    "tokens": ("npy", tokens, 2048),
    "web": ("jpg", thumbnail, 512),
}


@cache
def captions():
    """One for each web sample, of invented words whose frequencies fall off as real ones do."""
    rng, syllables = np.random.default_rng(0), [first + second for first in "bdfgklmnprstvz" for second in "aeiou"]
    words = np.array(["".join(rng.choice(syllables, rng.integers(1, 5))) for _ in range(20_000)])
    picks = (rng.zipf(1.2, rng.integers(4, 24)) % len(words) for _ in range(SAMPLES["web"]))
    return [" ".join(words[picked]).capitalize() for picked in picks]


def similarity(n):
    """Above LEAST_SIMILARITY for 30% of the samples, which are spread through every shard."""
    return round(LEAST_SIMILARITY + 0.2 * (n * 0.618034 % 1 - 0.7), 6)


def is_broken(n):
    return n % 251 == 7


def labelled(n, field, data):
    return f"{n:07d}", {"cls": b"%d" % (n % 1000), field: data}


def captioned(n, field, data):
    """With img2dataset's keys, members and record. A broken image is half a download, or an error page."""
    key, caption = "{:05d}{:04d}".format(*divmod(n, SAMPLES["web"] // SHARDS)), captions()[n]
    record = {
        "similarity": similarity(n),
        "caption": caption,
        "url": f"https://example.com/images/{key}.jpg",
        "key": key,
        "status": "success",
        "error_message": None,
        "width": 256,
        "height": 256,
        "original_width": 800,
        "original_height": 600,
        "exif": "{}",
        "sha256": hashlib.sha256(data).hexdigest(),
    }
    if is_broken(n):
        data = data[: len(data) // 2] if n % 2 else b"<html>Not found</html>"
    return key, {field: data, "json": json.dumps(record, indent=4).encode(), "txt": caption.encode()}


def usable(workload, shard_count):
    """How many samples a loader should deliver from the first shards."""
    stored = range(SAMPLES[workload] * shard_count // SHARDS)
    if workload != "web":
        return len(stored)
    return sum(similarity(n) > LEAST_SIMILARITY and not is_broken(n) for n in stored)


def train_tokenizer(path):
    """Byte pairs, padded to CLIP's 77 tokens."""
    from tokenizers import ByteLevelBPETokenizer

    learner = ByteLevelBPETokenizer(lowercase=True)
    learner.train_from_iterator(captions(), vocab_size=8000, special_tokens=["[PAD]"], show_progress=False)
    learner.enable_truncation(77)
    learner.enable_padding(length=77)
    learner.save(str(path))


def tokenizer():
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(DATA / "web" / "tokenizer.json"))


def write_shard(path, samples):
    """As webdataset's writer does: a fractional time gives every member a PAX record."""
    with tarfile.open(path, "w") as tar:
        for key, members in samples:
            for field, data in members.items():
                header = tarfile.TarInfo(f"{key}.{field}")
                header.size, header.mtime = len(data), 1_700_000_000.123456
                tar.addfile(header, io.BytesIO(data))


def shards(workload, suffix=".tar", photos=None):
    """The paths of a workload's shards. `photos` is a folder of JPEGs to use instead of ours."""
    own = photos is not None and workload == "photos"
    tag = "-" + hashlib.sha256(bytes(Path(photos).resolve())).hexdigest()[:8] if own else ""
    folder = DATA / f"{workload}{tag}"
    if not (folder / "complete").exists():
        field, make, distinct = KINDS[workload]
        rng = np.random.default_rng(0)
        members = cycle(own_photos(photos) if own else [make(rng) for _ in range(distinct)])
        sample = captioned if workload == "web" else labelled
        folder.mkdir(parents=True, exist_ok=True)
        for shard in range(SHARDS):
            keys = range(shard * SAMPLES[workload] // SHARDS, (shard + 1) * SAMPLES[workload] // SHARDS)
            path = folder / f"{shard:02d}.tar"
            write_shard(path, (sample(n, field, next(members)) for n in keys))
        if workload == "web":
            train_tokenizer(folder / "tokenizer.json")
        (folder / "complete").touch()
    paths = sorted(folder.glob("*.tar"))
    for path in paths if suffix == ".tgz" else ():
        if not path.with_suffix(suffix).exists():
            with open(path, "rb") as plain, gzip.open(folder / "unfinished", "wb", 6) as packed:
                shutil.copyfileobj(plain, packed)
            (folder / "unfinished").rename(path.with_suffix(suffix))
    return [str(path.with_suffix(suffix)) for path in paths]


def indexed(paths, manifest):
    """Write a manifest with an index, and return its path."""
    command = [sys.executable, "-m", "webloader", "index", *map(str, paths), "-o", str(manifest), "--offsets"]
    subprocess.run([*command, "--overwrite"], check=True, capture_output=True)
    return str(manifest)


def manifest(workload, suffix):
    """Of a whole corpus, beside its shards."""
    paths = shards(workload, suffix)
    return indexed(paths, Path(paths[0]).with_name(f"{suffix[1:]}.json"))


def own_photos(folder):
    paths = sorted(path for path in Path(folder).rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    if not paths:
        raise SystemExit(f"{folder} holds no .jpg files.")
    return [path.read_bytes() for path in paths[: SAMPLES["photos"]]]
