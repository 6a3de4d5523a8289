"""The stored form of a state: plain JSON with a version and a checksum."""

from __future__ import annotations

import hashlib
import json
import zlib
from base64 import b64decode, b64encode
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from ..common import from_msgpack, to_msgpack
from ..errors import StateError
from .positions import (
    BegunTask,
    Dealt,
    EpochPosition,
    PendingPosition,
    ReaderPosition,
    ResizePoint,
    SetAside,
    StreamPosition,
    WindowPosition,
)
from .unread import Listed, Unread

VERSION = 4

Json = Mapping[str, Any]


class State(NamedTuple):
    """What one rank saves."""

    setup: dict[str, Any]  # the arguments that decide the order
    rank: int
    world_size: int
    position: EpochPosition


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def encode(state: State) -> dict[str, Any]:
    """The keys are the same at every step and hold no containers, as `torch.distributed.checkpoint` needs.

    Stored keys never change, so some have earlier names: a slot is a turn, places are positions, stops are resize
    points, held samples are pending, and a lap is a pass.
    """
    position = state.position
    details = {
        "slot": position.turn,
        "places": [_encode_stream(number, stream) for number, stream in position.positions.items()],
        "stops": [{"slots": point.next_turns, "batch_size": point.batch_size} for point in position.resize_points],
        "replayable": position.replayable,
        "retired": position.retired,
        "order_epoch": position.order_epoch,
        "first_turn": position.first_turn,
        "dealt": position.dealt,
        "whole_until": position.whole_until,
        "longest": position.longest,
        "maybe_finished": position.maybe_finished,
    }
    document = {
        "version": VERSION,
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


def verified(documents: Any) -> list[Json]:
    """One rank's state, or a list of several ranks', once each has met its checksum."""
    several = list(documents) if isinstance(documents, list | tuple) and documents else [documents]
    for document in several:
        if not isinstance(document, Mapping) or not {"version", "checksum"} <= document.keys():
            raise StateError(f"This {type(document).__name__} is not a loader's state. Pass what state_dict() gave.")
        if document["version"] not in range(1, VERSION + 1):
            raise StateError(
                f"The state has format version {document['version']!r:.20}, and this webloader reads up to "
                f"{VERSION}. Upgrade it."
            )
        with refusing_damage():
            if digest({name: value for name, value in document.items() if name != "checksum"}) != document["checksum"]:
                raise ValueError("wrong checksum")
    return several


@contextmanager
def refusing_damage() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, LookupError, AttributeError, OverflowError, RecursionError, zlib.error):
        raise StateError(
            "The state is damaged: its checksum or its form is wrong. Use an earlier checkpoint. "
            "With torch.distributed.checkpoint on several ranks, save webloader.stateful(loader)."
        ) from None


def decode(document: Json) -> State:
    with refusing_damage():
        return parse({**json.loads(document["position"]), **document, "setup": json.loads(document["setup"])})


def parse(fields: Json) -> State:
    """From a document whose `setup` and `position` are unpacked."""
    position = _decode_position(fields)
    if not 0 <= fields["rank"] < fields["world_size"] or (position.begun and (position.streams or 0) <= 0):
        raise ValueError("impossible ranks or streams")
    return State(dict(fields["setup"]), fields["rank"], fields["world_size"], position)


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
        "set_aside": [[name, _encode_pending(own.pending), own.consumed] for name, own in reader.set_aside.items()],
    }


def _encode_pending(pending: PendingPosition) -> Json:
    return {
        "names": pending.names,
        "sources": b64encode(pending.sources).decode(),
        "waiting": b64encode(pending.waiting).decode(),
        "key_sums": pending.key_checksums,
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
    } | ({"residues": window.residues, "walk": window.walk} if window.residues or window.walk else {})


def _decode_position(document: Json) -> EpochPosition:
    return EpochPosition(
        epoch=document["epoch"],
        streams=document["streams"],
        step=document["step"],
        finished=document["finished"],
        turn=document["slot"],
        positions={stream["stream"]: _decode_stream(stream) for stream in document["places"]},
        resize_points=tuple(ResizePoint(tuple(point["slots"]), point["batch_size"]) for point in document["stops"]),
        replayable=document["replayable"],
        retired=document["retired"],
        order_epoch=document["order_epoch"],
        first_turn=document["first_turn"],
        dealt=document["dealt"] and Dealt(*document["dealt"]),
        whole_until=document["whole_until"],
        longest=document["longest"],
        maybe_finished=document.get("maybe_finished", False),
    )


def _decode_stream(stream: Json) -> StreamPosition:
    reader = ReaderPosition(
        task=stream["reader_task"],
        sources=_decode_sources(stream["sources"]),
        served=stream["served"],
        pending=stream["held"] and _decode_pending(stream["held"]),
        begun=tuple(BegunTask(*task) for task in stream["begun"]),
        drawn=stream["drawn"],
        set_aside={name: SetAside(_decode_pending(own), count) for name, own, count in stream.get("set_aside", ())},
    )
    return StreamPosition(
        batch=stream["batch"],
        reader=to_msgpack(reader),
        task=stream["task"],
        consumed=stream["consumed"],
        output_sources=to_msgpack(stream["consumed_by_source"]),
        total=stream["total"],
    )


def _decode_pending(pending: Json) -> PendingPosition:
    sources, waiting = b64decode(pending["sources"]), b64decode(pending["waiting"])
    numbers, sources_after = _decode_numbers(pending["numbers"]), _decode_sources(pending["sources_after"])
    return PendingPosition(pending["names"], sources, waiting, dict(pending["key_sums"]), numbers, sources_after)


def _decode_sources(sources: Json) -> dict[str, Any]:
    def decoded(at: Json) -> Any:
        return _decode_unread(at) if "pieces" in at else _decode_window(at)

    return {name: at if isinstance(at, int) else decoded(at) for name, at in sources.items()}


def _decode_unread(unread: Json) -> Unread:
    pieces = [[piece[0], _decode_numbers(piece[1])] if len(piece) == 2 else piece for piece in unread["pieces"]]
    return Unread.decode([unread["total"], unread["items"], unread["window"], unread["next_pass"], pieces])


def _decode_numbers(text: str) -> bytes:
    return zlib.decompress(b64decode(text))


def _decode_window(window: Json) -> WindowPosition:
    numbers = window["taken"], window["lap"], window["window"], window["opened"]
    optional = {name: window[name] for name in ("key_sum", "residues", "walk") if name in window}
    return WindowPosition(*numbers, to_msgpack(window["cursors"]), window["share"], **optional)
