""" "raw" gives the stored values, or an error that names `decoders`."""

import io
import itertools
import struct
import zlib

import numpy as np
import pytest
import tifffile
from helpers import encoded, noise
from PIL import Image

from webloader.decode.members import Codecs

raw = Codecs("rgb", {"img": "raw"}, max_pixels=1000).decoder("img")
FRAMES = [Image.fromarray(noise(5, 7, 3, seed=seed)) for seed in range(2)]


def values(dtype, *bands):
    if dtype[0] == "f" or dtype == "?":
        return np.random.default_rng(0).integers(-1, 2, (5, 8, *bands)).astype(dtype)
    return noise(5, 8, *bands, np.dtype(dtype).itemsize).view(dtype)[..., 0]


def png(rows, width, depth, colour):
    def chunk(kind, data):
        return len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4)

    header = chunk(b"IHDR", struct.pack(">IIBB3x", width, len(rows), depth, colour))
    pixels = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + bytes(row) for row in rows)))
    return b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b"")


def tiff(*pages, later=None, byteorder="<", **options):
    with tifffile.TiffWriter(file := io.BytesIO(), byteorder=byteorder) as writer:
        for number, page in enumerate(pages):
            writer.write(page, **options | (later or {} if number else {}))
    return file.getvalue()


@pytest.mark.parametrize(("colour", "bands"), [(0, ()), (4, (2,)), (2, (3,)), (6, (4,))])
def test_a_png_keeps_sixteen_bits_in_every_band(colour, bands):
    stored = values("u2", *bands)
    np.testing.assert_array_equal(raw(png(stored.astype(">u2"), 8, 16, colour)), stored, strict=True)
    with pytest.raises(ValueError, match="max_pixels"):
        raw(png([b""], 1 << 30, 16, colour))


@pytest.mark.parametrize(
    ("data", "stored"),
    [
        (png([[0b00_01_10_11]], 4, 2, 0), [0, 1, 2, 3]),
        (png([[0x07, 0xF1]], 4, 4, 0), [0, 7, 15, 1]),
        (b"P5 3 1 # classes\n20\n\0\x07\x14", [0, 7, 20]),
        (b"P2 3 1 1023 1 500 1023", [1, 500, 1023]),
    ],
    ids=range(4),
)
def test_values_of_few_bits_are_not_stretched(data, stored):
    assert raw(data).tolist() == [stored]


def test_one_bit_is_a_true_boolean():
    assert raw(png([[0b0100_0000]], 2, 1, 0)).view(np.uint8).tolist() == [[0, 1]]


@pytest.mark.parametrize("dtype", ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "f2", "f4", "f8"])
def test_a_tiff_gives_its_values_or_names_decoders(dtype):
    read = set()
    for bands, photometric, planes, byteorder, compression in itertools.product(
        (1, 2, 3, 4, 5), ("minisblack", "miniswhite", "rgb"), ("contig", "separate"), "<>", (None, "zlib")
    ):
        if (photometric == "rgb" and bands < 3) or (dtype == "?" and bands > 1):
            continue
        stored = values(dtype, bands) if bands > 1 else values(dtype)
        written = np.moveaxis(stored, 2, 0) if bands > 1 and planes == "separate" else stored
        layout = {"photometric": photometric, "planarconfig": planes if bands > 1 else None}
        try:
            assert np.array_equal(raw(tiff(written, byteorder=byteorder, compression=compression, **layout)), stored)
            read.add(bands)
        except ValueError as error:
            assert "decoders=" in str(error)
    assert read >= ({1, 3, 4} if dtype == "u1" else set() if dtype in ("u8", "f2", "f8") else {1})


def test_previews_are_not_pages():
    stored = values("u2")
    assert np.array_equal(raw(tiff(stored, stored[::2, ::2], later={"subfiletype": 1})), stored)
    assert raw(encoded(FRAMES[0], "MPO", save_all=True, append_images=FRAMES[1:])).shape == (5, 7, 3)


@pytest.mark.parametrize("stored", [values("u1", 3), values("u2")], ids=["colour", "16-bit"])
def test_jpeg_2000_is_lossless(stored):
    np.testing.assert_array_equal(raw(encoded(stored, "JPEG2000")), stored, strict=True)


def ten_bit_avif():
    data = bytearray(encoded(FRAMES[0], "AVIF"))
    data[data.index(b"av1C") + 6] |= 0x40
    at = data.index(b"pixi") + 9
    data[at : at + 3] = [10] * 3
    return bytes(data)


LOSSY = {
    **{
        f"frames of {kind}": encoded(FRAMES[0], kind, save_all=True, append_images=FRAMES[1:])
        for kind in ("TIFF", "GIF", "PNG", "WEBP")
    },
    "premultiplied tiff": tiff(values("u1", 4), photometric="rgb", extrasamples=["assocalpha"]),
    "tiff with an extra band": tiff(values("u1", 4), photometric="rgb", extrasamples=["unspecified"]),
    "planar cielab": tiff(np.moveaxis(values("u1", 3), 2, 0), photometric="cielab", planarconfig="separate"),
    "ycbcr tiff": tiff(values("u1", 3), photometric="ycbcr", compression="zlib"),
    "16-bit ppm": b"P6 1 1 65535 " + bytes(range(6)),
    "signed jpeg 2000": encoded(values("u1"), "JPEG2000", signed=True),
    "10-bit avif": ten_bit_avif(),
}


@pytest.mark.parametrize("name", LOSSY)
def test_what_would_be_dropped_is_an_error(name):
    with pytest.raises(ValueError, match="decoders"):
        raw(LOSSY[name])


@pytest.mark.parametrize("mode", ["rgb", "PIL", "raw"])
def test_a_satellite_tiff_is_named_with_its_remedy(mode, caplog):
    data = tiff(values("u2", 13), photometric="minisblack", planarconfig="contig")
    with pytest.raises(ValueError, match=r"TIFF with 13 bands of 16-bit unsigned.*decoders=.*tifffile"):
        Codecs("rgb", {"tif": mode}).decoder("tif")(data)
    assert not caplog.records
