"""Images equal Pillow's, and crops are torchvision's."""

import io
import random
import re

import numpy as np
import pytest
from helpers import ROOT, encoded, noise, picture, run, script, write_tar
from pictures import as_viewed, oriented
from PIL import Image, ImageFile

from webloader import CenterCrop, MultiWebLoader, RandomResizedCrop, SampleError, WebLoader, kernels
from webloader.decode.crops import plan
from webloader.decode.members import Codecs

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
    "png with a 2 MiB profile": encoded(PHOTO, icc_profile=bytes(2 << 20)),
    "jpeg with a trailer": JPEG + b"trailer",
    **{kind: encoded(PHOTO, kind) for kind in ("WEBP", "BMP", "GIF", "TIFF", "PPM", "JPEG2000", "AVIF")},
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
        expected = np.asarray(as_viewed(FILES["png" if "profile" in name else name], target))
        np.testing.assert_array_equal(decoded(FILES[name], f"{mode}8"), expected, strict=True)
        np.testing.assert_array_equal(decoded(FILES[name], mode), expected.astype(np.float32) / 255, strict=True)
    assert np.array_equal(decoded(FILES[name], "PIL"), decoded(FILES[name]))


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
def test_sixteen_bits_are_scaled_or_kept_raw(decoded, kind):
    depth = np.array([[0, 257 * 10, 257 * 128, 65535]], np.uint16)
    assert decoded(encoded(depth, kind), "gray8").tolist() == [[0, 10, 128, 255]]
    assert decoded(encoded(depth, kind))[0, :, 1].tolist() == [0, 10, 128, 255]
    np.testing.assert_array_equal(decoded(encoded(depth, kind), "raw"), depth, strict=True)


@pytest.mark.parametrize("side", range(1, 9))
def test_a_tiny_jpeg_is_decoded_at_full_scale(decoded, side):
    data = encoded(noise(side, side, 3), "JPEG")
    assert np.array_equal(decoded(data), Image.open(io.BytesIO(data)))


def test_raw_keeps_palette_indices(decoded):
    assert np.array_equal(decoded(FILES["palette png"], "raw"), PHOTO.convert("P"))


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
        half(FILES["JPEG2000"]),
        *(
            half(FILES[name]) + b"\xff\xd9"
            for name in ("jpeg", "CMYK jpeg", "progressive jpeg", "jpeg padded in its header")
        ),
    ],
    ids=range(9),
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


@pytest.fixture(params=["kernel", "Pillow"])
def resizer(request, monkeypatch):
    if request.param == "Pillow":
        monkeypatch.setattr(kernels, "instructions", None)


def distance(ours, theirs):
    difference = np.abs(ours.astype(int) - np.asarray(theirs))
    return difference.max(), difference.mean()


def corner_and_sides(box):
    return box.rows.start, box.columns.start, box.rows.length, box.columns.length


def by_torchvision(image, crop, seed, interpolation):
    from torchvision.transforms import functional

    random.seed(seed)
    box = plan(crop, image.height, image.width)
    size = box.rows.resized, box.columns.resized
    cut = functional.resized_crop(image, *corner_and_sides(box), size, functional.InterpolationMode(interpolation))
    return functional.hflip(cut) if box.flip else cut


def fused(data, crop, seed):
    from webloader.decode.images import decode_array

    random.seed(seed)
    return decode_array("rgb8", 1 << 28, crop, data)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_random_crops_equal_torchvisions(resizer, interpolation):
    data = encoded(picture(240, 300), "JPEG", quality=95)
    crop = RandomResizedCrop((80, 96), flip=0.5, interpolation=interpolation)
    for seed in range(20):
        expected = by_torchvision(Image.open(io.BytesIO(data)), crop, seed, interpolation)
        assert np.array_equal(fused(data, crop, seed), expected)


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
def test_center_crops_equal_torchvisions(decoded, resizer, shape, shorter):
    from torchvision.transforms import functional

    image, crop = Image.fromarray(picture(*shape)), CenterCrop((32, 30), resize=shorter)
    expected = functional.center_crop(functional.resize(image, shorter) if shorter else image, (32, 30))
    ours = decoded(encoded(image), transforms=crop)
    assert np.array_equal(ours, expected)
    assert np.array_equal(crop(image), ours) and np.array_equal(crop(np.asarray(image)), ours)
    assert distance((crop(np.asarray(image, np.float32) / 255) * 255).round(), expected)[0] <= 2


@pytest.mark.parametrize("shape", [(300, 400), (20, 600)])
def test_random_crops_are_distributed_like_torchvisions(shape):
    import torch
    from torchvision import transforms

    random.seed(0), torch.manual_seed(0)
    image, crop = torch.empty(1, *shape), RandomResizedCrop(8, flip=0.25)
    theirs = [transforms.RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(2000)]
    ours = np.array([(*corner_and_sides(box), box.flip) for box in (plan(crop, *shape) for _ in range(2000))])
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


