"""What is known of a source's index without opening any of its parts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import ShardError
from ..storage.excerpts import checksum
from ..storage.urls import label
from .format2 import decode_head, head_size


class Summary(NamedTuple):
    """Of one shard's part. A manifest that was made with `--offsets` has one for each shard."""

    place: str | bytes  # a path or URL, or with nowhere to store it the part itself
    head_size: int
    head_checksum: int
    samples: int
    size: int  # of the shard as it is stored
    archive_size: int
    stamp: str  # the shard's time or ETag
    last_dot: bool
    damage: Sequence[Any] | None = None
    keys: int | None = None  # a checksum of them all, in their order
    probe: int | None = None

    @classmethod
    def of(cls, place: str | bytes, start: bytes) -> Summary:
        """From the start of the part, with all of its head. Raises ValueError."""
        head, size = decode_head(start), head_size(start)
        facts = head.samples, head.size, head.archive_size, head.stamp, head.last_dot, head.damage
        return cls(place, size, checksum(start[:size]), *facts, head.checksums[-1], head.probe)


class Index:
    """Samples are numbered through all the shards, in stored order."""

    def __init__(self, urls: Sequence[str], summaries: Sequence[Summary]) -> None:
        self.urls, self.summaries = urls, summaries
        self.counts = [summary.samples for summary in summaries]
        self.starts = np.cumsum([0, *self.counts])
        self.archive_size = sum(summary.archive_size for summary in summaries)
        pairs = zip(urls, summaries, strict=True)
        self.damage = [ShardError(label(url), *summary.damage) for url, summary in pairs if summary.damage]

    def __len__(self) -> int:
        return int(self.starts[-1])

    def shards(self, numbers: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.starts, numbers, "right") - 1
