"""A place in an epoch, and its saved form."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..errors import StateError
from .stream import Position

VERSION = 1


class Place(NamedTuple):
    """What comes next: the outputs of the tasks from number `task` on, less the first `consumed`.

    `position` is that task's or an earlier one's.
    """

    position: Position = Position()
    task: int = 0
    consumed: int = 0


class Progress(NamedTuple):
    epoch: int = 0
    step: int = 0
    finished: bool = False
    place: Place | None = Place()  # None when only the step is known, as from another rank's state


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def save(progress: Progress, setup: Mapping[str, Any], rank: int, world_size: int) -> dict[str, Any]:
    place = progress.place
    state = {
        "version": VERSION,
        "setup": setup,
        "rank": rank,
        "world_size": world_size,
        "epoch": progress.epoch,
        "step": progress.step,
        "finished": progress.finished,
        # A list, so that a loader that mixes several sources can use the same format.
        "sources": [] if place is None else [{**place._asdict(), "position": Position(*place.position)._asdict()}],
    }
    plain: dict[str, Any] = json.loads(json.dumps(state))
    return {**plain, "checksum": digest(plain)}


def restore(saved: Any, setup: Mapping[str, Any], rank: int, world_size: int) -> Progress:
    """`saved` is one rank's state, or a list of all ranks'."""
    states = [_verified(state) for state in (saved if isinstance(saved, list | tuple) and saved else [saved])]
    state = next((state for state in states if state["rank"] == rank), states[0])
    for name, now in setup.items():
        # A run that an error stopped may go on by skipping it. The other way, tasks would not line up.
        free = name == "errors" and (now == "skip" or state["finished"] or not state["step"])
        if state["setup"].get(name) != now and not free:
            raise _differs(name, state["setup"].get(name), now)
    progress = Progress(state["epoch"], state["step"], state["finished"])
    if progress.finished or progress.step == 0:
        return progress
    if state["world_size"] != world_size:
        raise _differs("world_size", state["world_size"], world_size)
    if state["rank"] != rank or not state["sources"]:
        return progress._replace(place=None)
    (source,) = state["sources"]
    return progress._replace(place=Place(Position(**source["position"]), source["task"], source["consumed"]))


def _verified(state: Any) -> Mapping[str, Any]:
    if not isinstance(state, Mapping) or not {"version", "checksum"} <= state.keys():
        raise StateError(f"This {type(state).__name__} is not a loader's state. Pass what state_dict() gave.")
    if state["version"] != VERSION:
        raise StateError(
            f"The state has format version {state['version']!r}, and this webloader reads {VERSION}. Upgrade it."
        )
    try:
        sound = digest({name: value for name, value in state.items() if name != "checksum"}) == state["checksum"]
    except (TypeError, ValueError):
        sound = False
    if not sound:
        raise StateError("The state is damaged: its checksum is wrong. Use an earlier checkpoint.")
    return state


def _differs(name: str, saved: Any, now: Any) -> StateError:
    return StateError(
        f"The state was saved with {name}={saved!r}, but this loader has {name}={now!r}. "
        "Use the saved value, or leave the state out and call set_epoch()."
    )