@pytest.mark.parametrize("name", ["jpeg", "grey jpeg", "CMYK jpeg"])
def test_a_jpeg_is_decoded_once_and_keeps_its_metadata(decoded, monkeypatch, name):
    import simplejpeg

    data = encoded(Image.open(io.BytesIO(FILES[name])), "JPEG", exif=oriented(1), dpi=(300, 300), comment="hello")
    info, calls, strict = Image.open(io.BytesIO(data)).info, [], simplejpeg.decode_jpeg
    monkeypatch.setattr(simplejpeg, "decode_jpeg", lambda *args, **more: calls.append(1) or strict(*args, **more))
    monkeypatch.setattr(ImageFile.ImageFile, "load", None)
    for transform in None, CenterCrop(8):
        image = decoded(data, "PIL", transforms=transform)
        assert image.info == info and image.getexif()[0x010F] == "a camera"
    assert len(calls) == (1 if kernels.instructions and name != "CMYK jpeg" else 2)


@pytest.mark.parametrize("name", ["jpeg", "CMYK jpeg", "palette png"])
def test_a_crop_that_leads_a_chain_hands_on_a_pil_image(name):
    crop = RandomResizedCrop(48, flip=0.5)
    decode = Codecs("PIL", {}).decoder("jpg", [crop, lambda image: image.rotate(90)])
    for seed in range(4):
        expected = by_torchvision(Image.open(io.BytesIO(FILES[name])).convert("RGB"), crop, seed, "bilinear")
        random.seed(seed)
        assert np.array_equal(decode(FILES[name]), expected.rotate(90))


def test_a_crop_of_a_pil_image_is_fused():
    data, crop = encoded(picture(400, 400), "JPEG"), CenterCrop(16, resize=16)
    reduced = Codecs("rgb8", {}).decoder("jpg", [crop])(data)
    assert not np.array_equal(reduced, crop(Image.open(io.BytesIO(data))))
    assert np.array_equal(reduced, Codecs("PIL", {}).decoder("jpg", [crop])(data))


@pytest.mark.parametrize("shape", [(90, 120), (121, 77), (20, 45), (500, 375)])
def test_nearest_crops_equal_torchvisions(shape):
    from torchvision.transforms import functional

    places = np.arange(shape[0] * shape[1], dtype=np.int32).reshape(shape)
    image, crop = Image.fromarray(places), RandomResizedCrop((33, 48), flip=0.5, interpolation="nearest")
    for seed in range(30):
        expected = by_torchvision(image, crop, seed, "nearest")
        random.seed(seed)
        assert np.array_equal(crop(places), expected)
    for shorter in None, 24, 37, 256:
        resized = functional.resize(image, shorter, functional.InterpolationMode.NEAREST) if shorter else image
        expected = functional.center_crop(resized, (32, 30))
        assert np.array_equal(CenterCrop((32, 30), shorter, interpolation="nearest")(places), expected)


@pytest.mark.parametrize("dtype", ["?", "u1", ">u2", "i8", "u8", "f2", "f8"])
@pytest.mark.parametrize("bands", [(), (1,), (7,)])
def test_nearest_crops_keep_values_of_any_type(dtype, bands):
    mask = np.random.default_rng(0).integers(1 << (62 if "8" in dtype else 1), size=(6, 9, *bands)).astype(dtype)
    cropped = CenterCrop(2, resize=2, interpolation="nearest")(mask)
    np.testing.assert_array_equal(cropped, mask[1::3, 1:5:3], strict=True)


@pytest.mark.parametrize("mode", ["P", "PA", "1", "I", "I;16", "LA", "CMYK"])
def test_nearest_crops_keep_a_pil_images_mode_and_palette(mode):
    image = PHOTO.quantize(9).convert(mode) if mode[0] == "P" else PHOTO.convert("L").convert(mode)
    image.info["transparency"] = 3
    assert CenterCrop((30, 40), 30, interpolation="nearest")(image) == image.resize((40, 30), Image.NEAREST)


@pytest.mark.parametrize("mode", ["rgb8", "PIL", "raw"])
def test_nearest_crops_never_come_from_a_reduced_jpeg(decoded, mode):
    cropped = decoded(JPEG, mode, transforms=CenterCrop((6, 8), 6, interpolation="nearest"))
    assert np.array_equal(cropped, np.asarray(Image.open(io.BytesIO(JPEG)))[7::15, 7::15])


