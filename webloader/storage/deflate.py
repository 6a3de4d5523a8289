"""Enter gzip's deflate stream at a block, and guess where blocks begin.

A block may begin at any bit, and zlib takes whole bytes. Shifting the data would not do, since stored blocks align
themselves to bytes. So the bits before the block are replaced with empty blocks that are just as much too long.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from zlib_ng import zlib_ng

from .compression import DeflateError

WINDOW = 1 << 15  # how far back a block may refer
LONGEST_HEADER = 600  # bytes after a guess that `likely_blocks` looks at

# Bits in the order in which they are read. Neither block is the last, and each holds only its end mark.
_FIXED_BLOCK = "0" + "10" + "0000000"
_DYNAMIC_BLOCK = "".join(
    [
        "0" + "01" + "00000" + "00000" + "1111",  # 257 literal codes, one distance code, 19 code-length codes
        "000" * 2 + "100" + "000" * 14 + "100" + "000",  # of those, "a run of zeros" and "length 1" have one bit
        "1" + "1111111" + "1" + "1101011",  # 138 and 118 literals that do not occur
        "0" + "0",  # the end mark and the distance have length 1
        "0",
    ]
)
_PREFACES = {  # by the bit at which a block begins, as a number and its length
    len(bits) % 8: (int(bits[::-1] or "0", 2), len(bits))
    for bits in (_DYNAMIC_BLOCK * odd + _FIXED_BLOCK * count for odd in (0, 1) for count in range(4))
}

# For four lengths of three bits, how much of the space of codes they take, in 128ths.
_SHARES = np.array([0, 64, 32, 16, 8, 4, 2, 1], np.uint16)
_SPACE_TAKEN = _SHARES[np.arange(1 << 12)[:, None] >> np.arange(0, 12, 3) & 7].sum(1, np.uint16)
_LENGTH_MASKS = np.array([(1 << 3 * (count + 4)) - 1 for count in range(16)], np.int64)


def entered(first_byte: int, bit: int, window: bytes) -> Any:
    """A decompressor that has taken the block's first byte, from that bit on."""
    preface, length = _PREFACES[bit]
    stream = zlib_ng.decompressobj(-15, zdict=window)
    stream.decompress((preface | first_byte >> bit << length).to_bytes(length // 8 + 1, "little"))
    return stream


def _has_sound_header(data: bytes, bit: int) -> bool:
    start = bit // 8
    try:
        entered(data[start], bit % 8, b"").decompress(data[start + 1 : start + LONGEST_HEADER], 1)
    except DeflateError as error:
        return "too far back" in str(error)  # which it would not be with its window
    return True


def likely_blocks(data: bytes) -> Iterator[int]:
    """The bits at which a stored or a dynamic block may begin that does not end its stream, the latest first."""
    count = len(data) - LONGEST_HEADER
    if count <= 0:
        return iter(())
    words = np.ndarray(count + 8, "<i8", data, strides=(1,)).copy()  # one begins at every byte
    pairs = np.ndarray(count + 8, "<u2", data, strides=(1,)).copy()

    # A stored block has three zero bits, and then its length and the complement of that.
    stored = np.flatnonzero(pairs[1 : count + 1] == ~pairs[3 : count + 3])
    stored = stored[pairs[stored] & 0xE0 == 0] * 8 + 5

    # A dynamic block begins with the bits 001, and its code lengths fill the space of codes exactly. Nearly
    # all have twelve or more of those, which bit 16 says.
    begins = ((~pairs & ~pairs >> 1 & pairs >> 2)[:count] & pairs[2 : count + 2]).astype(np.uint8)
    bits = np.flatnonzero(np.unpackbits(begins, bitorder="little").view(bool))
    counts, at = words[bits >> 3] >> (bits & 7) + 13 & 15, bits + 17
    lengths = words[at >> 3] >> (at & 7) & _LENGTH_MASKS[counts]
    taken = sum(_SPACE_TAKEN[lengths >> shift & 0xFFF] for shift in range(0, 60, 12))
    guesses = sorted([*stored.tolist(), *bits[taken == 128].tolist()], reverse=True)
    return (bit for bit in guesses if _has_sound_header(data, bit))
