"""From the states that some ranks saved to the position from which one rank goes on."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..common import to_msgpack
from ..errors import StateError
from .compatibility import GATHER, Setup, check_setup, differs, unknown_place, unknown_sources
from .formats import State
from .positions import (
    BatchSchedule,
    BegunTask,
    Dealt,
    EpochPosition,
    ReaderPosition,
    ResizePoint,
    SetAside,
    StreamPosition,
)
from .unread import NUMBER, Listed, Piece, Unread, deal_again, share_of_pass


class Resuming(NamedTuple):
    """The loader that goes on."""

    setup: Setup
    rank: int
    world_size: int
    streams: int | None  # its argument
    by_ranks: bool  # whether that is "ranks"
    totals: Mapping[str, int]  # each indexed source's number of samples
    sorts: bool  # whether its batching mode does


def resume_unrewound(states: Sequence[State], loader: Resuming) -> EpochPosition:
    """Where the next epoch goes on from this one's end, that is a position like any other."""
    unfinished = [state._replace(position=replace(state.position, finished=False)) for state in states]
    position = resume(unfinished, loader)
    finished = all(state.position.finished for state in states)
    return replace(position, finished=finished, order_epoch=position.seeding_epoch)


def must_start_afresh(states: Sequence[State], loader: Resuming) -> bool:
    """Whether the epoch is over, and what has changed since leaves no place to go on from. All ranks judge alike."""
    if not all(state.position.finished for state in states):
        return False
    try:
        check_setup(states[0], loader.setup, between_epochs=False)
    except StateError:
        return True
    orders = {state.position.seeding_epoch for state in states}  # under "allow", ranks end theirs at different steps
    return len(orders) > 1 or loader.streams not in (None, states[0].position.streams)


def resume(states: Sequence[State], loader: Resuming) -> EpochPosition:
    setup, rank, world_size, streams, by_ranks, totals, _ = loader
    own = next((state for state in states if (state.rank, state.world_size) == (rank, world_size)), None)
    saved = own or states[0]
    rearranged = own is None or _rebatched(saved.setup, setup) or _remixed(saved.setup, setup)
    rearranged = rearranged or (by_ranks and saved.position.streams != world_size)
    unchanged = not rearranged and not _excludes_others(saved.setup, setup)
    if unchanged:
        states = [saved]  # the other ranks' positions do not matter to this one
    _check_same_epoch(states)

    finished = _all_finished(states, alone=own is not None and len(states) == 1, resized=saved.world_size != world_size)
    begun = next((state.position for state in (saved, *states) if state.position.begun), None)
    check_setup(saved, setup, between_epochs=finished or begun is None)
    if finished or begun is None:
        streams = world_size if by_ranks else streams
        return _between_epochs(saved.position, streams, own=own is not None, finished=finished)
    if streams not in (None, begun.streams):
        raise differs("streams", begun.streams, streams)
    if saved.setup["uneven"] == "pad" != setup["uneven"]:
        begun = replace(begun, whole_until=min(_next_turns(states, begun)))
    if unchanged:
        return begun

    next_turns = _next_turns(states, begun)
    begun = replace(begun, longest=max(state.position.longest for state in states))
    if rearranged and (by_ranks or begun.dealt):
        point = _resize_point(next_turns, None)
        _check_not_interleaved((*begun.resize_points, point), min(next_turns), begun.streams or 1)
        return redeal(states, replace(begun, longest=0), min(next_turns), setup, totals, (rank, world_size))
    if saved.world_size == world_size:
        position = replace(begun, turn=next_turns[rank], step=saved.position.step)
        position = replace(position, finished=False, maybe_finished=saved.position.finished)
    else:
        step = (min(next_turns) - begun.first_turn) // world_size
        position = replace(begun, turn=min(next_turns) + rank, step=step, finished=False)
    return _with_streams(position, states, _resize_point(next_turns, saved.setup["batch_size"]), loader)


def _rebatched(before: Setup, now: Setup) -> bool:
    return before.get("batch_size") != now.get("batch_size")


def _remixed(before: Setup, now: Setup) -> bool:
    return before.get("weights") != now.get("weights")


def _excludes_others(before: Setup, now: Setup) -> bool:
    return before.get("exclude") != now.get("exclude")


def _in_step(setup: Setup) -> bool:
    """Whether all ranks have a batch at every step."""
    return bool(setup["uneven"] != "allow" or setup["epochs"] is None)


