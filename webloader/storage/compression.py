"""Recognise compressed data by its first bytes and inflate it in bounded steps."""

from __future__ import annotations

import bz2
import lzma
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

from zlib_ng import zlib_ng

from ..errors import raise_if_shortage
from .access import CHUNK, Unreadable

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
    return detect(head), chain([head] if head else [], chunks)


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
