"""How many samples sources have, about. A finite mix is weighed by that, so that its sources end together."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace

from ..storage.access import CHUNK, Access, Unreadable
from ..storage.buffers import ChunkBuffer
from ..storage.compression import decompressed
from ..storage.fetch import fetch_ahead, identify
from ..storage.urls import scheme
from ..tar.fields import split_name
from ..tar.walk import walk
from .plan import SourcePlan

_CYCLE = 100_000  # what the weights add up to, about; as whole numbers they come out of a state as they went in
_PROBED_BYTES, _PROBED_SAMPLES = 8 * CHUNK, 20  # of a source's first shard, both at least
_PROBED_SHARDS = 8  # remote ones whose sizes stand for all
_PATIENCE = 30.0  # seconds; an estimate is not worth waiting out an outage


def sizes_of(sources: Sequence[SourcePlan], access: Access) -> list[float]:
    access = replace(access, timeout=min(access.timeout, _PATIENCE))
    return [_samples(own, access) * (own.subset[1] - own.subset[0] if own.subset else 1) for own in sources]


def weighed_by_size(sources: Sequence[SourcePlan], access: Access) -> tuple[SourcePlan, ...]:
    sizes = sizes_of(sources, access)
    weights = (max(round(size * _CYCLE / (sum(sizes) or 1)), 1) for size in sizes)
    return tuple(replace(source, weights=((0, weight),)) for source, weight in zip(sources, weights, strict=True))


def _samples(source: SourcePlan, access: Access) -> float:
    """Where nothing has counted them, an estimate from the start of the first shard and the sizes of the others."""
    if source.counts is not None:
        return sum(source.counts)
    urls = source.urls
    if not scheme(urls[0]) and not os.path.isfile(os.path.join(access.folder, urls[0])):
        return len(urls)  # a named pipe can be read only once
    samples, stored = _probe(urls[0], access, source.selection.last_dot)
    sizes = []
    for url in urls[:: -(-len(urls) // _PROBED_SHARDS) if scheme(urls[0]) else 1]:
        with suppress(Unreadable):  # the reader will report it
            sizes.append(stored if scheme(url) == "pipe" else identify(url, access, int)[0] or stored)  # type: ignore[arg-type]
    return samples / stored * sum(sizes) / len(sizes) * len(urls) if samples and sizes else len(urls)


def _probe(url: str, access: Access, last_dot: bool) -> tuple[float, int]:
    """How many samples lie in so many of the shard's first bytes, as they are stored."""
    keys: set[bytes | None] = set()
    stored = 0

    def first_bytes() -> Iterator[bytes]:
        """Up to a whole megabyte, so that the result does not depend on how the bytes arrive."""
        nonlocal stored
        with closing(fetch_ahead(url, CHUNK, access, int)) as chunks:  # type: ignore[arg-type]
            for chunk in chunks:
                while chunk:
                    piece, chunk = chunk[: CHUNK - stored % CHUNK], chunk[CHUNK - stored % CHUNK :]
                    stored += len(piece)
                    yield piece
                    if stored % CHUNK == 0 and stored >= _PROBED_BYTES and len(keys) >= _PROBED_SAMPLES:
                        return

    with suppress(Unreadable), closing(first_bytes()) as chunks:  # type: ignore[type-var]
        for _, name, *_ in walk(ChunkBuffer(decompressed(chunks)[1], 0)):
            keys.add(name and split_name(name, last_dot)[0])
    return len(keys - {None}), stored
