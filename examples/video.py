"""A random clip of eight frames from each video. Needs PyAV, the package `av`."""

import io
import random
import tempfile
from itertools import islice

import av
import numpy as np

from webloader import MultiWebLoader, TarWriter

FRAMES = 8


def clip(data):
    with av.open(io.BytesIO(data)) as video:
        start = random.randint(0, video.streams.video[0].frames - FRAMES)  # seeded by the loader, so it repeats
        frames = islice(video.decode(video=0), start, start + FRAMES)
        return np.stack([frame.to_ndarray(width=32, height=24, format="rgb24") for frame in frames])


def fading(count):
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as video:
        stream = video.add_stream("mpeg4", 25, width=64, height=48)
        for n in range(count):
            video.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((48, 64, 3), 8 * n, np.uint8), "rgb24")))
        video.mux(stream.encode())
    return file.getvalue()


with tempfile.TemporaryDirectory() as folder:
    with TarWriter(f"{folder}/videos.tar") as shard:
        for n, count in enumerate([30, 4, 12, 20, 9]):
            shard.write({"__key__": n, "mp4": fading(count), "json": {"frames": count}})

    loader = MultiWebLoader(
        folder,
        select=lambda sample: sample["json"]["frames"] >= FRAMES,
        shuffle="all",  # a window would hold few videos, and an index holds none
        fields="mp4",
        decoders={"mp4": clip},
        batch_size=2,
    )
    for (clips,) in loader:
        print(clips.shape, "brightening:", bool((np.diff(clips.mean((2, 3, 4))) > 0).all()))
