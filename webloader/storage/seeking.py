"""Seek points: places from which a compressed shard can be inflated with nothing that lies before."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from zlib_ng import zlib_ng

from .access import CHUNK
from .compression import DeflateError, damaged, decompressed, inflate
from .deflate import entered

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
