"""Whether a saved state fits the loader that is to go on from it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import StateError
from ..storage.access import common_folder, label
from .formats import State, digest

Setup = Mapping[str, Any]

GATHER = (
    "Save the list of every rank's state_dict(), as torch.distributed.all_gather_object gives it, "
    "and pass that list to each rank. With torch.distributed.checkpoint, save webloader.stateful(loader)."
)

_JUDGED_ELSEWHERE = {"sources", "weights", "indexed", "keys", "exclude"}
_DATA = {"shards", "counts", "join", "select", "expand", "every_member"}  # these may differ between epochs


def check_setup(saved: State, setup: Setup, *, between_epochs: bool) -> None:
    for name in _in_telling_order(setup, saved.setup):
        before, now = saved.setup.get(name), setup.get(name)
        if name == "uneven" and _may_change_uneven(saved, now, between_epochs=between_epochs):
            continue
        if before != now and not _may_change(name, before, setup, between_epochs=between_epochs):
            raise differs(name, before, now)
    if not between_epochs:
        check_indexes(saved.setup, setup)
        for name in setup.get("sources", {}):
            _check_source(name, saved, setup)


def _may_change(name: str, before: Any, setup: Setup, *, between_epochs: bool) -> bool:
    if name == "errors":  # a run that an error stopped may go on past it; the other way, tasks would not line up
        return between_epochs or before == "raise"
    if name == "shuffle" and between_epochs:  # as it does when streams="ranks" comes or goes
        return str(before).partition(", with")[0] == str(setup[name]).partition(", with")[0]
    if name == "counts" and "indexed" in setup:  # the index says more than a manifest, which may have come or gone
        return True
    if name == "batch_size":
        still_batched = "batching" in setup or None not in (before, setup.get(name))
        return between_epochs or still_batched
    return name in _JUDGED_ELSEWHERE or (between_epochs and name in _DATA)


def _may_change_uneven(saved: State, now: Any, *, between_epochs: bool) -> bool:
    """These two cut the same batches, as long as none has been spread."""
    before = saved.setup.get("uneven")
    none_is_spread = before == "pad" or between_epochs or saved.position.streams == 1
    return {before, now} == {"pad", "short"} and none_is_spread


def _in_telling_order(now: Setup, before: Setup) -> list[str]:
    """Last comes the one that only follows from other arguments."""
    return sorted({**now, **before}, key=lambda name: name == "every_member")


def check_indexes(saved: Setup, setup: Setup) -> None:
    for name, now in setup.get("indexed", {}).items():
        before, keys = saved.get("indexed", {}).get(name, now), (saved.get("keys", {}).get(name), setup["keys"][name])
        if before != now or (all(keys) and keys[0] != keys[1]):
            whose = f" of source {name!r}" if name else ""
            change = f"held {before}, and hold {now} now" if before != now else "held other keys, or in another order"
            raise StateError(
                f"The shards{whose} have changed since this order began: they {change}. "
                "Restore them, or start afresh with a new loader and no state."
            )


def _check_source(name: str, saved: State, setup: Setup) -> None:
    source, former_sources, retired = setup["sources"][name], saved.setup["sources"], saved.position.retired
    before = former_sources.get(name) or retired.get(name, source)
    for argument in _in_telling_order(source, before):
        if before.get(argument) != source.get(argument) and not (argument == "counts" and "indexed" in setup):
            raise differs(f"source {name!r}'s {argument}", before.get(argument), source.get(argument))
    renamed_from = [old for old, was in former_sources.items() if was == source and old not in setup["sources"]]
    if renamed_from and name not in former_sources and name not in retired:
        raise StateError(
            f"Source {name!r} has the shards of {renamed_from[0]!r}, and would start them afresh. Keep the old name."
        )


def differs(name: str, saved: Any, now: Any) -> StateError:
    if name.endswith("select"):
        return StateError(
            f"The state was saved with {saved or 0} functions as {name}, but this loader has {now or 0}. "
            "Change select between epochs. To leave samples out from a checkpoint on, pass their keys as exclude."
        )
    if name.endswith("every_member"):
        return StateError(
            f"When the state was saved, no map or decode function saw {name.removesuffix('every_member')}whole "
            "samples, and now one does. That changes which members are read, so add it between epochs."
        )
    return StateError(
        f"The state was saved with {name}={saved!r}, but this loader has {name}={now!r}. "
        "Use the saved value, or leave the state out and call set_epoch()."
    )


def unknown_place(stream: int) -> StateError:
    return StateError(f"The place of stream {stream} does not follow from the states given. {GATHER}")


def unknown_sources() -> StateError:
    return StateError(
        "A source cannot leave the mix here, since it is unknown which samples it gave to the task in progress. "
        "In an endless mix, give it weight=0. Otherwise change the sources between epochs. "
        "A pipeline can keep each __key__."
    )


def shard_names(urls: Sequence[str]) -> str:
    """Below their common folder and without their queries, so that a state outlives a move and a signature."""
    folder = common_folder(urls)
    return described([label(url).removeprefix(folder) for url in urls])


def described(names: list[str]) -> str:
    return f"{len(names)} from {names[0][-200:]} ({digest(names)})"
