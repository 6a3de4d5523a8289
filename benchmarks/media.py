"""Whole-sample packing, speech and video."""

import io
import tempfile
from itertools import cycle, islice

import numpy as np
import torch

from webloader import Audio, CenterCrop, Fit, MultiWebLoader, Video

from . import corpus
from .contenders import WORKERS
from .measure import rate, ratios, run_table

ROW = 4096


def write_shards(folder, field, members, samples):
    paths, members = [f"{folder}/{field}-{n}.tar" for n in range(4)], cycle(members)
    for path in paths:
        corpus.write_shard(
            path, ((n, {"cls": b"0", field: data}) for n, data in enumerate(islice(members, samples // 4)))
        )
    return paths


def against_webdataset(rounds, shards, field, decode, batch_size, **options):
    import webdataset as wds

    dataset = wds.WebDataset(shards, shardshuffle=4).shuffle(16).to_tuple(field, "cls").map_tuple(decode, int)
    theirs = torch.utils.data.DataLoader(
        dataset.batched(batch_size), None, num_workers=WORKERS, persistent_workers=True
    )
    with MultiWebLoader(
        shards, fields=[field, "cls"], shuffle=16, batch_size=batch_size, processes=WORKERS, **options
    ) as ours:
        rate(theirs), rate(ours)
        base, found = ratios(rounds, lambda: rate(theirs), ours=lambda: rate(ours))
    return f"{base * found['ours']:,.0f} samples/s, {found['ours']:.2f}× webdataset"


def fitting(rounds, folder):
    """Chats of log-normal length, about 300 tokens, which the workers tokenize."""
    rng, words = np.random.default_rng(0), " ".join(corpus.captions()).split()
    lengths = rng.lognormal(5.3, 0.9, 2000).astype(int).clip(1, ROW // 3)
    shards = write_shards(
        folder, "txt", [" ".join(words[n : n + size]).encode() for n, size in enumerate(lengths)], 8000
    )
    corpus.shards("web")
    tokenizer = corpus.tokenizer()
    tokenizer.no_padding(), tokenizer.enable_truncation(ROW)

    def tokenize(sample):
        ids = np.array(tokenizer.encode(sample["txt"]).ids)
        return {"input_ids": ids, "labels": ids, "length": len(ids)}

    def lengths_of(loader):
        return ([batch["length"]] for batch in loader)

    def filled_by(loader):
        return np.divide(*np.sum([(sum(batch["length"]), batch["input_ids"].size) for batch in loader], 0))

    options = {"map": tokenize, "shuffle": 1000, "processes": WORKERS}
    with (
        MultiWebLoader(shards, batch_size=64, tensor_batches=False, **options) as plain,
        MultiWebLoader(shards, batch_size=8, batching=Fit(ROW), **options) as fitted,
    ):
        rate(lengths_of(plain))
        filled = filled_by(fitted)
        _, found = ratios(rounds, lambda: rate(lengths_of(plain)), fit=lambda: rate(lengths_of(fitted)))
    figures = f"{filled:.1%} of the positions filled; {found['fit']:.0%} of the rate with no packing"
    yield f"`Fit({ROW})` on log-normal lengths", figures
    for fit in Fit(ROW, buffer=512), Fit(ROW // 2):
        with MultiWebLoader(shards, batch_size=8, batching=fit, errors="skip", **options) as other:
            yield f"the same with `Fit({fit.total}, buffer={fit.buffer})`", f"{filled_by(other):.1%} filled"


def speech(rounds, folder):
    import soundfile
    from scipy.signal import resample_poly

    def recording(rng):
        time = np.arange(10 * 44_100) / 44_100
        sound = np.sin(time * rng.uniform(600, 2000)) * np.sin(time * 9) / 4 + rng.normal(0, 0.003, len(time))
        soundfile.write(file := io.BytesIO(), sound, 44_100, format="FLAC")
        return file.getvalue()

    def decode(data):
        return resample_poly(soundfile.read(io.BytesIO(data), dtype="float32")[0], 160, 441)

    shards = write_shards(folder, "flac", map(recording, np.random.default_rng(0).spawn(8)), 1024)
    found = against_webdataset(rounds, shards, "flac", decode, 16, decoders={"flac": Audio(16_000)})
    yield "10 s of FLAC, from 44.1 to 16 kHz", found


def video(rounds, folder):
    import av

    def panning(rng):
        scene = np.asarray(corpus.view(rng, (940, 360)))
        with av.open(file := io.BytesIO(), "w", "mp4") as container:
            stream = container.add_stream("libx264", 30, {"preset": "veryfast"}, width=640, height=360)
            for left in range(300):
                pixels = corpus.grainy(rng, corpus.Image.fromarray(scene[:, left : left + 640]), 3)
                container.mux(stream.encode(av.VideoFrame.from_image(pixels)))
            container.mux(stream.encode())
        return file.getvalue()

    def decode(data):
        with av.open(io.BytesIO(data)) as container:
            stream = container.streams.video[0]
            stream.codec_context.thread_count = 1
            wanted = set(np.linspace(0, stream.frames - 1, 8).round())
            frames = (frame for number, frame in enumerate(container.decode(stream)) if number in wanted)
            return np.stack([frame.to_ndarray(width=398, height=224, format="rgb24")[:, 87:311] for frame in frames])

    shards = write_shards(folder, "mp4", map(panning, np.random.default_rng(0).spawn(2)), 64)
    options = {"decoders": {"mp4": Video(8)}, "transforms": [CenterCrop(224, resize=224), None]}
    yield (
        "eight frames at 224, of 10 s of H.264 at 360p",
        against_webdataset(rounds, shards, "mp4", decode, 4, **options),
    )


def rows(rounds):
    with tempfile.TemporaryDirectory() as folder:
        for measure in fitting, speech, video:
            yield from measure(rounds, folder)


if __name__ == "__main__":
    run_table("media", __doc__, rows)
