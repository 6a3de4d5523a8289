"""A picture comes as a viewer shows it, and lines up with its mask."""

import io
import struct
import zlib

import numpy as np
import pytest
import tifffile
from helpers import encoded, noise, picture, write_tar
from pictures import as_viewed, chunk, oriented
from PIL import Image, ImageOps

from webloader import CenterCrop, RandomResizedCrop, SampleError, WebLoader


@pytest.fixture
def decoded(tmp_path):
    def decode(data, mode="rgb8", **options):
        path = write_tar(tmp_path / "x.tar", [("0.img", data)])
        ((value,),) = WebLoader(path, fields="img", decoders={"img": mode}, **options)
        return value

    return decode


KINDS = {
    "JPEG": {},
    "progressive JPEG": {"progressive": True},
    "PNG": {},
    "WEBP": {"lossless": True},
    "AVIF": {},
    "TIFF": {},
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_orientation_is_applied_in_every_mode(decoded, kind):
    for number in range(1, 9):
        data = encoded(picture(90, 130), kind.split()[-1], exif=oriented(number), **KINDS[kind])
        upright = as_viewed(data)
        assert upright.size == ((90, 130) if number > 4 else (130, 90))
        for mode in "rgb8", "raw", "PIL":
            assert np.array_equal(decoded(data, mode), upright)
            assert np.array_equal(decoded(data, mode, transforms=CenterCrop(32, 40)), CenterCrop(32, 40)(upright))
        assert np.array_equal(decoded(data, "gray8"), upright.convert("L"))
        assert decoded(data, map=lambda sample: {"img": sample.shape("img")}) == upright.size[::-1]
        for use in ImageOps.exif_transpose, lambda image: image.crop((3, 5, 60, 80)).resize((20, 20)):
            assert np.array_equal(decoded(data, "PIL", transforms=use), use(upright))


def test_the_orientation_tag_goes_and_the_others_stay(decoded):
    xmp = b'<x:xmpmeta><rdf:Description tiff:Orientation="6" tiff:Make="a camera"/></x:xmpmeta>'
    image = decoded(encoded(picture(20, 30), "JPEG", exif=oriented(6), xmp=xmp), "PIL")
    assert dict(image.getexif()) == {0x010F: "a camera"} and b"tiff:Make" in image.info["xmp"]


@pytest.mark.parametrize("number", range(1, 9))
def test_a_reduced_photo_is_turned_with_no_shift(decoded, number):
    stored = np.zeros((513, 641), np.uint8)  # the last row and column of an eighth stand for one pixel
    stored[128:384, 160:480] = 255
    data, crop = encoded(stored, "JPEG", quality=95, exif=oriented(number)), CenterCrop(32, 32)
    assert np.abs(decoded(data, transforms=crop) - np.asarray(crop(as_viewed(data)), int)).max() <= 16


@pytest.mark.parametrize(
    "exif", [b"Exif\0\0", b"Exif\0\0II*\0\xff\xff\0\0", b"Exif\0\0nonsense", oriented(0), oriented(9)]
)
def test_exif_that_says_nothing_is_passed_over(decoded, exif):
    assert decoded(encoded(picture(20, 30), "JPEG", exif=exif)).shape == (20, 30, 3)


def test_the_shape_of_a_turned_webp_needs_its_end(decoded):
    data = encoded(noise(100, 140, 3), "WEBP", lossless=True, exif=oriented(6))
    assert len(data) > 20_000 and decoded(data, map=lambda sample: {"img": sample.shape("img")}) == (140, 100)


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "TIFF", "GIF"])
def test_what_is_transparent_lies_on_white(decoded, kind):
    logo = np.array([[[255, 0, 0, 0], [0, 0, 255, 255]]], np.uint8)
    data = encoded(logo, kind, lossless=True, exact=True)
    for mode in "rgb8", "PIL":
        assert np.asarray(decoded(data, mode)).tolist() == [[[255, 255, 255], [0, 0, 255]]]
    assert decoded(data, "gray8").tolist() == [[255, 29]] and decoded(data, "rgba8")[0, :, 3].tolist() == [0, 255]


