"""How many steps a rank takes: as many as it has, as counts say, or as the ranks agree."""

from __future__ import annotations

import warnings
from collections.abc import Iterator

from ..batching.records import Step
from ..common.iterators import ahead
from ..errors import LoaderError
from .agreement import Agreement

_VOTED_AHEAD = 2  # so that a rank rarely has to wait for the others' word


class StepPolicy:
    """For a rank that holds every stream, or whose streams never end."""

    looks_ahead = True  # whether it needs `complete`, for which each stream's next batch must be seen

    def __init__(self, uneven: str) -> None:
        self._uneven = uneven

    def watch(self, steps: Iterator[Step]) -> Iterator[Step]:
        return steps

    def goes_on(self, step: Step) -> bool:
        return step.complete if self._uneven == "drop" else not step.ended or step.most >= step.needs

    def stopped_early(self) -> bool:
        """Whether the steps ended because another rank left its loop."""
        return False


class Counted(StepPolicy):
    """This rank's turns below `end` are steps."""

    looks_ahead = False

    def __init__(self, uneven: str, end: int) -> None:
        super().__init__(uneven)
        self._end = end

    def goes_on(self, step: Step) -> bool:
        if step.turn >= self._end and not step.ended and self._uneven == "pad":
            raise LoaderError(
                "The pipeline gives more steps than the manifest implies. "
                'Start a process group so that the ranks can agree, or pass uneven="allow".'
            )
        if step.turn < self._end and step.ended and self._uneven == "drop":
            warnings.warn(
                "Samples were filtered or skipped, so this rank ends before the step that the manifest implies, "
                "and other ranks may end at other steps. Start a process group so that they can agree.",
                RuntimeWarning,
                stacklevel=2,
            )
            return False
        return step.turn < self._end


class AgreedPadding(StepPolicy):
    def __init__(self, agreement: Agreement) -> None:
        super().__init__("pad")
        self._agreement = agreement

    def watch(self, steps: Iterator[Step]) -> Iterator[Step]:
        agreement = self._agreement
        for number, step in enumerate(steps):
            agreement.tell(step.most)
            if number == 0:  # so that a rank with nothing to repeat is an error on all of them
                agreement.vote()
                agreement.all_voted(0)
            if step.exhausted:
                agreement.end()
            yield step
        agreement.end()

    def goes_on(self, step: Step) -> bool:
        return not step.ended or self._agreement.any_has(step.needs)


class AgreedDropping(StepPolicy):
    def __init__(self, agreement: Agreement) -> None:
        super().__init__("drop")
        self._agreement, self._taken = agreement, 0
        self._refused = False

    def watch(self, steps: Iterator[Step]) -> Iterator[Step]:
        return ahead(self._voted(steps), _VOTED_AHEAD)

    def _voted(self, steps: Iterator[Step]) -> Iterator[Step]:
        voting = True
        for step in steps:
            if voting := voting and step.complete and not self._refused:
                self._agreement.vote()
            else:
                self._agreement.end()
            yield step
        self._agreement.end()

    def goes_on(self, step: Step) -> bool:
        self._refused = not self._agreement.all_voted(self._taken)
        self._taken += 1
        return not self._refused

    def stopped_early(self) -> bool:
        return self._agreement.somebody_left
