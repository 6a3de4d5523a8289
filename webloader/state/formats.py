"""The stored forms of a state: plain JSON with a version and a checksum. Each released version stays readable."""

from __future__ import annotations

import hashlib
import json
import zlib
from base64 import b64decode, b64encode
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..common.codec import from_msgpack, to_msgpack
from ..errors import StateError
from .positions import BegunTask, Dealt, EpochPosition, PendingPosition, ReaderPosition, StreamPosition, WindowPosition
from .rules import CURRENT, RULES
from .schedule import ResizePoint
from .unread import Listed, Unread

Json = Mapping[str, Any]


class State(NamedTuple):
    """What one rank saves."""

    setup: dict[str, Any]  # the arguments that decide the order
    rank: int
    world_size: int
    position: EpochPosition
    version: int = CURRENT.version  # of the format that it was read from


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def encode(state: State) -> dict[str, Any]:
    """The keys are the same at every step and hold no containers, as `torch.distributed.checkpoint` needs."""
    position = state.position
    details = {
        "slot": position.turn,
        "places": [_encode_stream(number, stream) for number, stream in position.positions.items()],
        "stops": [{"slots": point.next_turns, "batch_size": point.batch_size} for point in position.resize_points],
        "rules": position.rules.version,
        "replayable": position.replayable,
        "retired": position.retired,
        "order_epoch": position.order_epoch,
        "first_turn": position.first_turn,
        "dealt": position.dealt,
        "whole_until": position.whole_until,
        "longest": position.longest,
    }
    document = {
        "version": CURRENT.version,
        "rank": state.rank,
        "world_size": state.world_size,
        "epoch": position.epoch,
        "step": position.step,
        "finished": bool(position.finished),
        "streams": position.streams,
        "setup": json.dumps(state.setup, separators=(",", ":")),
        "position": json.dumps(details, separators=(",", ":")),
    }
    return {**document, "checksum": digest(document)}


def decode_all(documents: Any) -> list[State]:
    """One rank's state, or a list of several ranks'."""
    return list(map(decode, documents if isinstance(documents, list | tuple) and documents else [documents]))


def decode(document: Any) -> State:
    if not isinstance(document, Mapping) or not {"version", "checksum"} <= document.keys():
        raise StateError(f"This {type(document).__name__} is not a loader's state. Pass what state_dict() gave.")
    if document["version"] not in list(RULES):
        raise StateError(
            f"The state has format version {document['version']!r:.20}, and this webloader reads up to "
            f"{CURRENT.version}. Upgrade it."
        )
    try:
        return _checked(document)
    except (TypeError, ValueError, LookupError, AttributeError, OverflowError, RecursionError, zlib.error):
        raise StateError(
            "The state is damaged: its checksum or its form is wrong. Use an earlier checkpoint. "
            "With torch.distributed.checkpoint on several ranks, save webloader.stateful(loader)."
        ) from None


def _checked(document: Json) -> State:
    if digest({name: value for name, value in document.items() if name != "checksum"}) != document["checksum"]:
        raise ValueError("wrong checksum")
    if document["version"] >= 3:
        document = {**json.loads(document["position"]), **document, "setup": json.loads(document["setup"])}
    position = _decode_1(document) if document["version"] == 1 else _decode_position(document)
    if not 0 <= document["rank"] < document["world_size"] or (position.begun and (position.streams or 0) <= 0):
        raise ValueError("impossible ranks or streams")
    return State(dict(document["setup"]), document["rank"], document["world_size"], position, document["version"])


def _encode_stream(number: int, stream: StreamPosition) -> Json:
    reader = ReaderPosition.decode(stream.reader)
    return {
        "stream": number,
        "batch": stream.batch,
        "total": stream.total,
        "task": stream.task,
        "consumed": stream.consumed,
        "consumed_by_source": list(stream.consumed_by_source().items()),  # JSON would turn the key None into text
        "reader_task": reader.task,
        "sources": _encode_sources(reader.sources),
        "served": reader.served,
        "held": reader.pending and _encode_pending(reader.pending),
        "begun": reader.begun,
        "drawn": reader.drawn,
    }


def _encode_pending(pending: PendingPosition) -> Json:
    return {
        "names": pending.names,
        "sources": b64encode(pending.sources).decode(),
        "waiting": b64encode(pending.waiting).decode(),
        "key_sums": pending.key_sums,
        "numbers": _encode_numbers(pending.numbers),
        "sources_after": _encode_sources(pending.sources_after),
    }


