"""Random pictures and boxes, and each decoded in two ways, for the kernels' property tests and the fuzzer."""

import io
import itertools
import struct
import zlib
from unittest import mock

import numpy as np
import simplejpeg
from PIL import Image, ImageOps

from webloader import kernels
from webloader.decode.crops import Crop
from webloader.decode.images import decode_array
from webloader.decode.resize import Box, Span

MAX_PIXELS = 1 << 22


def without_kernels():
    return mock.patch.object(kernels, "instructions", None)


def side(rng, longest):
    return int(longest ** rng.random() + rng.random())


def pixels(rng, height, width, channels=3):
    """Noise, hard edges or a smooth field: they give the longest codes, the largest values and the longest runs."""
    kind, shape = rng.integers(4), (height, width, channels)
    if kind == 0:
        return rng.integers(256, size=shape, dtype=np.uint8)
    if kind == 1:
        cells = rng.integers(2, size=shape, dtype=np.uint8) * 255
        return cells.repeat(size := rng.integers(1, 9), 0).repeat(size, 1)[:height, :width].copy()
    y, x = np.mgrid[:height, :width, :1][:2]
    waves = 128 + 140 * np.sin(y * rng.random(channels) / 5 + x * rng.random(channels) / 5)
    return (waves + (kind - 2) * rng.normal(0, 6, shape)).clip(0, 255).astype(np.uint8)


def jpeg(rng, longest=150):
    """A baseline file of any sampling, quality, restart interval and tables."""
    values = pixels(rng, side(rng, longest), side(rng, longest))
    quality, sampling = int(rng.choice([1, 10, 50, 75, 90, 96, 100])), rng.integers(5)
    if sampling == 4:
        return simplejpeg.encode_jpeg(values, quality, colorsubsampling="440")
    image, file = Image.fromarray(values[:, :, 0] if sampling == 3 else values), io.BytesIO()
    options = {"subsampling": int(sampling % 3), "restart_marker_blocks": int(rng.choice([0, 0, 1, 3, 20]))}
    options |= {"exif": oriented(int(rng.integers(1, 9)))} if rng.random() < 0.3 else {}
    # With a table of its own Pillow must hold the whole file, for which it allows too little if that is noise.
    with mock.patch("PIL.ImageFile.MAXBLOCK", 8 * values.size + 4096):
        image.save(file, "JPEG", quality=quality, optimize=bool(rng.integers(2)), **options)
    return file.getvalue()


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def png(rng, size=None):
    """Random bytes behind random filter types, which is a valid picture of any colour type and depth."""
    height, width = size or (side(rng, 50), side(rng, 50))
    colour, values = [(0, 1), (2, 3), (3, 1), (4, 2), (6, 4)][rng.integers(5)]
    depth = int(rng.choice([1, 2, 4, 8])) if values == 1 else 8
    rows = rng.integers(rng.choice([3, 256]), size=(height, 1 + (width * values * depth + 7) // 8), dtype=np.uint8)
    rows[:, 0] = rng.integers(5, size=height)
    stream = zlib.compress(rows.tobytes(), int(rng.integers(10)))
    cuts = [0, *sorted(rng.integers(len(stream), size=rng.integers(3))), len(stream)]
    chunks = [chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0))]
    chunks += [chunk(b"tEXt", b"Title\0a test")] * rng.integers(2)
    chunks += [chunk(b"PLTE", rng.bytes(3 * rng.integers(1, (1 << depth) + 1)))] * (colour == 3)
    chunks += [chunk(b"IDAT", stream[start:stop]) for start, stop in itertools.pairwise(cuts)]
    return b"".join([b"\x89PNG\r\n\x1a\n", *chunks, chunk(b"IEND", b"")])


def damaged(rng, data):
    """Cut short, or with a bit flipped, or with some bytes missing or overwritten."""
    at, kind = int(rng.integers(len(data))), rng.integers(6)
    if kind == 0:
        return data[:at] + data[-2:] * rng.integers(2)
    if kind == 1:
        return data[:at] + rng.bytes(rng.integers(4)) + data[at + rng.integers(1, 4) :]
    return data[:at] + bytes([data[at] ^ 1 << rng.integers(8)]) + data[at + 1 :]


def span(rng, limit, longest=70):
    """Half of its ends lie at an edge."""
    start = int(rng.choice([0, 0, limit - 1, *rng.integers(limit, size=3)]))
    length = int(rng.choice([limit - start, rng.integers(limit - start) + 1]))
    resized = length if rng.random() < 0.1 else side(rng, longest)
    first = int(rng.choice([0, rng.integers(resized)]))
    return Span(start, length, resized, first, int(rng.choice([resized - first, rng.integers(resized - first) + 1])))


def box(rng, height, width, longest=70):
    interpolation = str(rng.choice(["bilinear", "bicubic"]))
    return Box(span(rng, height, longest), span(rng, width, longest), interpolation, bool(rng.integers(2)))


class SeededCrop(Crop):
    """Any box at all, and the same one each time."""

    def __init__(self, seed, longest=70):
        self._seed, self._longest = seed, longest

    def _plan(self, height, width):
        self.box = box(np.random.default_rng(self._seed), height, width, self._longest)
        self._height, self._width = self.box.rows.count, self.box.columns.count
        return self.box


def by_pillow(image, box):
    """Pillow's own crop, resize, crop and flip."""
    rows, columns, interpolation, flip = box
    image = image.crop((columns.start, rows.start, columns.start + columns.length, rows.start + rows.length))
    image = image.resize((columns.resized, rows.resized), Image.Resampling[interpolation.upper()])
    image = image.crop((columns.first, rows.first, columns.first + columns.count, rows.first + rows.count))
    return np.asarray(image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if flip else image)


def as_viewed(data, mode="RGB"):
    """Upright, and on white unless the mode has alpha."""
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    if mode != "RGBA" and image.has_transparency_data:
        colours, alpha = np.split(np.asarray(image.convert("RGBA"), float), [3], axis=2)
        image = Image.fromarray((colours * alpha / 255 + 255 - alpha).round().astype(np.uint8))
    return image.convert(mode)


def oriented(number):
    exif = Image.Exif()
    exif[0x0112], exif[0x010F] = number, "a camera"
    return exif


def outcome(data, mode="rgb8", crop=None):
    """The pixels, or the error."""
    try:
        array = decode_array(mode, MAX_PIXELS, crop, data)
    except Exception as error:
        return type(error), str(error).partition(" at 0x")[0]
    return array.shape, array.tobytes()


def check_both_paths(data, mode="rgb8", crop=None):
    """Return whether it was decoded."""
    ours = outcome(data, mode, crop)
    with without_kernels():
        assert ours == outcome(data, mode, crop)
    return isinstance(ours[0], tuple)
