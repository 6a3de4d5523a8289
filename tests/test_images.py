"""Images equal Pillow's, and crops are torchvision's."""

import io
import random

import numpy as np
import pytest
from helpers import encoded, noise, picture, write_tar
from PIL import Image, ImageFile

from webloader import CenterCrop, MultiWebLoader, RandomResizedCrop, SampleError, WebLoader
from webloader.decode import resize
from webloader.decode.crops import plan

PHOTO = Image.fromarray(picture(90, 120))
RGBA = Image.fromarray(noise(30, 40, 4))
JPEG = encoded(PHOTO, "JPEG")
TURNED = Image.Exif()
TURNED[0x0112] = 6

FILES = {
    "png": encoded(PHOTO),
    "grey png": encoded(PHOTO.convert("L")),
    "1-bit png": encoded(PHOTO.convert("1")),
    "palette png": encoded(PHOTO.convert("P")),
    "4-bit palette png": encoded(PHOTO.quantize(9), bits=4),
    "palette png with tRNS": encoded(PHOTO.convert("P"), transparency=bytes(range(200))),
    "png with tRNS": encoded(PHOTO, transparency=PHOTO.getpixel((0, 0))),
    "LA png": encoded(RGBA.convert("LA")),
    "RGBA png": encoded(RGBA),
    "jpeg": JPEG,
    "4:4:4 jpeg": encoded(PHOTO, "JPEG", subsampling=0),
    "grey jpeg": encoded(PHOTO.convert("L"), "JPEG"),
    "CMYK jpeg": encoded(PHOTO.convert("CMYK"), "JPEG"),
    "progressive jpeg": encoded(PHOTO, "JPEG", progressive=True),
    "jpeg with an orientation": encoded(PHOTO, "JPEG", exif=TURNED),
    "jpeg padded in its header": JPEG.replace(b"\xff\xdb", b"\0\0\0\xff\xdb", 1),
    "jpeg padded before its end": JPEG[:-2] + bytes(40) + JPEG[-2:],
    "jpeg with a trailer": JPEG + b"trailer",
    **{kind: encoded(PHOTO, kind) for kind in ("WEBP", "BMP", "GIF", "TIFF", "PPM")},
}


@pytest.fixture
def decoded(tmp_path):
    def decode(data, mode="rgb8", **options):
        path = write_tar(tmp_path / "x.tar", [("0.JPEG", data)])  # whatever its real format
        ((value,),) = WebLoader(path, fields="jpeg", decoders={"jpeg": mode}, **options)
        return value

    return decode


@pytest.mark.filterwarnings("ignore:Palette images with Transparency")
@pytest.mark.parametrize("name", FILES)
def test_every_mode_equals_pillow(decoded, name):
    for mode, target in ("rgb", "RGB"), ("gray", "L"), ("rgba", "RGBA"):
        expected = np.asarray(Image.open(io.BytesIO(FILES[name])).convert(target))
        np.testing.assert_array_equal(decoded(FILES[name], f"{mode}8"), expected, strict=True)
        np.testing.assert_array_equal(decoded(FILES[name], mode), expected.astype(np.float32) / 255, strict=True)
    assert np.array_equal(decoded(FILES[name], "PIL"), decoded(FILES[name]))


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
def test_sixteen_bits_are_scaled_or_kept_raw(decoded, kind):
    depth = np.array([[0, 257 * 10, 257 * 128, 65535]], np.uint16)
    assert decoded(encoded(depth, kind), "gray8").tolist() == [[0, 10, 128, 255]]
    assert decoded(encoded(depth, kind))[0, :, 1].tolist() == [0, 10, 128, 255]
    np.testing.assert_array_equal(decoded(encoded(depth, kind), "raw"), depth, strict=True)


def test_raw_keeps_palette_indices(decoded):
    assert np.array_equal(decoded(FILES["palette png"], "raw"), PHOTO.convert("P"))


def test_an_orientation_is_ignored_by_crops_and_can_be_applied(decoded):
    from PIL import ImageOps

    turned, crop = FILES["jpeg with an orientation"], CenterCrop(32, resize=40)
    assert np.array_equal(decoded(turned, transforms=crop), decoded(JPEG, transforms=crop))
    assert decoded(turned, "PIL", transforms=ImageOps.exif_transpose).size == (90, 120)


def half(data):
    return data[: len(data) * 2 // 3]


@pytest.mark.parametrize("mode", ["rgb8", "gray", "PIL"])
@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"<html>",
        half(JPEG),
        half(FILES["png"]),
        *(
            half(FILES[name]) + b"\xff\xd9"
            for name in ("jpeg", "CMYK jpeg", "progressive jpeg", "jpeg padded in its header")
        ),
    ],
    ids=range(8),
)
def test_a_damaged_image_is_never_half_a_picture(decoded, monkeypatch, data, mode):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    with pytest.raises(SampleError, match="key '0', field 'jpeg'"):
        decoded(data, mode)