def _check_same_epoch(states: Sequence[State]) -> None:
    started = [state for state in states if state.position.step]
    runs = {(state.world_size, state.position.epoch, state.position.streams) for state in started}
    if len(runs) > 1 or len({state.position.seeding_epoch for state in started if not state.position.finished}) > 1:
        raise StateError(f"The states are of different runs or epochs. {GATHER}")


def _all_finished(states: Sequence[State], *, alone: bool, resized: bool) -> bool:
    """`alone` says that only this rank's own end matters."""
    first = states[0]
    if not all(state.position.finished for state in states):
        return False
    if alone or _in_step(first.setup) or len({state.rank for state in states}) == first.world_size:
        return True
    if resized:
        raise StateError(f"Rank {first.rank} had ended its epoch, but longer ranks may not have. {GATHER}")
    return False


def _between_epochs(saved: EpochPosition, streams: int | None, *, own: bool, finished: bool) -> EpochPosition:
    streams = streams or saved.streams
    if own:  # other ranks may go on, and later need to know where this one ended
        return replace(saved, streams=streams)
    return EpochPosition(saved.epoch, streams, saved.step if finished else 0, finished)


def _next_turns(states: Sequence[State], position: EpochPosition) -> list[int]:
    """Each former rank's. One whose state is not given is taken to be at the same step as the first that is."""
    assert position.streams
    first = states[0]
    known = {state.rank: state.rank if state.position.turn is None else state.position.turn for state in states}
    was_out_of_step = any(len(point.next_turns) > 1 for point in position.resize_points)
    passes_over_ended_streams = not _in_step(first.setup) and first.world_size % position.streams != 0
    if len(known) < first.world_size and (was_out_of_step or passes_over_ended_streams):
        raise StateError(f"The other ranks' places do not follow from rank {first.rank}'s. {GATHER}")
    if len({state.position.resize_points for state in states}) > 1:
        raise StateError(f"The ranks were last resumed from different checkpoints. {GATHER}")
    turn_of_rank_0 = known[first.rank] - first.rank
    turns = [known.get(rank, turn_of_rank_0 + rank) for rank in range(first.world_size)]
    if first.setup["uneven"] != "allow" and not _same_step(turns):
        raise StateError("The states were saved at different steps. Save them at the same step on every rank.")
    return turns


def _same_step(turns: Sequence[int]) -> bool:
    return max(turns) - min(turns) < len(turns)


def _resize_point(next_turns: list[int], batch_size: int | None) -> ResizePoint:
    if _same_step(next_turns):
        return ResizePoint((min(next_turns),), batch_size)
    return ResizePoint(tuple(sorted(next_turns, key=lambda turn: turn % len(next_turns))), batch_size)


def _with_streams(
    position: EpochPosition, states: Sequence[State], point: ResizePoint, loader: Resuming
) -> EpochPosition:
    """Add the latest known position of each stream that this rank will draw on."""
    assert position.streams and position.turn is not None
    setup, before, first_turn = loader.setup, states[0].setup, min(point.next_turns)
    remixed, rebatched = _remixed(before, setup), _rebatched(before, setup)
    points = (*position.resize_points, point)
    if remixed or rebatched or _excludes_others(before, setup):
        _check_not_interleaved(points, first_turn, position.streams)
    schedule = BatchSchedule(position.streams, setup["batch_size"], _still_needed(points, setup, first_turn))

    # Reading again cannot tell which samples an older mix gave, nor which sorted tasks lost all of theirs.
    loses_sorted_tasks = loader.sorts and bool(before["errors"] == "skip" or before["pipeline"])
    spreads = before["uneven"] == "short" and position.streams > 1 and setup["epochs"] is not None
    ends_replay = remixed or _excludes_others(before, setup) or (rebatched and (loses_sorted_tasks or spreads))
    replayable = all(state.position.replayable for state in states)
    positions = {}
    for stream in schedule.streams_of(position.turn, loader.world_size):
        batch = schedule.first_unconsumed(stream, first_turn)
        known = _latest(states, stream, batch)
        start = known or StreamPosition()
        needs_replay = start.batch < batch and start.total is None
        if needs_replay and known and spreads and ends_replay:
            raise StateError(
                "The ranks were spreading their last rows, so batch_size, exclude and the mix must stay as they were "
                "until this epoch ends."
            )
        if needs_replay and (ends_replay or not (known or replayable)):
            raise unknown_place(stream)
        if remixed:
            names = set(setup["weights"])
            start = _in_new_mix(start, batch, names, set(before["weights"]) - names)
        positions[stream] = start

    former_sources = {**position.retired, **before.get("sources", {})}
    return replace(
        position,
        positions=positions,
        resize_points=schedule.resize_points,
        replayable=replayable and not ends_replay,
        whole_until=first_turn if ends_replay or rebatched else position.whole_until,
        longest=0 if ends_replay or rebatched else position.longest,
        retired={name: source for name, source in former_sources.items() if name not in setup.get("sources", ())},
    )


