"""Read a stretch of look-alike samples at once, with NumPy instead of a loop over headers.

This is only a short cut. It makes every check that `walk` and `Grouper` make, and leaves to them
whatever is not plainly regular.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .walk import BLOCK, has_useful_record

_MAGIC = int.from_bytes(b"usta", "little")
_FILE, _PAX = b"0x"
# Two octal numbers and the sum of the checksum's own field come from one product with bytes 124 to 155.
_WEIGHTS = np.zeros((32, 3))
_WEIGHTS[:11, 0] = 8.0 ** np.arange(10, -1, -1)
_WEIGHTS[24:30, 1] = 8.0 ** np.arange(5, -1, -1)
_WEIGHTS[24:, 2] = 1
_ZERO_DIGITS = ord("0") * _WEIGHTS.sum(0) * (1, 1, 0)
# Under these masks, the same bytes must be octal digits that end in a NUL or a space. The time may be anything.
_MASK = np.frombuffer(b"\xf8" * 11 + b"\xdf" + bytes(12) + b"\xf8" * 6 + b"\xdf\xdf", np.uint64)
_MASKED = np.frombuffer(b"0" * 11 + bytes(13) + b"0" * 6 + bytes(2), np.uint64)
_ODD_BASE = re.compile(rb"\.[^/\0]*\0").search
_ODD_TEXTS = (b"/\0", b"\0\0", b"\0./", b"\0__meta__/", b"__MACOSX/", b"Thumbs\0", b"desktop\0")


class Stretch(NamedTuple):
    keys: list[bytes]
    offsets: np.ndarray  # of the data in the buffer: a row for each sample, a column for each member
    sizes: np.ndarray
    ends: np.ndarray  # of the samples in the buffer


def find_stretch(buffer: bytes, start: int, suffixes: Sequence[bytes]) -> Stretch | None:
    """The whole samples from `start` on whose members are named key + suffix, in this order."""
    blocks = np.frombuffer(buffer, np.uint8, (len(buffer) - start) & -BLOCK, start).reshape(-1, BLOCK)
    names, at, sizes = _files(blocks)
    period = len(suffixes)
    count = (len(names) - 1) // period  # only the next sample's key shows that one is over
    keys = _keys(names[: count * period + 1], suffixes) if count > 0 else None
    if keys is None:
        return None
    offsets = (at[: count * period].reshape(count, period) + 1) * BLOCK + start
    sizes = sizes[: count * period].reshape(count, period)
    return Stretch(keys, offsets, sizes, offsets[:, -1] + ((sizes[:, -1] + BLOCK - 1) & -BLOCK))


def _files(blocks: np.ndarray) -> tuple[list[bytes], np.ndarray, np.ndarray]:
    """Names, header blocks and sizes of the ordinary files that follow one another from the first block."""
    at = np.flatnonzero(blocks[:, 257:261].view("<u4") == _MAGIC)
    headers = blocks[at]
    numbers = np.ascontiguousarray(headers[:, 124:156])
    sizes, stored, own = (numbers @ _WEIGHTS - _ZERO_DIGITS).astype(np.int64).T
    is_pax = headers[:, 156] == _PAX
    # A sum that overflows would need a header of high bytes, which is then left to the walker.
    sound = headers.sum(1, np.uint16) - own + 8 * ord(" ") == stored
    sound &= (numbers.view(np.uint64) & _MASK == _MASKED).all(1)
    sound &= (is_pax & (sizes <= BLOCK) & (sizes > 0)) | ((headers[:, 156] == _FILE) & (headers[:, 345] == 0))
    # Data may look like a header. Only a chain of sizes that leads to a block makes it one.
    sound[:1] &= at[:1] == 0
    sound[1:] &= (at + 1 + (sizes + BLOCK - 1) // BLOCK)[:-1] == at[1:]
    sound[1:] &= ~(is_pax[1:] & is_pax[:-1])
    length = len(at) if sound.all() else int(sound.argmin())
    files, pax = np.flatnonzero(~is_pax[:length]), np.flatnonzero(is_pax[: max(length - 1, 0)])
    if len(pax) and has_useful_record(blocks[at[pax] + 1, : sizes[pax].max()].tobytes()):
        files = files[:0]
    return headers[files, :100].view("S100").ravel().tolist(), at[files], sizes[files]


def _keys(names: list[bytes], suffixes: Sequence[bytes]) -> list[bytes] | None:
    """The keys of all samples but the last, of which `names` has only the first member."""
    period, cut = len(suffixes), -len(suffixes[0])
    stems = [name[:cut] for name in names[::period]]
    for column, suffix in enumerate(suffixes):
        expected = (suffix + b"\0").join(stems[:-1] if column else stems) + suffix
        if b"\0".join(names[column::period]) != expected:
            return None
    keys = [stem.removeprefix(b"./") for stem in stems] if stems[0][:2] == b"./" else stems
    joined = b"\0".join([b"", *keys, b""])
    if joined.count(b"\0") != len(keys) + 1 or len(set(keys)) != len(keys) or _ODD_BASE(joined):
        return None
    return None if any(text in joined for text in _ODD_TEXTS) else keys[:-1]