def png_16(values):
    height, width, bands = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, [0, 4, 2, 6][bands - 1], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


@pytest.mark.parametrize("bands", [1, 2, 3, 4])
def test_float_modes_keep_sixteen_bits(decoded, bands):
    values = np.random.default_rng(0).integers(65536, size=(8, 8, bands))
    data, exact = png_16(values), values / 65535
    alpha = exact[:, :, -1:] if bands % 2 == 0 else np.ones((8, 8, 1))
    colours = np.broadcast_to(exact[:, :, : 1 if bands < 3 else 3], (8, 8, 3))
    on_white = colours * alpha + 1 - alpha
    expected = {"rgb": on_white, "gray": on_white @ [0.299, 0.587, 0.114], "rgba": np.dstack([colours, alpha])}
    for mode, right in expected.items():
        for options, part in ({}, right), ({"transforms": CenterCrop(4)}, right[2:6, 2:6]):
            assert decoded(data, mode, **options) == pytest.approx(part, abs=1e-6)
            assert decoded(data, mode, batch_size=1, **options)[0] == pytest.approx(part, abs=1e-6)
            assert decoded(data, mode, **options).dtype == np.float32


def tiff(values, photometric="rgb", planes="contig", **options):
    stored = np.moveaxis(values, 2, 0) if planes == "separate" else values
    tifffile.imwrite(file := io.BytesIO(), stored, photometric=photometric, planarconfig=planes, **options)
    return file.getvalue()


DEEP = np.random.default_rng(0).integers(65536, size=(21, 17, 4), dtype=np.uint16)
TIFF_LAYOUTS = [{}, {"tile": (16, 16)}, {"compression": "zlib", "predictor": True}, {"rowsperstrip": 4}]


@pytest.mark.parametrize("layout", TIFF_LAYOUTS, ids=str)
@pytest.mark.parametrize("byteorder", "<>")
@pytest.mark.parametrize("mode", ["rgb", "rgba"])
def test_a_colour_tiff_of_sixteen_bits_is_exact_or_refused(decoded, mode, byteorder, layout):
    values = DEEP[:, :, : len(mode)]
    options = {"byteorder": byteorder, "extrasamples": ["unassalpha"] * (mode == "rgba"), **layout}
    assert decoded(tiff(values, **options), mode) == pytest.approx(values / 65535, abs=1e-6)
    turned = tiff(values, extratags=[(274, "H", 1, 6)], **options)
    assert decoded(turned, mode) == pytest.approx(np.rot90(values, -1) / 65535, abs=1e-6)
    for planes in "contig", "separate":
        assert np.array_equal(decoded(tiff(values, planes=planes, **options), f"{mode}8"), values >> 8)
    for lossy in tiff(values, planes="separate", **options), tiff(DEEP, "separated", byteorder=byteorder, **layout):
        with pytest.raises(SampleError, match=r"keeps 8 bits.*rgb8"):
            decoded(lossy, mode)


@pytest.mark.parametrize("byteorder", "<>")
@pytest.mark.parametrize(("dtype", "photometric"), [("u1", "miniswhite"), ("u2", "minisblack"), ("?", "miniswhite")])
def test_one_plane_reads_alike_however_it_is_labelled(decoded, dtype, photometric, byteorder):
    values = DEEP[:, :, 0] > 30_000 if dtype == "?" else DEEP[:, :, 0].astype(dtype)
    spare_tag = struct.pack(f"{byteorder}HHIH", 285, 3, 1, 2)  # tifffile will not write the planar tag here
    plain = tiff(values, photometric, None, byteorder=byteorder, extratags=[(285, "H", 1, 2)])
    planar = plain.replace(spare_tag, struct.pack(f"{byteorder}HHIH", 284, 3, 1, 2))
    assert planar != plain and np.array_equal(decoded(planar, "gray"), decoded(plain, "gray"))