def _check_not_interleaved(points: Sequence[ResizePoint], first_turn: int, streams: int) -> None:
    """Batches can be cut anew only if no consumed batch of a stream lies after an unconsumed one."""
    if any(max(point.next_turns) > first_turn and streams % len(point.next_turns) for point in points):
        raise StateError(
            "Ranks that shared streams stopped at different points, so batch_size, streams, exclude and the mix "
            'must stay as they were. Change them between epochs, or use uneven="pad".'
        )


def _still_needed(points: Sequence[ResizePoint], setup: Setup, first_turn: int) -> tuple[ResizePoint, ...]:
    """Those that tell of another batch size, or of a later turn that must not come again."""
    sizes_after = [*(point.batch_size for point in points[1:]), setup["batch_size"]]
    return tuple(
        point
        for point, size_after in zip(points, sizes_after, strict=True)
        if point.batch_size != size_after or max(point.next_turns) > first_turn
    )


def _latest(states: Sequence[State], stream: int, batch: int) -> StreamPosition | None:
    """The saved position of a stream that is closest before this batch."""
    saved = [state.position.positions[stream] for state in states if stream in state.position.positions]
    return max((position for position in saved if position.batch <= batch), key=lambda p: p.batch, default=None)


def _in_new_mix(position: StreamPosition, batch: int, names: set[str], left_out: set[str]) -> StreamPosition:
    """The new weights count from here. What a source that is left out gave to a task in progress is set aside."""
    reader, task = ReaderPosition.decode(position.reader)._replace(served=None), position.task
    consumed = position.consumed_by_source()
    if None in consumed and left_out and (not reader.pending or reader.pending.part(left_out)):
        raise unknown_sources()
    kept = {name: count for name, count in consumed.items() if name in names or name is None}
    gone = consumed.total() - sum(kept.values())
    reader = _without_absent_sources(reader, names, consumed)
    if position.total is not None:  # a new source may revive a stream that had ended
        task = max(task, batch)
        reader = reader._replace(task=task)
    return StreamPosition(batch, to_msgpack(reader), task, position.consumed - gone, to_msgpack(list(kept.items())))


def _without_absent_sources(reader: ReaderPosition, names: set[str], consumed: Mapping[str, int]) -> ReaderPosition:
    if not (pending := reader.pending):
        return reader
    absent = {name: pending.part([name]) for name in pending.names if name not in names}
    set_aside = {name: SetAside(own, consumed.get(name, 0)) for name, own in absent.items() if own}
    sources = {**reader.sources, **pending.sources_after}
    return reader._replace(sources=sources, pending=pending.part(names), set_aside={**reader.set_aside, **set_aside})


# `streams="ranks"`: deal what a run has not read to one new stream for each rank.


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
    whole = [task for own in left for task in own.begun]
    tasks = [own for task in whole if (own := _within(task, totals)).numbers]
    absent = [_within(task, [name]) for task in whole for name in sorted(set(task.sources) - set(totals))]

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
    reader = ReaderPosition(batch, sources, begun=(*tasks[rank::world_size], *absent[rank::world_size]), drawn=drawn)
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
        unread, waiting = {**unread, **reader.pending.sources_after}, reader.pending.waiting_samples()
    if position.consumed:  # its task's samples are those that wait, unless it was itself taken over half used
        consumed = dict(position.consumed_by_source()) or {"": position.consumed}
        if reader.pending:
            begun, waiting = [BegunTask((stream, position.task), *zip(*waiting, strict=True)), *begun], []
        begun[0] = begun[0]._replace(consumed=tuple(consumed.items()))
    for name, (pending, count) in reader.set_aside.items():
        if count:
            sources, numbers = zip(*pending.waiting_samples(), strict=True)
            begun.append(BegunTask((stream, position.task), sources, numbers, [(name, count)]))
        else:
            waiting += pending.waiting_samples()
    return _Left(unread, waiting, begun)


def _within(task: BegunTask, sources: Collection[str]) -> BegunTask:
    """The part of it that these sources gave."""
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
