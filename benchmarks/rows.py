"""Parquet and JSON Lines, against `datasets` streaming under a DataLoader."""

import gzip
import json
import os
import subprocess
import sys
import tempfile
from itertools import cycle, islice

import numpy as np
import torch

from webloader import MultiWebLoader, Pack, RandomResizedCrop, WebLoader

from . import corpus
from .contenders import WORKERS
from .measure import memory, rate, ratios, run_table

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "TOKENIZERS_PARALLELISM": "false"}

FOLDER = corpus.DATA / "rows"
FILES, DOCUMENTS, ROW = 16, 8192, 2048  # documents in each file


def documents(rng):
    """As C4's: about 2 KB of text, a time and an address."""
    words = " ".join(corpus.captions()).split()
    for n, length in enumerate(rng.lognormal(5.3, 0.9, DOCUMENTS).astype(int).clip(5, 20_000)):
        start = rng.integers(len(words) - length)
        text = " ".join(words[start : start + length])
        yield {"text": text, "timestamp": "2019-04-25T12:57:54Z", "url": f"https://example.com/{n}"}


def files(pattern):
    """Written as `datasets` writes them: row groups of 100 pictures, or of 1,000 texts."""
    if not (FOLDER / "complete").exists():
        import datasets

        datasets.disable_progress_bars()
        FOLDER.mkdir(parents=True, exist_ok=True)
        features = datasets.Features(image=datasets.Image(), label=datasets.Value("int64"))
        for n, shard in enumerate(corpus.shards("photos")):
            pairs = WebLoader(shard, fields="jpg cls", decode=False)
            photos = [{"image": {"bytes": jpg, "path": None}, "label": int(cls)} for jpg, cls in pairs]
            datasets.Dataset.from_list(photos, features).to_parquet(FOLDER / f"photos-{n:02d}.parquet", 100)
            texts = list(documents(np.random.default_rng(n)))
            datasets.Dataset.from_list(texts).to_parquet(FOLDER / f"text-{n:02d}.parquet", 1000)
            lines = "".join(json.dumps(text) + "\n" for text in texts)
            (FOLDER / f"text-{n:02d}.jsonl.gz").write_bytes(gzip.compress(lines.encode(), 6))
        (FOLDER / "complete").touch()
    return sorted(map(str, FOLDER.glob(pattern)))


def streamed(paths, *columns):
    import datasets

    kind = "parquet" if paths[0].endswith(".parquet") else "json"
    only = {"columns": list(columns)} if kind == "parquet" else {}
    dataset = datasets.load_dataset(
        kind, data_files=paths, split="train", streaming=True, cache_dir=SCRATCH.name, **only
    )
    return dataset.select_columns(list(columns)).shuffle(seed=0, buffer_size=1000)


def in_data_loader(dataset, batch_size, last):
    loader = torch.utils.data.DataLoader(dataset, batch_size, num_workers=WORKERS, persistent_workers=True)
    return lambda: rate([batch[last]] for batch in loader)


def side_by_side(rounds, theirs, unit="samples", **loaders):
    trials = {name: lambda loader=loader: rate(loader) for name, loader in loaders.items()}
    try:
        for trial in theirs, *trials.values():
            trial()
        base, found = ratios(rounds, theirs, **trials)
    finally:
        for loader in loaders.values():
            loader.close()
    return f"{base * found['ours']:,.0f} {unit}/s, {found['ours']:.2f}× `datasets`", found


def photos(rounds):
    from torchvision.transforms import v2

    crop = v2.Compose([v2.RGB(), v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), v2.PILToTensor()])
    paths = files("photos-*")
    theirs = streamed(paths, "image", "label").map(lambda row: {"image": crop(row["image"])})
    options = {"decode": "rgb8", "transforms": [RandomResizedCrop(224, flip=0.5), None], "converters": "torch"}
    options |= {"shuffle": 1000, "batch_size": 64, "processes": WORKERS}
    result, found = side_by_side(
        rounds,
        in_data_loader(theirs, 64, "label"),
        ours=MultiWebLoader(paths, fields="image label", **options),
        tars=MultiWebLoader(corpus.shards("photos"), fields="jpg cls", **options),
    )
    yield (
        "photos in Parquet, cropped and batched",
        f"{result}; {found['ours'] / found['tars']:.0%} of the rate from tars",
    )


def texts(rounds):
    for suffix in ".jsonl.gz", ".parquet":
        paths, options = files(f"text-*{suffix}"), {"fields": "text", "batch_size": 256, "processes": WORKERS}
        result, found = side_by_side(
            rounds,
            in_data_loader(streamed(paths, "text"), 256, "text"),
            ours=MultiWebLoader(paths, shuffle=1000, **options),
            blocks=MultiWebLoader(paths, shuffle=True, **options),
        )
        yield f"text rows from `{suffix}`, batched", f"{result}; {found['blocks']:.2f}× with `shuffle=True`"


def packed(rounds):
    corpus.shards("web")
    tokenizer, paths = corpus.tokenizer(), files("text-0[0-1].parquet")
    tokenizer.no_padding(), tokenizer.no_truncation()

    def grouped(batch):
        """As Transformers' language-modelling example packs, which drops each batch's remainder."""
        ids = np.concatenate([encoding.ids for encoding in tokenizer.encode_batch_fast(batch["text"])])
        return {"ids": ids[: len(ids) // ROW * ROW].reshape(-1, ROW)}

    def tokenize(text):
        return tokenizer.encode_batch_fast([text])[0].ids

    theirs = streamed(paths, "text").map(grouped, batched=True, remove_columns=["text"])
    options = {"transforms": tokenize, "batching": Pack(ROW), "shuffle": 1000, "batch_size": 8, "processes": WORKERS}
    ours = MultiWebLoader(paths, fields="text", converters="torch", **options)
    yield "text tokenized and packed", side_by_side(rounds, in_data_loader(theirs, 8, "ids"), "rows", ours=ours)[0]


def print_peak_memory(suffix, count, shuffle):
    """In a process of its own, which has loaded neither `datasets` nor any data."""
    paths = list(islice(cycle(files(f"text-*{suffix}")), count))
    with MultiWebLoader(paths, fields="text", shuffle=shuffle, batch_size=256, processes=WORKERS) as loader:
        print(max(memory() for step, _ in enumerate(loader) if step % 100 == 0))


def peak_memory(rounds):
    def peak(*arguments):
        code = f"from benchmarks.rows import print_peak_memory; print_peak_memory{arguments}"
        return int(subprocess.check_output([sys.executable, "-c", code]))

    for suffix in ".jsonl.gz", ".parquet":
        growth = [peak(suffix, 10 * FILES, shuffle) / peak(suffix, FILES, shuffle) for shuffle in (1000, True)]
        yield f"peak memory at ten times the rows of `{suffix}`", "{:.2f}×; {:.2f}× with `shuffle=True`".format(*growth)


def rows(rounds):
    for measure in photos, texts, packed, peak_memory:
        yield from measure(rounds)


SCRATCH = tempfile.TemporaryDirectory()

if __name__ == "__main__":
    run_table("rows", __doc__, rows)
