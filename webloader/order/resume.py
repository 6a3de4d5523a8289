"""From the states that some ranks saved to the place where one rank goes on."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..errors import StateError
from ..tar.table import pack
from .formats import Saved, decode
from .positions import EpochState, ReaderState, ResumePoint, StreamState
from .turns import Stop, Turns

_BY_SOURCE = {"sources", "weights", "indexed"}  # these are compared by `_check_sources`
_GATHER = (
    "Save the list of every rank's state_dict(), as torch.distributed.all_gather_object gives it, "
    "and pass that list to each rank."
)


def resume(
    documents: Any, setup: Mapping[str, Any], former_shards: str, rank: int, world_size: int, streams: int | None
) -> EpochState:
    """`documents` is one rank's state or a list of several ranks'. `streams` is the loader's argument."""
    saves = list(map(decode, documents if isinstance(documents, list | tuple) and documents else [documents]))
    for saved in saves:
        if saved.state.version == 1 and saved.setup.get("shards") == former_shards:
            saved.setup["shards"] = setup["shards"]
    own = next((saved for saved in saves if (saved.rank, saved.world_size) == (rank, world_size)), None)
    saved, unchanged = own or saves[0], own is not None and not _changed(own.setup, setup)
    if unchanged:
        saves = [saved]  # the others' places do not matter to this rank
    elif len({(other.world_size, other.state.epoch, other.state.streams) for other in saves if other.state.step}) > 1:
        raise StateError(f"The states are of different runs or epochs. {_GATHER}")
    resized = saved.world_size != world_size
    finished = _all_finished(saves, alone=own is not None and len(saves) == 1, resized=resized)
    begun = [other.state for other in (saved, *saves) if other.state.slot is not None]
    _check_setup(saved, setup, at_rest=finished or not begun)

    if finished or not begun:
        state = saved.state
        kept = streams or (None if state.version == 1 and finished else state.streams)
        if own:  # other ranks may go on, and later need to know where this one ended
            return replace(state, streams=kept)
        return EpochState(state.epoch, kept, state.step if finished else 0, finished, version=state.version)
    if streams not in (None, begun[0].streams):
        raise _differs("streams", begun[0].streams, streams)
    if unchanged:
        return saved.state
    slots = _next_slots(saves, begun[0])
    slot, step = (min(slots) + rank, min(slots) // world_size) if resized else (slots[rank], saved.state.step)
    state = replace(begun[0], slot=slot, step=step, finished=False, maybe_finished=saved.state.finished and not resized)
    return _with_places(saves, state, Stop(_by_residue(slots), saved.setup["batch_size"]), setup, world_size)


def _changed(saved: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    return any(saved.get(name) != now.get(name) for name in ("batch_size", "weights"))


def _in_step(setup: Mapping[str, Any]) -> bool:
    """Whether all ranks have a batch at every step."""
    return bool(setup["uneven"] != "allow" or setup["epochs"] is None)


def _all_finished(saves: Sequence[Saved], *, alone: bool, resized: bool) -> bool:
    """`alone` says that only this rank's own end matters."""
    first = saves[0]
    if not all(saved.state.finished for saved in saves):
        return False
    if alone or _in_step(first.setup) or len({saved.rank for saved in saves}) == first.world_size:
        return True
    if resized:
        _warn(f"Rank {first.rank} had ended its epoch. What longer ranks had left of it is not read. {_GATHER}")
    return resized


def _next_slots(saves: Sequence[Saved], state: EpochState) -> list[int]:
    """Each old rank's. One whose state is not given is taken to be at the same step as the others."""
    assert state.streams
    known = {saved.rank: saved.rank if saved.state.slot is None else saved.state.slot for saved in saves}
    rank, old_size = saves[0].rank, saves[0].world_size
    skipping = any(len(stop.slots) > 1 for stop in state.stops) or (
        not _in_step(saves[0].setup) and old_size % state.streams
    )
    if len(known) < old_size and skipping:
        raise StateError(f"The other ranks' places do not follow from rank {rank}'s. {_GATHER}")
    if len({saved.state.stops for saved in saves}) > 1:
        raise StateError(f"The ranks were last resumed from different checkpoints. {_GATHER}")
    slots = [known.get(other, known[rank] - rank + other) for other in range(old_size)]
    if saves[0].setup["uneven"] != "allow" and max(slots) - min(slots) >= old_size:
        raise StateError("The states were saved at different steps. Save them at the same step on every rank.")
    return slots


def _by_residue(slots: list[int]) -> tuple[int, ...]:
    in_step = max(slots) - min(slots) < len(slots)
    return (min(slots),) if in_step else tuple(sorted(slots, key=lambda slot: slot % len(slots)))


def _with_places(
    saves: Sequence[Saved], state: EpochState, stop: Stop, setup: Mapping[str, Any], world_size: int
) -> EpochState:
    """Give the state the latest known place of each stream that this rank will draw on."""
    assert state.streams and state.slot is not None
    old, base = saves[0].setup, min(stop.slots)
    turns = Turns(state.streams, setup["batch_size"], _needed((*state.stops, stop), setup["batch_size"], base))
    remixed, rebatched = (old.get(name) != setup.get(name) for name in ("weights", "batch_size"))
    ragged = [other for other in (*state.stops, stop) if max(other.slots) > base and state.streams % len(other.slots)]
    if ragged and (remixed or rebatched):
        raise StateError(
            "Ranks that shared streams stopped at different points, so batch_size and the mix must stay as they "
            'were. Change them between epochs, or use uneven="pad".'
        )
    # Replaying cannot tell which samples an older mix gave, nor which bucketed tasks lost all of theirs.
    uncounted = old["errors"] == "skip" or old["pipeline"]
    final = remixed or (rebatched and uncounted and str(old.get("batching")).startswith(("Buckets", "Budget")))
    replayable = all(saved.state.replayable for saved in saves)
    places = {}
    for turn in range(turns.sharing(world_size)[0]):
        number = (state.slot + turn * world_size) % state.streams
        index = turns.first_open(number, base)
        known = [place for saved in saves if (place := saved.state.places.get(number)) and place.batch <= index]
        place = max(known, key=lambda place: place.batch, default=StreamState())
        if place.batch < index and place.total is None and (final or not (known or replayable)):
            raise StateError(f"The place of stream {number} does not follow from the states given. {_GATHER}")
        places[number] = _remixed(place, index, set(setup["weights"])) if remixed else place
    retired = {**state.retired, **old.get("sources", {})}
    retired = {name: source for name, source in retired.items() if name not in setup.get("sources", ())}
    return replace(state, places=places, stops=turns.stops, replayable=replayable and not final, retired=retired)


def _needed(stops: Sequence[Stop], batch_size: int | None, base: int) -> tuple[Stop, ...]:
    """The stops that still tell something: a batch size, or a slot that must not come again."""
    sizes_after = [*(stop.batch_size for stop in stops[1:]), batch_size]
    pairs = zip(stops, sizes_after, strict=True)
    return tuple(stop for stop, size in pairs if stop.batch_size != size or max(stop.slots) > base)


def _remixed(place: StreamState, index: int, names: set[str]) -> StreamState:
    """The new weights count from here. What a source that is left out gave to a task in progress no longer counts."""
    point = place.point
    consumed = point.consumed_by_source()
    kept = {name: count for name, count in consumed.items() if name in names}
    reader, task = ReaderState.unpack(point.reader)._replace(served=None), point.task
    if place.total is not None:  # a new source may revive a stream that had ended
        reader, task = reader._replace(task=max(task, index)), max(task, index)
    gone = consumed.total() - sum(kept.values())
    return StreamState(index, ResumePoint(pack(reader), task, point.consumed - gone, pack(list(kept.items()))))


def _check_setup(saved: Saved, setup: Mapping[str, Any], *, at_rest: bool) -> None:
    for name in {**setup, **saved.setup}:
        before, now = saved.setup.get(name), setup.get(name)
        # A run that an error stopped may go on past it. The other way, tasks would not line up.
        free = name == "errors" and (at_rest or before == "raise")
        free |= name == "batch_size" and (at_rest or None not in (before, now) or "batching" in setup)
        if before != now and not free and name not in _BY_SOURCE:
            raise _differs(name, before, now)
    if not at_rest:
        _check_sources(saved, setup)


def _check_sources(saved: Saved, setup: Mapping[str, Any]) -> None:
    for name, now in setup.get("indexed", {}).items():
        if (before := saved.setup.get("indexed", {}).get(name, now)) != now:
            raise StateError(
                f"The shards{f' of source {name!r}' if name else ''} held {before} when the state was saved, and hold "
                f"{now} now. Restore them, or start the epoch afresh."
            )
    for name, source in setup.get("sources", {}).items():
        before = saved.setup["sources"].get(name) or saved.state.retired.get(name, source)
        for argument in {**source, **before}:
            if before.get(argument) != source.get(argument):
                raise _differs(f"source {name!r}'s {argument}", before.get(argument), source.get(argument))
        gone = [old for old, was in saved.setup["sources"].items() if was == source and old not in setup["sources"]]
        if gone and name not in saved.setup["sources"]:
            _warn(f"Source {name!r} starts afresh, though it has the shards of {gone[0]!r}. Places are kept by name.")
        if name in saved.state.retired:
            _warn(f"Source {name!r} is back in the mix. Samples that it gave just before it left may come again.")


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=4)


def _differs(name: str, saved: Any, now: Any) -> StateError:
    return StateError(
        f"The state was saved with {name}={saved!r}, but this loader has {name}={now!r}. "
        "Use the saved value, or leave the state out and call set_epoch()."
    )
