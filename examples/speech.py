"""Speech in batches of at most 20 seconds, with transcripts from a JSON Lines file as NeMo keeps them.

Needs the `audio` extra.
"""

import io
import json
import tempfile
from pathlib import Path

import numpy as np
import soundfile

from webloader import Audio, Budget, MultiWebLoader, Source, TarWriter

RATE = 16_000


def collate(items):
    clips = np.zeros((len(items), max(len(clip) for clip, _ in items)), np.float32)
    for row, (clip, _) in zip(clips, items, strict=True):
        row[: len(clip)] = clip
    return {"audio": clips, "lengths": np.array([len(clip) for clip, _ in items]), "text": [text for _, text in items]}


with tempfile.TemporaryDirectory() as folder:
    with TarWriter(f"{folder}/audio_0.tar") as shard, open(f"{folder}/manifest.jsonl", "w") as manifest:
        for n in range(40):
            seconds, file = 1 + n % 8, io.BytesIO()
            soundfile.write(file, np.sin(np.arange(seconds * RATE) * (n + 1) / 99) / 2, RATE, format="FLAC")
            shard.write({"__key__": f"clip_{n}", "flac": file.getvalue()})
            print(
                json.dumps({"audio_filepath": f"clip_{n}.flac", "duration": seconds, "text": f"tone {n}"}),
                file=manifest,
            )

    loader = MultiWebLoader(
        Source(folder, join=f"{folder}/manifest.jsonl", on=lambda row: Path(row["audio_filepath"]).stem),
        shuffle=True,
        batching=Budget(20, length=lambda sample: sample["duration"]),
        fields="flac text",
        decoders={"flac": Audio(RATE)},
        collate=collate,
        converters="torch",
    )
    batches = list(loader)
    print(sum(len(batch["text"]) for batch in batches), "clips in", len(batches), "batches")
    print("the largest holds", max(batch["audio"].numel() for batch in batches) // RATE, "seconds")
