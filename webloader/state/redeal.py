"""`streams="ranks"`: deal what a run has not read to one new stream for each rank."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..common.codec import to_msgpack
from ..errors import StateError
from .compatibility import GATHER, Setup, unknown_place, unknown_sources
from .formats import State
from .positions import BegunTask, Dealt, EpochPosition, ReaderPosition, StreamPosition
from .unread import NUMBER, Listed, Piece, Unread, deal_again, share_of_pass


class _Left(NamedTuple):
    """What one former stream had not delivered."""

    unread: dict[str, Unread]
    waiting: list[tuple[str, int]]  # samples that had left their order, each with its source
    begun: list[BegunTask]


def redeal(
    states: Sequence[State],
    begun: EpochPosition,
    turn: int,
    setup: Setup,
    totals: Mapping[str, int],
    ranks: tuple[int, int],
) -> EpochPosition:
    """Every rank works out the same deal, and keeps its own hand.

    `turn` is the first that was not consumed, and `totals` has each source's number of samples.
    """
    assert begun.streams
    (rank, world_size), former = ranks, _latest_positions(states, begun.streams)
    for stream, position in enumerate(former):
        if position.total is None and position.batch * begun.streams + stream < turn and setup["uneven"] != "allow":
            raise unknown_place(stream)
    left = [_left_of(stream, position) for stream, position in enumerate(former)]
    tasks = [task for own in left for whole in own.begun if (task := _within(whole, totals)).numbers]

    counts = np.zeros(world_size, np.int64)  # the samples that each new stream has yet to deliver
    for number, task in enumerate(tasks):
        counts[number % world_size] += len(task.numbers) - task.skipped
    sources = {}
    for name, total in sorted({**{n: at.total for own in left for n, at in own.unread.items()}, **totals}.items()):
        in_mix = counts if name in totals else np.zeros_like(counts)  # one that has left is kept for its return
        sources[name] = _dealt_source(name, total, left, rank, in_mix, setup["epochs"])

    # Numbers go on from the highest so far, so that no task is seeded as an earlier one was.
    batch = max(1, *(max(position.batch, position.task + 1) for position in former))
    drawn = sum(ReaderPosition.decode(position.reader).drawn for position in former)
    drawn = len(range(rank, drawn - sum(len(own.waiting) for own in left), world_size))  # those will be drawn again
    reader = ReaderPosition(batch, sources, begun=tuple(tasks[rank::world_size]), drawn=drawn)
    steps = sum(state.position.step for state in states) * states[0].world_size // len(states) // world_size
    former_sources = {**begun.retired, **states[0].setup.get("sources", {})}
    return replace(
        begun,
        streams=world_size,
        step=steps,
        finished=False,
        turn=batch * world_size + rank,
        positions={rank: StreamPosition(batch, to_msgpack(reader), batch)},
        resize_points=(),
        replayable=False,
        retired={name: source for name, source in former_sources.items() if name not in totals},
        dealt=Dealt(batch, int(counts.min()), int(counts.max())),
    )


def _latest_positions(states: Sequence[State], streams: int) -> list[StreamPosition]:
    if len({state.rank for state in states}) < states[0].world_size:
        raise StateError(f'With streams="ranks", what is unread follows only from the states of all ranks. {GATHER}')
    latest: dict[int, StreamPosition] = {}
    for state in states:
        for stream, position in state.position.positions.items():
            latest[stream] = max(latest.get(stream, position), position, key=lambda position: position.batch)
    return [latest.get(stream, StreamPosition()) for stream in range(streams)]


def _left_of(stream: int, position: StreamPosition) -> _Left:
    reader = ReaderPosition.decode(position.reader)
    unread, waiting, begun = dict(reader.sources), [], list(reader.begun)
    if reader.pending:
        unread, waiting = dict(reader.pending.sources_after), reader.pending.waiting_samples()
    if position.consumed:  # its task's samples are those that wait, unless it was itself taken over half used
        consumed = dict(position.consumed_by_source()) or {"": position.consumed}
        if not begun:
            begun, waiting = [BegunTask((stream, position.task), *zip(*waiting, strict=True))], []
        begun[0] = begun[0]._replace(consumed=tuple(consumed.items()))
    return _Left(unread, waiting, begun)


def _within(task: BegunTask, sources: Mapping[str, int]) -> BegunTask:
    """Without the sources that have left the mix."""
    kept = [place for place, name in enumerate(task.sources) if name in sources]
    if len(kept) < len(task.sources) and None in dict(task.consumed):
        raise unknown_sources()
    consumed = tuple((name, count) for name, count in task.consumed if name is None or name in sources)
    return BegunTask(task.identity, [task.sources[n] for n in kept], [task.numbers[n] for n in kept], consumed)


def _dealt_source(
    name: str, total: int, left: Sequence[_Left], rank: int, counts: np.ndarray, passes: int | None
) -> Unread:
    """One new stream's part of a source. What every stream gets is added to `counts`."""
    former = [own.unread.get(name, Unread(total)) for own in left]
    next_pass, items = max(unread.next_pass for unread in former), max(unread.items for unread in former)
    by_pass: dict[int, list[list[Piece]]] = defaultdict(lambda: [[] for _ in left])
    for stream, (own, unread) in enumerate(zip(left, former, strict=True)):
        waiting = np.array([number for source, number in own.waiting if source == name], NUMBER)
        pass_numbers, numbers = np.divmod(waiting, max(total, 1) * items)
        listed = [Listed(n, numbers[pass_numbers == n].tobytes()) for n in np.unique(pass_numbers).tolist()]
        behind = [share_of_pass(total, n, stream, len(left)) for n in range(unread.next_pass, next_pass)]
        for piece in *listed, *unread.pieces, *behind:
            by_pass[piece.pass_number][stream].append(piece)
    pieces = [piece for pass_number in sorted(by_pass) for piece in deal_again(by_pass[pass_number], counts)[rank]]
    for stream in range(len(counts)) if passes else ():
        first = next_pass * total + (stream - next_pass * total) % len(counts)
        counts[stream] += len(range(first, passes * total, len(counts)))  # type: ignore[operator]
    return Unread(total, items, None, next_pass, tuple(pieces))
