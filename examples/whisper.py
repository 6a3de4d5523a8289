"""Whisper, on segments of long recordings that a NeMo manifest lists. Needs the `audio` extra.

python examples/whisper.py FOLDER    # or under torchrun; a second run goes on from the last checkpoint
"""

import io
import json
import sys
from pathlib import Path

import numpy as np
import soundfile
from transformers import (
    TrainingArguments,
    WhisperConfig,
    WhisperFeatureExtractor,
    WhisperForConditionalGeneration,
    set_seed,
)
from transformers.trainer_utils import get_last_checkpoint

from webloader import Audio, Blocks, MultiWebLoader, Source, TarWriter
from webloader.huggingface import Trainer

folder = Path(sys.argv[1])
arguments = TrainingArguments(folder, max_steps=4, save_steps=2, use_cpu=True)

# Stand-ins for your shards, and for `from_pretrained`.
with arguments.main_process_first():
    if not (folder / "talks.tar").exists():
        with TarWriter(folder / "talks.tar") as shard, open(folder / "segments.json", "w") as manifest:
            for n in range(8):
                sound = np.sin(np.arange(20 * 22_050) * (n + 1) / 99) / 2
                soundfile.write(file := io.BytesIO(), sound, 22_050, format="FLAC")
                shard.write({"__key__": f"talk_{n}", "flac": file.getvalue()})
                for start in range(0, 20, 2):
                    row = {"audio_filepath": f"talk_{n}.flac", "offset": start, "duration": 1.5, "text": f"at {start}"}
                    print(json.dumps(row), file=manifest)
set_seed(0)
features = WhisperFeatureExtractor(chunk_length=2)
sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
sizes = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
tokens = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "decoder_start")}
model = WhisperForConditionalGeneration(
    WhisperConfig(vocab_size=256, d_model=16, max_source_positions=100, begin_suppress_tokens=None, **sizes, **tokens)
)
audio = Audio(features.sampling_rate)


def segment(sample):
    """With no decoder named for it, the recording stays bytes, and only this stretch of it is decoded."""
    return {"sound": audio(sample["flac"], sample["offset"], sample["duration"]), "text": sample["text"]}


def collate(items):
    labels = np.full((len(items), max(len(item["text"]) for item in items)), -100)
    for row, item in zip(labels, items, strict=True):
        row[: len(item["text"])] = list(item["text"].encode())
    spectra = features([item["sound"] for item in items], sampling_rate=features.sampling_rate, return_tensors="np")
    return {"input_features": spectra["input_features"], "labels": labels}


talks = Source(
    folder / "talks.tar",
    join=folder / "segments.json",
    on=lambda row: Path(row["audio_filepath"]).stem,
    expand="join",  # a sample for each segment, before shuffling, so that a batch draws on many talks
)
loader = MultiWebLoader(talks, epochs=None, shuffle=Blocks(100), map=segment, batch_size=8, collate=collate)
trainer = Trainer(model, arguments, train_dataset=loader)
trainer.train(get_last_checkpoint(folder))
print("the last batch:", [key for _, key in loader.origins])