def test_a_hundred_megapixels_are_within_the_limit(decoded):
    assert decoded(encoded(Image.new("1", (10_000, 10_000)), "TIFF", compression="packbits"), "gray8").shape == (
        10_000,
        10_000,
    )


@pytest.fixture(params=["SIMD", "Pillow"])
def resizer(request, monkeypatch):
    if request.param == "Pillow":
        monkeypatch.setattr(resize, "simd", None)


def distance(ours, theirs):
    difference = np.abs(ours.astype(int) - np.asarray(theirs))
    return difference.max(), difference.mean()


def by_torchvision(image, crop, seed, interpolation):
    from torchvision.transforms import functional

    random.seed(seed)
    box = plan(crop, image.height, image.width)
    cut = functional.resized_crop(image, *box[:4], box[4:6], functional.InterpolationMode(interpolation))
    return functional.hflip(cut) if box.flip else cut


def fused(data, crop, seed):
    from webloader.decode.images import decode_image

    random.seed(seed)
    return decode_image("rgb8", 1 << 28, crop, data)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_random_crops_are_within_two_levels_of_torchvision(resizer, interpolation):
    data = encoded(picture(240, 300), "JPEG", quality=95)
    crop = RandomResizedCrop((80, 96), flip=0.5, interpolation=interpolation)
    for seed in range(20):
        assert (
            distance(fused(data, crop, seed), by_torchvision(Image.open(io.BytesIO(data)), crop, seed, interpolation))[
                0
            ]
            <= 2
        )


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_crops_of_a_reduced_decode_stay_close_to_torchvision(resizer, interpolation):
    from sklearn.datasets import load_sample_image

    data = encoded(np.tile(load_sample_image("china.jpg"), (3, 3, 1)), "JPEG", quality=92)
    crop, image = RandomResizedCrop(64, flip=0.5, interpolation=interpolation), Image.open(io.BytesIO(data))
    worst, mean = np.max(
        [distance(fused(data, crop, n), by_torchvision(image, crop, n, interpolation)) for n in range(20)], 0
    )
    assert worst <= 24 and mean <= 1.5


@pytest.mark.parametrize("shape", [(90, 120), (121, 77), (20, 45), (33, 33)])
@pytest.mark.parametrize("shorter", [None, 24, 37])
def test_center_crops_are_within_two_levels_of_torchvision(decoded, resizer, shape, shorter):
    from torchvision.transforms import functional

    image, crop = Image.fromarray(picture(*shape)), CenterCrop((32, 30), resize=shorter)
    expected = functional.center_crop(functional.resize(image, shorter) if shorter else image, (32, 30))
    ours = decoded(encoded(image), transforms=crop)
    assert distance(ours, expected)[0] <= (2 if shorter else 0)
    assert np.array_equal(crop(image), ours) and np.array_equal(crop(np.asarray(image)), ours)
    assert distance((crop(np.asarray(image, np.float32) / 255) * 255).round(), expected)[0] <= 2


@pytest.mark.parametrize("shape", [(300, 400), (20, 600)])
def test_random_crops_are_distributed_like_torchvisions(shape):
    import torch
    from torchvision import transforms

    random.seed(0), torch.manual_seed(0)
    image, crop = torch.empty(1, *shape), RandomResizedCrop(8, flip=0.25)
    theirs = [transforms.RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(2000)]
    ours = np.array([plan(crop, *shape) for _ in range(2000)])
    quartiles = [np.percentile(boxes, [25, 50, 75], axis=0) for boxes in (ours[:, :4], theirs)]
    np.testing.assert_allclose(*quartiles, atol=0.03 * min(shape))
    assert 0.22 < ours[:, -1].mean() < 0.28


@pytest.mark.parametrize(("mode", "shape"), [("gray8", (8, 8)), ("rgba", (8, 8, 4)), ("rgb8", (8, 8, 3))])
def test_fused_crops_keep_the_mode_and_are_writable(decoded, mode, shape):
    value = decoded(FILES["grey jpeg"], mode, transforms=RandomResizedCrop(8))
    assert value.shape == shape and value.flags.writeable


def test_pil_images_cross_from_the_workers(tmp_path):
    ((image,),) = MultiWebLoader(write_tar(tmp_path / "x.tar", [("0.png", FILES["png"])]), fields="png", decode="PIL")
    assert isinstance(image, Image.Image) and image.tobytes() == PHOTO.tobytes()
