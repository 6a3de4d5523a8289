"""With decode="PIL", other libraries' transforms reach the kernels and give what they give on Pillow's own images."""

import copy
import io
import pickle
import random
from unittest import mock

import numpy as np
import pytest
import simplejpeg
from helpers import encoded, picture, write_tar
from PIL import Image, ImageFilter, ImageOps

from webloader import MultiWebLoader, SampleError, WebLoader, kernels

PHOTOS = [
    encoded(picture(375, 500), "JPEG", quality=95, subsampling=0),
    encoded(picture(333, 201), "JPEG", optimize=True, comment="hello"),
    encoded(picture(100, 130)[:, :, 0], "JPEG"),
    encoded(picture(1100, 1300), "JPEG", subsampling=1, restart_marker_rows=1),
]
PROGRESSIVE = encoded(picture(240, 300), "JPEG", progressive=True)


def recipe(name):
    import open_clip
    import timm.data
    from torchvision import transforms as v1
    from torchvision.transforms import v2

    library, _, kind = name.partition(" ")
    if library == "timm":
        options = {"auto_augment": "rand-m9-mstd0.5", "interpolation": "random"} if kind == "train" else {}
        return timm.data.create_transform(96, is_training=kind == "train", **options)
    if library == "open_clip":
        return open_clip.image_transform(96, is_train=kind == "train")
    t = {"v1": v1, "v2": v2}[library]
    steps = {
        "train": [t.RandomResizedCrop(96), t.RandomHorizontalFlip(), t.TrivialAugmentWide()],
        "eval": [t.Resize(110), t.CenterCrop(96)],
        "squash": [t.Resize((96, 96), t.InterpolationMode.BICUBIC)],
    }
    return t.Compose([*steps[kind], t.PILToTensor()])


def seeded(function, seed):
    import torch

    def call(image):
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
        return function(image)

    return call


def opened(data):
    return Image.open(io.BytesIO(data)).convert("RGB")


@pytest.fixture
def through(tmp_path):
    def load(photos, **options):
        path = write_tar(tmp_path / "x.tar", [(f"{n}.jpg", data) for n, data in enumerate(photos)])
        return [value for (value,) in WebLoader(path, fields="jpg", decode="PIL", **options)]

    return load


@pytest.mark.parametrize("kind", ["train", "eval"])
@pytest.mark.parametrize("library", ["v1", "v2", "timm", "open_clip"])
def test_a_recipe_gives_the_same_bits_with_no_whole_decode(through, library, kind):
    for seed, name in enumerate([kind] * 4 + ["squash"] * library.startswith("v")):
        transform = seeded(recipe(f"{library} {name}"), seed)
        expected = [transform(opened(data)) for data in [*PHOTOS, PROGRESSIVE]]
        with mock.patch("simplejpeg.decode_jpeg", wraps=simplejpeg.decode_jpeg) as whole:
            found = through([*PHOTOS, PROGRESSIVE], transforms=transform)
            mapped = through(PHOTOS, map=lambda sample, transform=transform: {"jpg": transform(sample["jpg"])})
        assert all(ours.equal(theirs) for ours, theirs in zip(found + mapped, expected + expected[:4], strict=True))
        assert whole.call_count == (1 if kernels.instructions else 9)


def in_place(method, *arguments):
    def call(image):
        before = image.crop((5, 5, 50, 50))
        getattr(image, method)(*arguments)
        return Image.fromarray(
            np.vstack([np.asarray(part.convert("RGB").resize((40, 40))) for part in (image, before)])
        )

    return call


USES = {
    "nothing": lambda image: image,
    "outside": lambda image: image.crop((-5, 10, 700, 50)),
    "fractions": lambda image: image.crop((1.5, 2.5, 60.4, 70.6)).resize([30, 31]),
    "empty": lambda image: image.crop((4, 4, 4, 9)),
    "twice": lambda image: image.crop((9, 9, 90, 99)).crop((3, 1, 70, 80)).resize((50, 90)).resize((33, 20), 2),
    "many": lambda image: Image.merge("RGB", [image.crop((n, n, 60, 60)).resize((9, 9)).split()[n] for n in range(3)]),
    "lanczos": lambda image: image.resize((40, 30), Image.LANCZOS),
    "nearest": lambda image: image.resize((40, 30), Image.NEAREST),
    "a box": lambda image: image.resize((40, 30), box=(1.5, 2, 70, 80), reducing_gap=2),
    "grey": lambda image: image.convert("L"),
    "others": lambda image: ImageOps.fit(ImageOps.exif_transpose(image), (50, 40)).filter(ImageFilter.BLUR),
    "blended": lambda image: Image.blend(image.copy(), image.convert("RGB").rotate(9), 0.5),
    "pickled": lambda image: pickle.loads(pickle.dumps(image.resize((20, 20)))),
    "copied": lambda image: copy.deepcopy(copy.copy(image)),
    "thumbnail": in_place("thumbnail", (64, 64)),
    "paste": in_place("paste", "red", (0, 0, 30, 30)),
    "putalpha": in_place("putalpha", 7),
}


@pytest.mark.parametrize("use", USES)
def test_any_use_of_the_image_gives_what_pillows_own_would(through, use):
    found = through(PHOTOS[:3], transforms=USES[use])
    assert found == [USES[use](opened(data)) for data in PHOTOS[:3]]
    assert {type(image) for image in found} == {Image.Image}


def forgiving(image):
    try:
        return image.resize((8, 8)).tobytes()
    except ValueError:
        return b""


@pytest.mark.parametrize(
    "use", [lambda image: image.size, lambda image: [image.crop((0, 0, 8, 8))], forgiving, np.array]
)
def test_damage_is_the_samples_error_whatever_the_transform_does(through, use):
    photos = [PHOTOS[0], PHOTOS[0][:-2000] + PHOTOS[0][-2:], PHOTOS[1]]
    for options in {"transforms": use}, {"map": lambda sample: {"jpg": use(sample["jpg"])}}:
        with pytest.raises(SampleError, match="key '1', field 'jpg'"):
            through(photos, **options)
        assert len(through(photos, errors="skip", **options)) == 2


def test_images_that_were_never_loaded_cross_from_the_workers(tmp_path):
    def corners(image):
        return [image.crop((0, 0, 9, 9)), image.crop((9, 9, 30, 30)).resize((5, 5))]

    path = write_tar(tmp_path / "x.tar", [("0.jpg", PHOTOS[0])])
    with MultiWebLoader(path, fields="jpg", decode="PIL", transforms=corners, processes=1) as loader:
        assert list(loader) == [(corners(opened(PHOTOS[0])),)]
