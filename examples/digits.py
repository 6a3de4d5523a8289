"""From a folder of images to a trained network, validated on every sample exactly once.

The images are scikit-learn's copy of the UCI handwritten digits, by E. Alpaydin and C. Kaynak.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn

from webloader import MultiWebLoader, async_gpu_transfer, normalize

device = "cuda" if torch.cuda.is_available() else "cpu"


def pack(folder):
    digits = load_digits()
    for n, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        path = folder / ("val" if n % 5 == 0 else "train") / str(label) / f"{n}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((pixels * 255 / 16).astype("uint8")).save(path)
    for split in "train", "val":
        command = ["webloader", "pack", split, f"shards/{split}-%03d.tar", "--maxcount=500"]
        subprocess.run([sys.executable, "-m", *command], cwd=folder, check=True)


def load(manifest, **options):
    stages = [async_gpu_transfer(device), normalize(mean=0.3, std=0.4)]
    return MultiWebLoader(manifest, fields="png cls", decode="gray8", batch_size=64, multi_pipe=stages, **options)


def validate(model, loader):
    right = seen = 0
    for images, labels in loader:
        right += (model(images).argmax(1) == labels).sum().item()
        seen += len(labels)
    return right, seen


with tempfile.TemporaryDirectory() as name:
    pack(folder := Path(name))
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 0.005)
    with load(folder / "shards/train.json", shuffle=True) as train, load(folder / "shards/val.json") as val:
        for epoch in range(8):
            for images, labels in train:
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(images), labels).backward()
                optimizer.step()
            with torch.no_grad():
                print("epoch {}: {} of {} right".format(epoch, *validate(model, val)))
