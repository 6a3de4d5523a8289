"""Audio clips of different lengths, padded to the longest of each batch."""

import io
import tempfile
import wave

import numpy as np

from webloader import MultiWebLoader, TarWriter

RATE = 16_000


def tone(seconds):
    file = io.BytesIO()
    with wave.open(file, "wb") as clip:
        clip.setparams((1, 2, RATE, 0, "NONE", ""))
        clip.writeframes((np.sin(np.arange(int(seconds * RATE)) / 8) * 16_384).astype("<i2"))
    return file.getvalue()


def read_wav(data):
    with wave.open(io.BytesIO(data)) as clip:
        return np.frombuffer(clip.readframes(clip.getnframes()), "<i2") / np.float32(32_768)


def pad(items):
    clips, labels = zip(*items, strict=True)
    lengths = np.array([len(clip) for clip in clips])
    return np.stack([np.pad(clip, (0, lengths.max() - len(clip))) for clip in clips]), lengths, np.array(labels)


with tempfile.TemporaryDirectory() as folder:
    with TarWriter(f"{folder}/clips.tar") as shard:
        for n, seconds in enumerate([0.5, 1, 0.25, 2]):
            shard.write({"__key__": n, "wav": tone(seconds), "cls": n})

    options = {"decoders": {"wav": read_wav}, "batch_size": 2, "collate": pad, "converters": "torch"}
    for clips, lengths, labels in MultiWebLoader(folder, fields="wav cls", **options):
        print(clips.dtype, tuple(clips.shape), lengths.tolist(), labels.tolist())
