"""The stored forms of a state: plain JSON with a version and a checksum. Each released version stays readable."""

from __future__ import annotations

import hashlib
import json
from base64 import b64decode, b64encode
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..errors import StateError
from ..tar.table import pack, unpack
from .positions import VERSION, EpochState, Held, ReaderState, ResumePoint, StreamState, WindowPlace
from .turns import Stop


class Saved(NamedTuple):
    setup: dict[str, Any]  # the arguments that decide the order
    rank: int
    world_size: int
    state: EpochState


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def encode(saved: Saved) -> dict[str, Any]:
    state = saved.state
    document = {
        "version": VERSION,
        "setup": saved.setup,
        "rank": saved.rank,
        "world_size": saved.world_size,
        "epoch": state.epoch,
        "step": state.step,
        "finished": state.finished,
        "streams": state.streams,
        "slot": state.slot,
        "places": [_encode_stream(number, stream) for number, stream in state.places.items()],
        "stops": [{"slots": stop.slots, "batch_size": stop.batch_size} for stop in state.stops],
        "rules": state.version,
        "replayable": state.replayable,
        "retired": state.retired,
    }
    plain: dict[str, Any] = json.loads(json.dumps(document))
    return {**plain, "checksum": digest(plain)}


def decode(document: Any) -> Saved:
    if not isinstance(document, Mapping) or not {"version", "checksum"} <= document.keys():
        raise StateError(f"This {type(document).__name__} is not a loader's state. Pass what state_dict() gave.")
    if document["version"] not in (1, 2):
        raise StateError(
            f"The state has format version {document['version']!r:.20}, and this webloader reads up to {VERSION}. "
            "Upgrade it."
        )
    try:
        if digest({name: value for name, value in document.items() if name != "checksum"}) == document["checksum"]:
            state = _decode_1(document) if document["version"] == 1 else _decode_2(document)
            if 0 <= document["rank"] < document["world_size"] and (state.slot is None or (state.streams or 0) > 0):
                return Saved(dict(document["setup"]), document["rank"], document["world_size"], state)
    except (TypeError, ValueError, LookupError, AttributeError, OverflowError, RecursionError):
        pass
    raise StateError("The state is damaged: its checksum or its form is wrong. Use an earlier checkpoint.")


def _encode_stream(number: int, stream: StreamState) -> dict[str, Any]:
    point, reader = stream.point, ReaderState.unpack(stream.point.reader)
    held = reader.held
    return {
        "stream": number,
        "batch": stream.batch,
        "total": stream.total,
        "task": point.task,
        "consumed": point.consumed,
        "consumed_by_source": point.consumed_by_source(),
        "reader_task": reader.task,
        "sources": {name: _encode_place(place) for name, place in reader.places.items()},
        "served": reader.served,
        "held": held and _encode_held(held),
    }


def _encode_held(held: Held) -> dict[str, Any]:
    bits = {"sources": _base64(held.sources), "waiting": _base64(held.waiting)}
    return {"names": held.names, **bits, "key_sums": held.key_sums}


def _encode_place(place: WindowPlace | int) -> Any:
    if isinstance(place, int):
        return place
    return {
        "taken": place.taken,
        "lap": place.lap,
        "window": place.window,
        "opened": place.opened,
        "cursors": unpack(place.cursors),
        "share": place.share,
        "key_sum": place.key_sum,
    }


def _base64(data: bytes) -> str:
    return b64encode(data).decode()


def _decode_2(document: Mapping[str, Any]) -> EpochState:
    return EpochState(
        epoch=document["epoch"],
        streams=document["streams"],
        step=document["step"],
        finished=document["finished"],
        slot=document["slot"],
        places={stream["stream"]: _decode_stream(stream) for stream in document["places"]},
        stops=tuple(Stop(tuple(stop["slots"]), stop["batch_size"]) for stop in document["stops"]),
        version=document["rules"],
        replayable=document["replayable"],
        retired=document["retired"],
    )


def _decode_stream(stream: Mapping[str, Any]) -> StreamState:
    places = {name: p if isinstance(p, int) else _decode_window(p, p["share"]) for name, p in stream["sources"].items()}
    held = stream["held"] and _decode_held(stream["held"])
    reader = pack(ReaderState(stream["reader_task"], places, stream["served"], held))
    outputs = pack(list(stream["consumed_by_source"].items()))
    return StreamState(
        stream["batch"], ResumePoint(reader, stream["task"], stream["consumed"], outputs), stream["total"]
    )


def _decode_held(held: Mapping[str, Any]) -> Held:
    return Held(held["names"], b64decode(held["sources"]), b64decode(held["waiting"]), dict(held.get("key_sums", {})))


def _decode_window(place: Mapping[str, Any], share: float) -> WindowPlace:
    numbers = place["taken"], place["lap"], place["window"], place["opened"]
    return WindowPlace(*numbers, pack(place["cursors"]), share, place.get("key_sum"))


def _decode_1(document: Mapping[str, Any]) -> EpochState:
    """Each rank had a stream of its own, and their number could change between epochs."""
    epoch, step, rank, world_size = (document[name] for name in ("epoch", "step", "rank", "world_size"))
    if not step:
        return EpochState(epoch, finished=document["finished"], version=1)
    places = {}
    for source in document["sources"]:
        reader = ReaderState(source["position"]["task"], {"": _decode_window(source["position"], 1)})
        places[rank] = StreamState(step, ResumePoint(pack(reader), source["task"], source["consumed"]))
    return EpochState(epoch, world_size, step, document["finished"], step * world_size + rank, places, version=1)
