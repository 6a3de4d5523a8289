"""What a stream has yet to read of an indexed source, in a form that can be cut up and dealt again.

Each pass lays the source's samples out in a sequence of its own. Pieces name stretches of that, so they stay small
however many samples they stand for.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest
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
    key_sum: int | None = None  # of those, by which a resume knows that it has the same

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
_BY_LENGTH: dict[int, Any] = {2: Listed, 3: Stretch, 5: Window, 6: Expanded, 7: Expanded}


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
    Every stream first gets some of what is begun. One that got none would begin more, and states would grow with
    each deal.
    """
    streams = len(dealt)
    by_turns = [piece for turn in zip_longest(*pieces) for piece in turn]
    hands: list[list[Piece]] = [[] for _ in range(streams)]
    for number, expanded in enumerate(piece for piece in by_turns if type(piece) is Expanded):
        hands[number % streams].append(expanded)
    windows: list[Piece] = [piece for piece in by_turns if type(piece) is Window]
    listed = _in_equal_parts([piece for piece in by_turns if type(piece) is Listed], streams)
    stretches = _merged(sorted(piece for piece in by_turns if type(piece) is Stretch))
    each, extra = divmod(sum(piece.length for piece in [*listed, *windows, *stretches]), streams)
    room = np.full(streams, each)
    room[np.argsort(dealt, kind="stable")[:extra]] += 1
    dealt += room

    def give(piece: Piece, stream: int) -> Piece:
        if count := min(piece.length, int(room[stream])):
            hands[stream].append(piece.cut(0, count))
            room[stream] -= count
        return piece.cut(count, piece.length)

    surplus = [give(piece, number % streams) for number, piece in (*enumerate(listed), *enumerate(windows))]
    stream = 0
    for piece in [*surplus, *stretches]:
        while (piece := give(piece, stream)).length:
            stream += 1
    # The part of a stretch that was cut off comes last, so that the next deal most likely finds it whole again.
    starts = {stretch.start for stretch in stretches}
    return [sorted(hand, key=lambda piece: type(piece) is Stretch and piece.start not in starts) for hand in hands]


def _in_equal_parts(pieces: Sequence[Listed], count: int) -> list[Piece]:
    numbers = np.frombuffer(b"".join(piece.numbers for piece in pieces), NUMBER)
    return [Listed(pieces[0].pass_number, part.tobytes()) for part in np.array_split(numbers, count) if len(part)]


def _merged(stretches: Sequence[Stretch]) -> list[Stretch]:
    merged: list[Stretch] = []
    for stretch in stretches:
        start = merged.pop().start if merged and merged[-1].stop == stretch.start else stretch.start
        merged.append(stretch._replace(start=start))
    return merged