def test_a_grey_tiff_is_never_inverted_or_made_transparent(decoded):
    grey = DEEP[:, :, 0]
    assert decoded(tiff(grey, "miniswhite", None), "gray") == pytest.approx(1 - grey / 65535, abs=1e-6)
    assert np.array_equal(decoded(tiff(grey, "miniswhite", None), "gray8"), 255 - (grey >> 8))
    planes = tiff(
        DEEP[:, :, :2].astype("u1"), "minisblack", "separate", extrasamples=["unassalpha"], compression="zlib"
    )
    with pytest.raises(SampleError, match="separate planes"):
        decoded(planes)


@pytest.mark.parametrize("highest", [1023, 65535])
def test_a_colour_ppm_keeps_its_bits(decoded, highest):
    values = DEEP[:, :, :3] & highest
    binary = b"P6 17 21 # a comment\n%d\n" % highest + values.astype(">u2").tobytes()
    for data in binary, b"P3 17 21 %d " % highest + b" ".join(b"%d" % value for value in values.flat):
        assert decoded(data, "rgb") == pytest.approx(values / highest, abs=1e-5)
    with pytest.raises(SampleError, match="17×21"):
        decoded(binary, "rgb", max_pixels=17 * 21 - 1)
    with pytest.raises(SampleError):
        decoded(binary[:-2], "rgb")


@pytest.mark.parametrize("mode", ["rgb", "gray8", "PIL", "raw"])
def test_a_tiff_of_several_pages_is_refused(decoded, mode):
    data = encoded(noise(8, 8), "TIFF", save_all=True, append_images=[Image.fromarray(noise(8, 8, seed=1))])
    assert Image.open(io.BytesIO(data)).n_frames == 2
    with pytest.raises(SampleError, match="several pages"):
        decoded(data, mode)


CLASSES = np.kron(noise(4, 4) > 127, np.full((16, 16), 20)).astype(np.uint8)
CROP, NEAREST = RandomResizedCrop(48, flip=0.5), RandomResizedCrop(48, flip=0.5, interpolation="nearest")
MASKS = {
    "palette": Image.fromarray(CLASSES).convert("P"),
    "grey": Image.fromarray(CLASSES),
    "16 bits": Image.fromarray(CLASSES.astype(np.uint16)),
    "twice the size": Image.fromarray(CLASSES.repeat(2, 0).repeat(2, 1)),
}


def pairs(tmp_path, mask):
    members = {"jpg": encoded(CLASSES * 12, "JPEG"), "mask.png": encoded(mask)}
    return write_tar(tmp_path / "x.tar", [(f"{n}.{name}", data) for n in range(8) for name, data in members.items()])


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("transforms", [CROP, [CROP, CROP], [CROP, NEAREST], {"jpg": CROP, "mask.png": [NEAREST, abs]}])
def test_a_picture_and_its_mask_get_one_box_and_no_new_class(tmp_path, mask, transforms):
    options = {"decoders": {"mask.png": "raw"}, "transforms": transforms, "batch_size": 8}
    ((images, masks),) = WebLoader(pairs(tmp_path, MASKS[mask]), fields="jpg mask.png", **options)
    assert np.mean((images[..., 0] > 0.47) == (masks > 10)) > 0.97 and set(np.unique(masks)) == {0, 20}
    assert len({mask.tobytes() for mask in masks}) > 4


def test_palette_indices_are_never_blended(tmp_path):
    loader = WebLoader(pairs(tmp_path, MASKS["palette"]), fields="mask.png", decoders={"png": "raw"}, transforms=CROP)
    assert set(np.unique([mask for (mask,) in loader])) == {0, 20}


@pytest.mark.parametrize(
    ("fields", "transforms"), [("jpg jpg", CROP), ("jpg jpg", [CROP] * 2), ("jpg mask.png", [CROP] * 2)]
)
def test_views_get_boxes_of_their_own(tmp_path, fields, transforms):
    loader = WebLoader(pairs(tmp_path, CLASSES * 12), fields=fields, transforms=transforms, batch_size=8)
    ((first, second),) = loader
    assert np.mean((first > 0.47) == (second > 0.47)) < 0.9
