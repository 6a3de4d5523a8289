"""Each kernel against Pillow, NumPy or the Python path. `make test-sanitized` runs these under ASan and UBSan."""

import io
import os
from collections import Counter
from unittest import mock

import numpy as np
import pictures
import pytest
from helpers import frozen, npy, write_tar
from pictures import SeededCrop, by_pillow, check_both_paths, without_kernels
from PIL import Image

from webloader import CenterCrop, LoaderError, RandomResizedCrop, WebLoader, kernels
from webloader.decode import png
from webloader.decode.crops import reduction
from webloader.decode.images import decode_array
from webloader.decode.resize import Box, Span, resize

pytestmark = pytest.mark.skipif(os.environ.get("WEBLOADER_KERNELS") == "off", reason="the kernels are switched off")


@pytest.fixture(params=["best", "portable"], autouse=True)
def taken(request):
    """Counts the calls of each kernel, by whether it gave a result."""
    assert kernels.instructions, "the kernels were not built"
    counts = Counter()

    def counting(name):
        def call(*arguments, kernel=getattr(kernels.native, name)):  # noqa: B008
            result = kernel(*arguments)
            counts[name, result == len(arguments[0]) if name == "decode_pngs" else bool(result)] += 1
            return result

        return call

    kernels.native.choose_instructions(request.param == "portable")
    names = "decode_jpeg", "decode_pngs", "gather", "resize"
    with mock.patch.multiple(kernels.native, **{name: counting(name) for name in names}):
        yield counts
    kernels.native.choose_instructions(kernels.instructions == "portable")


def seeds(count):
    return map(np.random.default_rng, range(count))


def any_layout(rng, array):
    """The same values, planar, reversed, transposed or spread out in memory."""
    order, steps = rng.permutation(3), [int(rng.choice([1, 1, 1, -1, 2])) for _ in range(3)]
    memory = np.zeros([2 * array.shape[axis] for axis in order], array.dtype).transpose(np.argsort(order))
    view = memory[:: steps[0], :: steps[1], :: steps[2]][: array.shape[0], : array.shape[1], : array.shape[2]]
    view[...] = array
    return [array, view, array.transpose(2, 0, 1).copy().transpose(1, 2, 0)][rng.integers(3)]


def test_a_resize_has_the_bits_of_pillows(taken):
    for rng in seeds(1500):
        height, width, channels = pictures.side(rng, 300), pictures.side(rng, 300), rng.integers(1, 5)
        values, box = pictures.pixels(rng, height, width, channels), pictures.box(rng, height, width, 150)
        expected = np.stack([by_pillow(Image.fromarray(values[:, :, n]), box) for n in range(channels)], 2)
        dtype, shape = rng.choice([np.uint8, np.float32]), expected.shape
        out = [np.empty(shape, dtype), np.empty((channels, *shape[:2]), dtype).transpose(1, 2, 0)][rng.integers(2)]
        assert resize(any_layout(rng, values), box, out) is out
        assert np.array_equal(out, expected if dtype == np.uint8 else expected / np.float32(255))
        with without_kernels():
            assert np.array_equal(resize(values, box), expected)
    assert taken == {("resize", True): 1500}


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_thousands_of_weights_do_not_overflow(taken, interpolation):
    white, box = (
        np.full((40, 30_000), 255, np.uint8),
        Box(Span.whole(0, 40, 4), Span.whole(0, 30_000, 8), interpolation),
    )
    assert np.array_equal(resize(white, box), by_pillow(Image.fromarray(white), box)) and taken["resize", True]


def test_every_part_of_a_jpeg_has_the_bits_of_pillows(taken):
    for rng in seeds(1200):
        data = pictures.jpeg(rng)
        image = Image.open(io.BytesIO(data))
        rows, columns = (pictures.span(rng, side).cropped for side in image.size[::-1])
        expected = np.atleast_3d(image)[rows, columns]
        out = np.empty((expected.shape[2], *expected.shape[:2]), np.uint8).transpose(1, 2, 0)
        assert kernels.native.decode_jpeg(data, 1, rows.start, columns.start, out)
        assert np.array_equal(out, expected)


def test_a_crop_of_a_jpeg_is_pillows_at_full_scale_and_the_python_paths_at_any(taken):
    factors = Counter()
    for seed, rng in enumerate(seeds(1500)):
        data, crop = pictures.jpeg(rng, 400), SeededCrop(seed, [6, 70][seed % 2])
        assert check_both_paths(data, "rgb8", crop)
        factors[reduction(crop.box)] += 1
        if reduction(crop.box) == 1:
            expected = by_pillow(pictures.as_viewed(data), crop.box)
            assert np.array_equal(decode_array("rgb8", 1 << 20, crop, data), expected)
    assert min(factors[factor] for factor in (1, 2, 4, 8)) >= 10
    assert not taken["decode_jpeg", False] and not taken["resize", False]


