"""Write the two sample shards. Everything in them is synthetic: drawn shapes and made-up labels."""

import random
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from webloader import TarWriter

HERE = Path(__file__).parent


def digit(rng, label):
    image = Image.new("L", (28, 28))
    font = ImageFont.load_default(rng.randint(18, 24))
    ImageDraw.Draw(image).text((14 + rng.randint(-3, 3), 14 + rng.randint(-2, 2)), str(label), 255, font, "mm")
    return image.rotate(rng.uniform(-15, 15), Image.Resampling.BILINEAR)


def scene(rng):
    width, height = rng.randint(64, 320), rng.randint(64, 240)
    image = Image.new("RGB", (width, height), tuple(rng.randbytes(3)))
    left, top = rng.randrange(width // 2), rng.randrange(height // 2)
    box = left, top, left + width // 2, top + height // 2
    ImageDraw.Draw(image).ellipse(box, tuple(rng.randbytes(3)))
    sides = "".join(f"<{n}>{v}</{n}>" for n, v in zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True))
    return image, f"<annotation><object><bndbox>{sides}</bndbox></object></annotation>"


def main():
    rng = random.Random(0)
    with TarWriter(HERE / "sample.tgz") as shard:
        for n in range(90):
            shard.write({"__key__": f"{n:02d}", "png": digit(rng, n % 10), "cls": n % 10})
    with TarWriter(HERE / "imagenet-000000.tgz") as shard:
        for n in range(47):
            image, xml = scene(rng)
            label = rng.randrange(1000)
            shard.write({"__key__": f"{n:02d}", "png": image, "cls": label, "xml": xml, "wnid": f"n{label:08d}"})


if __name__ == "__main__":
    main()
