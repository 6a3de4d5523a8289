"""How many steps a rank takes: as many as it has, as counts say, or as the ranks agree."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ..errors import LoaderError
from ..iterators import ahead
from ..order.agreement import Agreement
from ..order.positions import StreamState
from .regroup import Group

_VOTED_AHEAD = 2  # so that a rank rarely has to wait for the others' word


class Turn(NamedTuple):
    """One of this rank's slots, and what it knows of its streams there."""

    slot: int
    group: Group | None  # None after its stream's end
    places: Mapping[int, StreamState]  # after it
    needs: int  # the step exists under "pad" if some stream has so many batches
    most: int  # batches that one of its streams is known to have
    complete: bool  # whether all of them have what this step needs under "drop"
    exhausted: bool  # whether none has a batch for this rank any more


class StepPolicy:
    """For a rank that holds every stream, or whose streams never end."""

    looks_ahead = True  # whether it needs `complete`, for which each stream's next batch must be seen

    def __init__(self, uneven: str) -> None:
        self._uneven = uneven

    def watch(self, turns: Iterator[Turn]) -> Iterator[Turn]:
        return turns

    def goes_on(self, turn: Turn) -> bool:
        return turn.complete if self._uneven == "drop" else turn.group is not None or turn.most >= turn.needs

    def stopped_early(self) -> bool:
        """Whether the steps ended because another rank left its loop."""
        return False


class Counted(StepPolicy):
    """This rank's slots below `end` are steps."""

    looks_ahead = False

    def __init__(self, uneven: str, end: int) -> None:
        super().__init__(uneven)
        self._end = end

    def goes_on(self, turn: Turn) -> bool:
        if turn.slot >= self._end and turn.group and self._uneven == "pad":
            raise LoaderError(
                "The pipeline gives more steps than the manifest implies. "
                'Start a process group so that the ranks can agree, or pass uneven="allow".'
            )
        if turn.slot < self._end and not turn.group and self._uneven == "drop":
            warnings.warn(
                "Samples were filtered or skipped, so this rank ends before the step that the manifest implies, "
                "and other ranks may end at other steps. Start a process group so that they can agree.",
                RuntimeWarning,
                stacklevel=2,
            )
            return False
        return turn.slot < self._end


class AgreedPadding(StepPolicy):
    def __init__(self, agreement: Agreement) -> None:
        super().__init__("pad")
        self._agreement = agreement

    def watch(self, turns: Iterator[Turn]) -> Iterator[Turn]:
        agreement = self._agreement
        for step, turn in enumerate(turns):
            agreement.tell(turn.most)
            if step == 0:  # so that a rank with nothing to repeat is an error on all of them
                agreement.vote()
                agreement.all_voted(0)
            if turn.exhausted:
                agreement.end()
            yield turn
        agreement.end()

    def goes_on(self, turn: Turn) -> bool:
        return turn.group is not None or self._agreement.any_has(turn.needs)


class AgreedDropping(StepPolicy):
    def __init__(self, agreement: Agreement) -> None:
        super().__init__("drop")
        self._agreement, self._step = agreement, 0
        self._refused = False

    def watch(self, turns: Iterator[Turn]) -> Iterator[Turn]:
        return ahead(self._voted(turns), _VOTED_AHEAD)

    def _voted(self, turns: Iterator[Turn]) -> Iterator[Turn]:
        voting = True
        for turn in turns:
            if voting := voting and turn.complete and not self._refused:
                self._agreement.vote()
            else:
                self._agreement.end()
            yield turn
        self._agreement.end()

    def goes_on(self, turn: Turn) -> bool:
        self._refused = not self._agreement.all_voted(self._step)
        self._step += 1
        return not self._refused

    def stopped_early(self) -> bool:
        return self._agreement.somebody_left