@pytest.mark.parametrize("factor", [2, 4, 8])
def test_every_part_of_a_reduced_jpeg_has_the_bits_of_pillows_draft(factor):
    for rng in seeds(300):
        data = pictures.jpeg(rng)
        image = Image.open(io.BytesIO(data))
        if min(image.size) < 2 * factor:
            continue
        image.draft(None, (image.width // factor, image.height // factor))
        rows, columns = (pictures.span(rng, side).cropped for side in image.size[::-1])
        expected = np.atleast_3d(image)[rows, columns]
        out = np.empty((expected.shape[2], *expected.shape[:2]), np.uint8).transpose(1, 2, 0)
        assert kernels.native.decode_jpeg(data, factor, rows.start, columns.start, out)
        assert np.array_equal(out, expected)


def test_a_damaged_jpeg_gives_the_same_pixels_or_error_with_and_without_the_kernel(taken):
    decoded = 0
    for seed, rng in enumerate(seeds(500)):
        data = pictures.jpeg(rng, 100)
        for _ in range(8):
            decoded += check_both_paths(pictures.damaged(rng, data), "rgb8", SeededCrop(seed, [6, 70][seed % 2]))
    assert 400 < taken["decode_jpeg", True] <= decoded < 3000 and taken["decode_jpeg", False] > 1000


def test_damage_far_from_the_crop_is_an_error():
    file = io.BytesIO()
    Image.fromarray(pictures.pixels(np.random.default_rng(0), 200, 200)).save(file, "JPEG")
    data = file.getvalue()
    for broken in data[:-90] + data[-2:], data[:700] + data[900:], data[:-90]:
        with pytest.raises(ValueError):
            decode_array("rgb8", 1 << 20, CenterCrop(8), broken)


@pytest.mark.parametrize("options", [{"progressive": True}, {"keep_rgb": True}, {"mode": "CMYK"}], ids=str)
def test_an_unusual_jpeg_is_given_up_and_still_gets_the_quick_resize(taken, options):
    image, file = Image.fromarray(pictures.pixels(np.random.default_rng(0), 60, 80)), io.BytesIO()
    image.convert(options.get("mode", "RGB")).save(file, "JPEG", **options)
    cropped = decode_array("rgb8", 1 << 20, crop := SeededCrop(3), file.getvalue())
    assert np.array_equal(cropped, by_pillow(Image.open(file).convert("RGB"), crop.box))
    assert taken["resize", True] == 1 and not taken["decode_jpeg", True]


def test_a_png_has_the_bits_of_pillows(taken):
    for rng in seeds(1500):
        data = pictures.png(rng)
        assert np.array_equal(png.decode(data, 3), pictures.as_viewed(data))
        assert check_both_paths(data, "gray8") and check_both_paths(data, "rgba8")
    assert taken["decode_pngs", True] > 2000


def test_a_damaged_png_gives_the_same_pixels_or_error_with_and_without_the_kernel(taken):
    for rng in seeds(500):
        data = pictures.png(rng)
        for _ in range(8):
            check_both_paths(pictures.damaged(rng, data))
    assert taken["decode_pngs", True] > 20 and taken["decode_pngs", False] > 2000


def any_array(rng, shape, dtype):
    """Mostly of this shape and type."""
    if rng.random() < 0.03:
        shape, dtype = [((*shape, 1), dtype), (shape[::-1], dtype), (shape, ">i4"), (shape, "f4")][rng.integers(4)]
    array = rng.integers(100, size=shape).astype(dtype)
    return npy(np.asfortranarray(array) if rng.random() < 0.01 else array)


def any_sample(rng, length, size):
    members = {
        "cls": b"%d" % rng.integers(10),
        "npy": any_array(rng, (length, 3), "i4"),
        "ragged.npy": any_array(rng, (rng.integers(2 * length),), "u2"),
        "jpg" if rng.random() < 0.1 else "png": pictures.png(rng, size if rng.random() < 0.99 else None),
        "photo.jpg": pictures.jpeg(rng, 40),
    }
    return {name: pictures.damaged(rng, data) if rng.random() < 0.01 else data for name, data in members.items()}


def everything(path, **options):
    """What a loader gives, and the error that ends it."""
    found, loader = [], WebLoader(path, batch_size=6, **options)
    try:
        found += ((frozen(batch), loader.padding) for batch in loader)
    except LoaderError as error:
        found.append(str(error).partition(" at 0x")[0])
    return found, len(loader.stats().skipped)


def test_columns_give_what_single_samples_give(tmp_path, taken):
    for rng in seeds(60):
        length, size = rng.choice([1, 20, 400]), (pictures.side(rng, 40), pictures.side(rng, 40))
        samples = [any_sample(rng, length, size) for _ in range(20)]
        members = [(f"{n}.{name}", data) for n, sample in enumerate(samples) for name, data in sample.items()]
        path = write_tar(tmp_path / rng.choice(["x.tar", "x.tgz"]), members)
        common = {"errors": str(rng.choice(["raise", "skip", "replace"])), "decode": str(rng.choice(["rgb", "rgb8"]))}
        for options in (
            {"fields": "npy cls"},
            {"fields": "png;jpg __key__", "converters": ["torch_np", None]},
            {"fields": "ragged.npy npy png;jpg", "tensor_batches": False},
            {"fields": "cls photo.jpg", "transforms": [abs, RandomResizedCrop(9, flip=0.5)], "converters": "torch_np"},
            {"fields": "png;jpg photo.jpg", "transforms": CenterCrop(12)},
        ):
            ours = everything(path, **common, **options)
            with without_kernels(), mock.patch("webloader.decode.rows.RowBuilder._columns", return_value=[]):
                assert ours == everything(path, **common, **options)
    assert taken["gather", True] > 300 and taken["gather", False] and taken["decode_pngs", False]
