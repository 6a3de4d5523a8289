"""Recognise compressed data, and inflate it in bounded steps: from its start, or from a seek point."""

from __future__ import annotations

import bz2
import lzma
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from zlib_ng import zlib_ng

from ..errors import raise_if_shortage
from .access import CHUNK, Unreadable

# Recognise compressed data by its first bytes and inflate it in bounded steps.

if sys.version_info >= (3, 14):
    from compression import zstd as zstd
else:
    from backports import zstd as zstd

MAGIC_SIZE = 10
DeflateError: Any = zlib_ng.error

_BLOCK = CHUNK // 2

_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"
    rb"|(?P<xz>\xfd7zXZ\0)|(?P<bzip2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))"
)
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "gzip": lambda: zlib_ng.decompressobj(31),
    "zstd": lambda: zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: 31}),
    "xz": lzma.LZMADecompressor,
    "bzip2": bz2.BZ2Decompressor,
}


class Corrupt(Unreadable):
    """The bytes came, but do not inflate."""


def damaged(kind: str, cause: Exception) -> Corrupt:
    return Corrupt(f"its {kind} data is damaged ({cause}). Copy or write it again.")


def detect(head: bytes) -> str | None:
    match = _MAGIC.match(head)
    return match.lastgroup if match else None


def decompressed(stored: Iterator[bytes]) -> tuple[bool, Iterator[bytes]]:
    """Whether the bytes are plain, and what they hold. A server may compress a compressed file once more."""
    outer, chunks = detect_in(stored)
    if outer is None:
        return True, chunks
    return False, _inflate_if_compressed(inflate(chunks, outer))


def _inflate_if_compressed(chunks: Iterator[bytes]) -> Iterator[bytes]:
    kind, chunks = detect_in(chunks)
    yield from chunks if kind is None else inflate(chunks, kind)


def detect_in(chunks: Iterator[bytes]) -> tuple[str | None, Iterator[bytes]]:
    head = b""
    while len(head) < MAGIC_SIZE and (chunk := next(chunks, b"")):
        head += chunk
    return detect(head), chain(iter([head] if head else []), chunks)  # unlike a list, an iterator lets go of it


def inflate(chunks: Iterable[bytes], kind: str) -> Iterator[bytes]:
    """Inflate any number of joined streams. Unlike the libraries' file classes, refuse trailing junk."""
    return (output for output, _, _ in inflate_in_steps(chunks, kind, _BLOCK) if output)


def inflate_in_steps(chunks: Iterable[bytes], kind: str, step: int) -> Iterator[tuple[bytes, int, int | None]]:
    """Each output, with the stored bytes that it took at most, and where its stream began if it is that one's first."""
    stream, used = None, 0
    for data in _even_steps(chunks, step):
        used += len(data)
        while True:
            start = None
            if stream is None:
                if not (data := data.lstrip(b"\0")):  # padding between streams is allowed
                    break
                stream, start = _DECOMPRESSORS[kind](), used - len(data)
            try:
                output = stream.decompress(data, CHUNK)
            except Exception as error:  # each library has a class of its own
                raise_if_shortage(error)
                raise damaged(kind, error) from None
            yield output, used, start
            if stream.eof:
                data, stream = stream.unused_data, None
            elif not (data := getattr(stream, "unconsumed_tail", b"")) and len(output) < CHUNK:
                break
    if stream is not None:
        raise Corrupt(
            f"its {kind} data is cut short. Copy or write it again, or if it is in parts join them with cat first."
        )


def _even_steps(chunks: Iterable[bytes], step: int) -> Iterator[bytes]:
    """A failing step loses its output, so the steps must not depend on how the bytes arrived."""
    pending = bytearray()
    for chunk in chunks:
        missing = -len(pending) % step
        pending += chunk[:missing]
        if len(pending) == step:
            yield bytes(pending)
            pending.clear()
        rest = len(chunk) - max(len(chunk) - missing, 0) % step
        for at in range(missing, rest, step):
            yield chunk[at : at + step]
        pending += chunk[rest:]
    yield bytes(pending)


# Enter gzip's deflate stream at a block, and guess where blocks begin.
#
# A block may begin at any bit, and zlib takes whole bytes. Shifting the data would not do, since stored blocks align
# themselves to bytes. So the bits before the block are replaced with empty blocks that are just as much too long.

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


# Seek points: places from which a compressed shard can be inflated with nothing that lies before.

LEAST_SPACING = 576 << 10  # of the archive between points, which is then less than twice this
_GZIP_TRAILER = 8


class SeekPoint(NamedTuple):
    bit: int = 0  # of the stored file
    offset: int = 0  # of the archive
    window: bytes | None = None  # what a gzip block refers back to, compressed; None where a stream or frame begins
    doubtful: bool = False  # whether its offset may be wrong


def wants_point(samples: int, offset: int) -> bool:
    """Whether to have one after so many samples. Powers of two make them coincide with the ends of shuffled blocks."""
    return samples > 0 and (samples & -samples) * offset >= LEAST_SPACING * samples


def inflate_from(point: SeekPoint, kind: str, stored: Iterator[bytes]) -> Iterator[bytes]:
    """The archive from the point on. `stored` begins with the byte that has the point's bit."""
    if point.window is not None:
        return inflate_from_block(point.bit % 8, zlib_ng.decompress(point.window), stored)
    return inflate(stored, kind) if point.bit else decompressed(stored)[1]


def inflate_from_block(bit: int, window: bytes, stored: Iterator[bytes], step: int = CHUNK) -> Iterator[bytes]:
    stream = None
    for data in stored:
        try:
            if stream is None and data:
                stream, data = entered(data[0], bit, window), data[1:]
            while stream and not stream.eof and (output := stream.decompress(data, step)):
                yield output
                data = stream.unconsumed_tail
        except DeflateError as error:
            raise damaged("gzip", error) from None
        if stream and stream.eof:
            yield from inflate(_after(_GZIP_TRAILER, chain([stream.unused_data], stored)), "gzip")
            return


def _after(count: int, chunks: Iterator[bytes]) -> Iterator[bytes]:
    for chunk in chunks:
        yield chunk[count:]
        count = max(count - len(chunk), 0)
