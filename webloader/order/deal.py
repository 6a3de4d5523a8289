"""Share the shards of one pass between ranks."""

from __future__ import annotations

from collections.abc import Sequence

from ..tar.reader import Piece


def deal(order: Sequence[int], counts: Sequence[int] | None, rank: int, world_size: int) -> list[Piece]:
    if counts is not None:
        return _equal_run(order, counts, rank, world_size)
    whole = len(order) - len(order) % world_size
    # Each shared shard starts at another rank, so that their odd samples do not all go to the first.
    shared = [Piece(shard, (rank - n) % world_size, None, world_size) for n, shard in enumerate(order[whole:])]
    return [Piece(shard) for shard in order[rank:whole:world_size]] + shared


def share(total: int, rank: int, world_size: int) -> range:
    """A rank's contiguous run of `total` items. The first ranks take the extra ones."""
    each, extra = divmod(total, world_size)
    start = rank * each + min(rank, extra)
    return range(start, start + each + (rank < extra))


def _equal_run(order: Sequence[int], counts: Sequence[int], rank: int, world_size: int) -> list[Piece]:
    run = share(sum(counts), rank, world_size)
    pieces, first = [], 0
    for shard in order:
        count = counts[shard]
        start, stop = max(run.start - first, 0), min(run.stop - first, count)
        # Whoever reads a shard's last sample reads on to its end, which checks the count.
        if start < stop or (count == 0 and shard % world_size == rank):
            pieces.append(Piece(shard, start if count else 0, stop if 0 <= stop < count else None))
        first += count
    return pieces
