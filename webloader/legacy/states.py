"""States of versions 1 to 3. Each delivers every unread sample once, though not always in its release's order.

A state's `rules` say which release began its epoch, which may be an earlier one than saved it.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..common import to_msgpack
from ..errors import StateError
from ..sources.plan import SourcePlan
from ..state.compatibility import GATHER, described, shard_names
from ..state.formats import Json, State, parse, refusing_damage
from ..state.positions import ReaderPosition, StreamPosition, WindowPosition
from ..storage.access import label

_AZURE_ACCOUNT = re.compile(r"^((?:az|abfss?)://[^/@]+)@[^/]+")
_NO_NUMBERS = "eJwDAAAAAAE="


def migrated(documents: Sequence[Json], sources: Sequence[SourcePlan]) -> list[State]:
    """`documents` have met their checksums."""
    with refusing_damage():
        flat = [_first(document) if document["version"] == 1 else _later(document) for document in documents]
        states = [parse(document) for document in flat]
        rules = min(document.get("rules", 4) for document in flat)
    if rules > 2:
        return states
    states = [_with_short_names(state, sources) for state in states]
    return _at_latest_buckets([_read_as_before(state, sources, rules) for state in states])


def _first(document: Json) -> Json:
    """Each rank had a stream of its own."""
    step, rank, world_size = document["step"], document["rank"], document["world_size"]
    places = [
        {
            "stream": rank,
            "batch": step,
            "total": None,
            "task": source["task"],
            "consumed": source["consumed"],
            "consumed_by_source": {},
            "reader_task": source["position"]["task"],
            "sources": {"": {**source["position"], "share": 1}},
            "served": None,
            "held": None,
        }
        for source in (document["sources"] if step else ())
    ]
    begun = {"streams": world_size, "slot": step * world_size + rank} if step else {"streams": None, "slot": None}
    more = {"places": places, "stops": [], "rules": 1, "replayable": True, "retired": {}}
    return _later({**document, **begun, **more})


def _later(document: Json) -> Json:
    """With the fields that were added since."""
    if isinstance(document["setup"], str):
        document = {**json.loads(document["position"]), **document, "setup": json.loads(document["setup"])}
    added = {"order_epoch": None, "first_turn": 0, "dealt": None, "whole_until": 0, "longest": 0}
    return {**added, **document, "places": list(map(_stream, document["places"]))}


def _stream(stream: Json) -> Json:
    consumed, pending = stream["consumed_by_source"], stream["held"]
    if isinstance(consumed, Mapping):  # JSON had turned the key None into text
        consumed = [
            (None if name == "null" and name not in stream["sources"] else name, n) for name, n in consumed.items()
        ]
    pending = pending and {"key_sums": {}, "numbers": _NO_NUMBERS, "sources_after": {}, **pending}
    return {"begun": [], "drawn": 0, **stream, "consumed_by_source": consumed, "held": pending}


def _with_short_names(state: State, sources: Sequence[SourcePlan]) -> State:
    """Shards were known by their whole names, which the first release listed without an Azure account."""
    names = {}
    for urls in (urls for source in sources for urls in (source.urls, *(join.urls for join in source.joins))):
        for whole in urls, [_AZURE_ACCOUNT.sub(r"\1", url) for url in urls]:
            names[described(list(map(label, whole)))] = shard_names(urls)

    def renamed(setup: Mapping[str, Any]) -> dict[str, Any]:
        return {key: names.get(value, value) if key in ("shards", "join") else value for key, value in setup.items()}

    setup = renamed(state.setup)
    if "sources" in setup:
        setup["sources"] = {name: renamed(source) for name, source in setup["sources"].items()}
    retired = {name: renamed(source) for name, source in state.position.retired.items()}
    return state._replace(setup=setup, position=replace(state.position, retired=retired))


def _read_as_before(state: State, sources: Sequence[SourcePlan], rules: int) -> State:
    """Write into every stream's position how its release dealt and walked shards, where that differs from today.

    It holds to the end of the order, since streams that share a shard must number its samples alike.
    """
    position, setup = state.position, state.setup
    streams = position.streams or state.world_size
    walk = {"keep_last_sample": False} if rules == 1 and setup["errors"] != "raise" else {}
    if any(field.is_list for source in sources for field in source.selection.required):
        walk["wildcards_fail_early"] = False
    leftovers = len(sources[0].urls) % streams if rules == 1 and sources[0].counts is None else 0
    others_may_have_begun = setup["uneven"] == "allow" and state.world_size > 1
    if setup["shuffle"] == "all" or not (walk or leftovers > 1) or not (position.begun or others_may_have_begun):
        return state
    positions = {}
    for stream in range(streams) if position.replayable else position.positions:
        start = position.positions.get(stream, StreamPosition())
        reader = ReaderPosition.decode(start.reader)
        residues = tuple((stream - number) % streams for number in range(leftovers))
        windows = dict.fromkeys((source.name for source in sources), WindowPosition()) | dict(reader.sources)
        windows = {name: window._replace(residues=residues, walk=walk) for name, window in windows.items()}
        positions[stream] = start._replace(reader=to_msgpack(reader._replace(sources=windows)))
    turn = state.rank if position.turn is None else position.turn
    return state._replace(position=replace(position, streams=streams, turn=turn, positions=positions, replayable=False))


def _at_latest_buckets(states: list[State]) -> list[State]:
    """Ranks that shared one stream under "drop" left its short buckets out, so none may cut those batches again."""
    setup, position, world_size = states[0].setup, states[0].position, states[0].world_size
    dropped_buckets = setup.get("batching") == "Buckets" and setup["uneven"] == "drop"
    if not (dropped_buckets and position.streams == 1 and world_size > 1 and position.begun and not position.finished):
        return states
    if len({state.rank for state in states}) < world_size:
        raise StateError(f"This state's ranks shared a stream of buckets, so it takes the states of all. {GATHER}")
    latest = max((state.position.positions.get(0, StreamPosition()) for state in states), key=lambda own: own.batch)
    return [state._replace(position=replace(state.position, positions={0: latest})) for state in states]
