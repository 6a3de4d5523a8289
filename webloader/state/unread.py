"""What a stream has yet to read of an indexed source, in a form that can be cut up and dealt again.

Each pass lays the source's samples out in a sequence of its own. Pieces name stretches of that, so they stay small
however many samples they stand for.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

NUMBER = np.dtype("<i8")  # a sample's number in the index, plus the index's length for each earlier pass


class Stretch(NamedTuple):
    """Places in a pass's sequence that are not yet cut into windows."""

    pass_number: int
    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start

    def cut(self, first: int, last: int) -> Stretch:
        return Stretch(self.pass_number, self.start + first, self.start + last)


class Window(NamedTuple):
    """Such places, shuffled, of which those from `first` to `last` remain."""

    pass_number: int
    start: int
    stop: int
    first: int
    last: int

    @property
    def length(self) -> int:
        return self.last - self.first

    def cut(self, first: int, last: int) -> Window:
        return self._replace(first=self.first + first, last=self.first + last)


class Expanded(NamedTuple):
    """A window whose samples were expanded and then shuffled. So many of the results are `taken`."""

    pass_number: int
    start: int
    stop: int
    first: int
    last: int
    taken: int

    @property
    def length(self) -> int:
        return self.last - self.first

    def cut(self, first: int, last: int) -> Expanded:
        raise AssertionError("only its own reader knows what it holds")


class Listed(NamedTuple):
    """Samples by their numbers in the index. They were waiting for a batch when the run was resized."""

    pass_number: int
    numbers: bytes

    @property
    def length(self) -> int:
        return len(self.numbers) // NUMBER.itemsize

    def cut(self, first: int, last: int) -> Listed:
        return Listed(self.pass_number, self.numbers[first * NUMBER.itemsize : last * NUMBER.itemsize])


Piece = Stretch | Window | Expanded | Listed
_BY_LENGTH: dict[int, Any] = {len(kind._fields): kind for kind in (Stretch, Window, Expanded, Listed)}


class Unread(NamedTuple):
    """These pieces, and then the stream's share of each pass from `next_pass` on."""

    total: int  # samples in a pass
    items: int = 1  # how many numbers each takes up, which with `expand` is many
    window: int | None = None  # its size, which a resumed stream keeps; None leaves it to the loader
    next_pass: int = 0
    pieces: tuple[Piece, ...] = ()

    @classmethod
    def decode(cls, plain: Sequence[Any]) -> Unread:
        total, items, window, next_pass, pieces = plain
        return cls(total, items, window, next_pass, tuple(_BY_LENGTH[len(piece)](*piece) for piece in pieces))


def share_of_pass(total: int, pass_number: int, stream: int, streams: int) -> Stretch:
    """The streams take turns at the samples that are left over, so that no one falls behind."""
    (each, extra), place = divmod(total, streams), (stream - pass_number * total) % streams
    start = place * each + min(place, extra)
    return Stretch(pass_number, start, start + each + (place < extra))


def deal_again(pieces: Sequence[Sequence[Piece]], dealt: np.ndarray) -> list[list[Piece]]:
    """Share what the former streams had left of one pass evenly between the new ones, whose counts `dealt` holds.

    To read any part of a window takes nearly all of its blocks, so windows stay whole as far as the shares allow.
    """
    streams = len(dealt)
    hands: list[list[Piece]] = [[] for _ in range(streams)]
    for former, own in enumerate(pieces):
        hands[former % streams] += [piece for piece in own if isinstance(piece, Expanded)]
    pieces = [[piece for piece in own if not isinstance(piece, Expanded)] for own in pieces]
    each, extra = divmod(sum(piece.length for own in pieces for piece in own), streams)
    room = np.full(streams, each)
    room[np.argsort(dealt, kind="stable")[:extra]] += 1
    dealt += room

    def give(piece: Piece, stream: int) -> Piece:
        if count := min(piece.length, int(room[stream])):
            hands[stream].append(piece.cut(0, count))
            room[stream] -= count
        return piece.cut(count, piece.length)

    begun = [give(p, former % streams) for former, own in enumerate(pieces) for p in own if type(p) is not Stretch]
    stream = 0
    for piece in [*begun, *(piece for own in pieces for piece in own if type(piece) is Stretch)]:
        while (piece := give(piece, stream)).length:
            stream += 1
    return hands