@pytest.mark.parametrize(("field", "kind"), [("avif", "AVIF"), ("jfif", "jpeg"), ("pnm", "PPM"), ("jp2", "JPEG2000")])
def test_other_extensions_stay_bytes_until_a_decoder_is_named(tmp_path, field, kind):
    path, crop = write_tar(tmp_path / "x.tar", [(f"0.{field}", FILES[kind])]), CenterCrop(90)
    assert list(WebLoader(path, fields=field)) == [(FILES[kind],)]
    with pytest.raises(SampleError, match=r"not bytes.*decoders=\{"):
        list(WebLoader(path, fields=field, transforms=crop))
    ((image,),) = WebLoader(path, fields=field, transforms=crop, decoders={field: "rgb8"})
    assert np.array_equal(image, np.asarray(Image.open(io.BytesIO(FILES[kind])))[:, 15:105])


SKY = PHOTO.copy()
SKY.paste("gray", (20, 0, 120, 64))  # where coded data ends in a zero of its own
IN_PIECES = {
    "restarts": encoded(PHOTO, "JPEG", restart_marker_rows=1),
    "flat restarts": encoded(SKY, "JPEG", restart_marker_blocks=1),
    "scans": encoded(PHOTO, "JPEG", progressive=True),
    "CMYK": encoded(PHOTO.convert("CMYK"), "JPEG", restart_marker_rows=1),
}


def borders(data):
    """Where the restart markers are, and the segments of all scans but the first."""
    first = data.index(b"\xff\xda") + 2
    return [marker.start() for marker in re.compile(rb"\xff[\xd0-\xd7\xc4\xda]").finditer(data, first)]


def padded(data, places, fill=bytes(12)):
    return fill.join(data[start:end] for start, end in zip([0, *places], [*places, None], strict=True))


@pytest.mark.parametrize("fill", [bytes(1), bytes(12), bytes(300), b"U" * 12, b"\xff" * 3], ids=range(5))
@pytest.mark.parametrize("name", IN_PIECES)
def test_padding_between_a_jpegs_pieces_changes_no_pixel(name, fill):
    data, decode = IN_PIECES[name], Codecs("rgb8", {}).decoder("jpg")
    expected, places = Image.open(io.BytesIO(data)).convert("RGB"), borders(data)
    for chosen in places[:1], places[-1:], places:
        assert np.array_equal(decode(padded(data, chosen, fill)), expected)


@pytest.mark.parametrize("name", IN_PIECES)
def test_padding_hides_no_damage(name):
    data = padded(IN_PIECES[name], borders(IN_PIECES[name])[:1])
    before, border = borders(data)[2:4] if name == "scans" else borders(data)[-2:]
    damaged = [
        half(data) + b"\xff\xd9",
        data[: before - 9] + data[before:],
        data[:before] + b"left over by a flipped bit" + data[before:],
        data[:border] + bytes(2) + data[border + 2 :],
    ]
    for broken in damaged:
        with pytest.raises(ValueError):
            Codecs("rgb8", {}).decoder("jpg")(broken)


def test_a_webp_bomb_is_refused_before_pillow_makes_its_canvas():
    data = encoded(RGBA, "WEBP")
    with pytest.raises(ValueError, match="60000×60000 pixels, over max_pixels"):
        Codecs("rgb8", {}).decoder("webp")(data[:24] + (59_999).to_bytes(3, "little") * 2 + data[30:])


def test_a_shortage_of_memory_is_not_blamed_on_the_image(monkeypatch):
    import simplejpeg

    def refuse(*args, **options):
        raise ValueError("Insufficient memory (case 4)")

    monkeypatch.setattr(simplejpeg, "decode_jpeg", refuse)
    with pytest.raises(MemoryError):
        Codecs("rgb8", {}).decoder("jpg")(JPEG)


def test_a_codec_is_imported_when_an_image_needs_it(tmp_path):
    code = f"""
        import sys, types
        # Without the package's front page, which is not a worker's concern.
        sys.modules["webloader"] = types.ModuleType("webloader")
        sys.modules["webloader"].__path__ = [{str(ROOT / "webloader")!r}]
        from webloader.decode.crops import CenterCrop
        from webloader.decode.members import Codecs

        def show():
            print(*sorted({{"PIL.Image", "deflate", "pyspng", "simplejpeg"}} & set(sys.modules)))

        codecs, data = Codecs("rgb", {{"mask.png": "raw"}}), {JPEG!r}
        decode = codecs.decoder("jpg", [CenterCrop(8)])
        codecs.decoder("mask.png"), codecs.decoder("cls")(b"1"), codecs.shape("jpg", data)
        show()
        decode(data)
        show()
    """
    assert run(*script(tmp_path, code)).stdout.splitlines() == ["", "simplejpeg"]
