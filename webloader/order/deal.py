"""Share the shards of one pass between streams."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from ..tar.piece import Piece


def deal(
    order: Sequence[int], counts: Sequence[int] | None, stream: int, streams: int, residues: Sequence[int] = ()
) -> list[Piece]:
    """`residues` may say which samples the stream reads of each shard that is left over."""
    if counts is not None:
        return _equal_run(order, counts, stream, streams)
    whole = len(order) - len(order) % streams
    given = [Piece(shard, 0, None, streams, range(r, r + 1)) for shard, r in zip(order[whole:], residues, strict=False)]
    shared = given or _equal_stretch(order[whole:], stream, streams)
    return [Piece(shard) for shard in order[stream:whole:streams]] + shared


def _equal_stretch(shards: Sequence[int], stream: int, streams: int) -> list[Piece]:
    """Each shard has as many residues as there are streams. Laid end to end, a stream's lie in at most two shards."""
    # A stride near the golden ratio spreads even a short shard's samples evenly over the residues.
    strides = itertools.count(round(streams * 0.618) if len(shards) > 1 else 1)
    stride = next(stride for stride in strides if math.gcd(stride, streams) == 1)
    start, stop = stream * len(shards), (stream + 1) * len(shards)
    places = range(start // streams, -(-stop // streams))
    return [Piece(shards[n], 0, None, streams, range(start - n * streams, stop - n * streams), stride) for n in places]


def share(total: int, rank: int, world_size: int) -> range:
    """A rank's contiguous run of `total` items. The first ranks take the extra ones."""
    each, extra = divmod(total, world_size)
    start = rank * each + min(rank, extra)
    return range(start, start + each + (rank < extra))


def _equal_run(order: Sequence[int], counts: Sequence[int], stream: int, streams: int) -> list[Piece]:
    run = share(sum(counts), stream, streams)
    pieces, first = [], 0
    for shard in order:
        count = counts[shard]
        start, stop = max(run.start - first, 0), min(run.stop - first, count)
        # Whoever reads a shard's last sample reads on to its end, which checks the count.
        if start < stop or (count == 0 and shard % streams == stream):
            pieces.append(Piece(shard, start if count else 0, stop if 0 <= stop < count else None))
        first += count
    return pieces
