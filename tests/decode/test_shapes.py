"""A member's shape comes from its header."""

import gzip
import io

import numpy as np
import pytest
import tifffile
from helpers import encoded, noise, npy
from PIL import Image

from webloader.decode.members import Codecs

IMAGE = Image.fromarray(noise(123, 301, 3))
TURNED = Image.Exif()
TURNED[0x0112] = 6
shape = Codecs(None, {}, max_pixels=1).shape


def tiff(array, **options):
    tifffile.imwrite(file := io.BytesIO(), array, **options)
    return file.getvalue()


def versioned(array, version):
    np.lib.format.write_array(file := io.BytesIO(), array, version)
    return file.getvalue()


IMAGES = {
    **{kind: encoded(IMAGE, kind) for kind in ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "JPEG2000")},
    "progressive jpeg": encoded(IMAGE, "JPEG", progressive=True),
    "jpeg with a thumbnail": encoded(IMAGE, "JPEG", comment=encoded(noise(8, 8), "JPEG"), exif=Image.Exif()),
    "lossless webp": encoded(IMAGE, "WEBP", lossless=True),
    "extended webp": encoded(noise(123, 301, 4), "WEBP"),
    "pbm": encoded(IMAGE.convert("1"), "PPM"),
    "13-band tiff": tiff(noise(123, 301, 13), planarconfig="contig", photometric="minisblack"),
    "big-endian bigtiff": tiff(noise(123, 301), bigtiff=True, byteorder=">"),
}
ARRAYS = {
    "plain": npy(noise(123, 301)),
    "fortran": npy(np.asfortranarray(noise(123, 301))),
    "big-endian": npy(np.zeros((123, 301), ">f4")),
    "objects": npy(np.full((123, 301), None)),
    "version 2": versioned(noise(123, 301), (2, 0)),
    "version 3": versioned(np.zeros((123, 301), [("π", "u1")]), (3, 0)),
}


@pytest.mark.parametrize("name", IMAGES | ARRAYS)
def test_the_start_of_a_member_gives_its_shape_or_an_error(name):
    data = (IMAGES | ARRAYS)[name]
    assert shape("any", data[:2048]) == shape("any.gz", gzip.compress(data, 1)[:2048]) == (123, 301)
    for length in range(200):
        try:
            found = shape("any", data[:length])
        except (ValueError, OSError):
            continue
        assert found == (123, 301), length


@pytest.mark.parametrize(
    "data",
    [
        encoded(IMAGE, "AVIF", speed=10),
        encoded(IMAGE, "TIFF", compression="tiff_lzw"),
        encoded(IMAGE, "TIFF", exif=TURNED),
        encoded(IMAGE, "JPEG", icc_profile=noise(100_000).tobytes()),
    ],
    ids=["avif", "tiff with its tags last", "turned tiff", "jpeg with a long header"],
)
def test_a_whole_member_gives_the_shape_that_is_decoded(data):
    expected = np.asarray(Image.open(io.BytesIO(data)).convert("L")).shape
    assert shape("img", data) == shape("img.gz", gzip.compress(data, 1)) == expected


@pytest.mark.parametrize("dimensions", [(), (0,), (2, 3, 4)])
def test_an_array_has_all_its_axes(dimensions):
    assert shape("npy", npy(np.zeros(dimensions))) == dimensions


def test_other_members_have_no_shape():
    with pytest.raises(ValueError, match="starts with b'hello'"):
        shape("txt", b"hello")
