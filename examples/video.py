"""Video classification, on a random clip of each video. Needs the `video` extra.

python examples/video.py FOLDER    # or under torchrun; a second run goes on from the last checkpoint
"""

import io
import sys
from pathlib import Path

import av
import numpy as np
from transformers import TimesformerConfig, TimesformerForVideoClassification, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

from webloader import CenterCrop, MultiWebLoader, RandomResizedCrop, TarWriter, Video, normalize
from webloader.huggingface import Trainer

folder = Path(sys.argv[1])
arguments = TrainingArguments(folder, num_train_epochs=2, save_steps=2, learning_rate=0.003, use_cpu=True)


def fading(count, brightens):
    with av.open(file := io.BytesIO(), "w", "mp4") as video:
        stream = video.add_stream("libx264", 25, width=64, height=48)
        for level in np.linspace(0, 255, count, dtype=np.uint8)[:: 1 if brightens else -1]:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((48, 64, 3), level), "rgb24")))
        video.mux(stream.encode())
    return file.getvalue()


# Stand-ins for your shards, and for `from_pretrained`. Some videos are shorter than a clip.
with arguments.main_process_first():
    if not (folder / "videos.tar").exists():
        with TarWriter(folder / "videos.tar") as shard:
            for n in range(22):
                shard.write({"__key__": n, "mp4": fading(6 + n, brightens=n % 2), "cls": n % 2})
set_seed(0)
sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
model = TimesformerForVideoClassification(TimesformerConfig(image_size=32, num_frames=8, num_labels=2, **sizes))


def clips(video, crop, **options):
    return MultiWebLoader(
        folder / "videos.tar",
        fields={"pixel_values": "mp4", "labels": "cls"},
        decoders={"mp4": video},
        transforms={"pixel_values": crop},  # one box and one flip for all of a clip's frames
        batch_size=4,
        converters="torch",  # B×T×3×H×W
        multi_pipe=normalize(mean=0.45, std=0.225, field="pixel_values"),
        **options,
    )


trainer = Trainer(
    model,
    arguments,
    train_dataset=clips(Video(8, stride=2, random=True), RandomResizedCrop(32, flip=0.5), shuffle=True),
    eval_dataset=clips(Video(8), CenterCrop(32, resize=32)),
    compute_metrics=lambda found: {"videos": len(found.label_ids)},
)
trainer.train(get_last_checkpoint(folder))
print(trainer.evaluate()["eval_videos"], "videos evaluated")