def _encode_sources(sources: Mapping[str, Any]) -> Json:
    encoders: dict[type, Any] = {int: int, WindowPosition: _encode_window, Unread: _encode_unread}
    return {name: encoders[type(at)](at) for name, at in sources.items()}


def _encode_unread(unread: Unread) -> Json:
    pieces = [[p.pass_number, _encode_numbers(p.numbers)] if isinstance(p, Listed) else p for p in unread.pieces]
    return unread._asdict() | {"pieces": pieces}


def _encode_numbers(numbers: bytes) -> str:
    return b64encode(zlib.compress(numbers)).decode()


def _encode_window(window: WindowPosition) -> Json:
    return {
        "taken": window.taken,
        "lap": window.pass_number,
        "window": window.window,
        "opened": window.opened,
        "cursors": from_msgpack(window.cursors),
        "share": window.share,
        "key_sum": window.key_sum,
    }


def _decode_position(document: Json) -> EpochPosition:
    return EpochPosition(
        epoch=document["epoch"],
        streams=document["streams"],
        step=document["step"],
        finished=document["finished"],
        turn=document["slot"],
        positions={stream["stream"]: _decode_stream(stream) for stream in document["places"]},
        resize_points=tuple(ResizePoint(tuple(point["slots"]), point["batch_size"]) for point in document["stops"]),
        rules=RULES[document["rules"]],
        replayable=document["replayable"],
        retired=document["retired"],
        order_epoch=document.get("order_epoch"),
        first_turn=document.get("first_turn", 0),
        dealt=Dealt(*document["dealt"]) if document.get("dealt") else None,
        whole_until=document.get("whole_until", 0),
        longest=document.get("longest", 0),
    )


def _decode_stream(stream: Json) -> StreamPosition:
    reader = ReaderPosition(
        task=stream["reader_task"],
        sources=_decode_sources(stream["sources"]),
        served=stream["served"],
        pending=stream["held"] and _decode_pending(stream["held"]),
        begun=tuple(BegunTask(*task) for task in stream.get("begun", ())),
        drawn=stream.get("drawn", 0),
    )
    consumed = stream["consumed_by_source"]
    if isinstance(consumed, Mapping):  # up to version 3
        consumed = [
            (None if name == "null" and name not in reader.sources else name, n) for name, n in consumed.items()
        ]
    return StreamPosition(
        batch=stream["batch"],
        reader=to_msgpack(reader),
        task=stream["task"],
        consumed=stream["consumed"],
        output_sources=to_msgpack(consumed),
        total=stream["total"],
    )


def _decode_pending(pending: Json) -> PendingPosition:
    sources, waiting = b64decode(pending["sources"]), b64decode(pending["waiting"])
    position = PendingPosition(pending["names"], sources, waiting, dict(pending.get("key_sums", {})))
    if "numbers" not in pending:
        return position
    numbers, sources_after = _decode_numbers(pending["numbers"]), _decode_sources(pending["sources_after"])
    return position._replace(numbers=numbers, sources_after=sources_after)


def _decode_sources(sources: Json) -> dict[str, Any]:
    def decoded(at: Json) -> Any:
        return _decode_unread(at) if "pieces" in at else _decode_window(at, at["share"])

    return {name: at if isinstance(at, int) else decoded(at) for name, at in sources.items()}


def _decode_unread(unread: Json) -> Unread:
    pieces = [[piece[0], _decode_numbers(piece[1])] if len(piece) == 2 else piece for piece in unread["pieces"]]
    return Unread.decode([unread["total"], unread["items"], unread["window"], unread["next_pass"], pieces])


def _decode_numbers(text: str) -> bytes:
    return zlib.decompress(b64decode(text))


def _decode_window(window: Json, share: float) -> WindowPosition:
    numbers = window["taken"], window["lap"], window["window"], window["opened"]
    return WindowPosition(*numbers, to_msgpack(window["cursors"]), share, window.get("key_sum"))


def _decode_1(document: Json) -> EpochPosition:
    """Each rank had a stream of its own, and their number could change between epochs."""
    epoch, step, rank, world_size = (document[name] for name in ("epoch", "step", "rank", "world_size"))
    if not step:
        return EpochPosition(epoch, finished=document["finished"], rules=RULES[1])
    positions = {}
    for source in document["sources"]:
        reader = ReaderPosition(source["position"]["task"], {"": _decode_window(source["position"], 1)})
        positions[rank] = StreamPosition(step, to_msgpack(reader), source["task"], source["consumed"])
    turn = step * world_size + rank
    return EpochPosition(epoch, world_size, step, document["finished"], turn, positions, rules=RULES[1])
