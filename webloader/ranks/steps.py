"""How many steps a rank takes: as many as it has, as counts say, or as the ranks agree."""

from __future__ import annotations

from collections.abc import Iterator

from ..batching.records import Step
from ..common import ahead
from ..errors import LoaderError
from .agreement import Agreement

_VOTED_AHEAD = 2  # so that a rank rarely has to wait for the others' word


class StepPolicy:
    """For a rank that holds every stream, or whose streams never end."""

    looks_ahead = True  # whether it needs `complete`, for which each stream's next batch must be seen

    def __init__(self, uneven: str) -> None:
        self._uneven, self._most = uneven, 0

    def note(self, batches: int, *, final: bool) -> None:
        """One of this rank's streams has so many. `final` says that none has more."""
        self._most = batches

    def any_has(self, batches: int) -> bool:
        """Whether some stream, on any rank, has so many."""
        return self._most >= batches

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

    def __init__(self, uneven: str, end: int, most: int) -> None:
        """`most` is the longest stream's number of batches."""
        super().__init__(uneven)
        self._end, self._counted = end, most

    def any_has(self, batches: int) -> bool:
        return self._counted >= batches

    def goes_on(self, step: Step) -> bool:
        if step.turn >= self._end and not step.ended and self._uneven != "drop":
            raise LoaderError(
                "The pipeline gives more steps than the manifest implies. "
                'Start a process group so that the ranks can agree, or pass uneven="allow".'
            )
        if step.turn < self._end and step.ended and self._uneven == "drop":
            raise LoaderError(
                "Samples were filtered or skipped, so this rank would end before the others. "
                'Start a process group so that the ranks can agree, or pass uneven="allow".'
            )
        return step.turn < self._end


class AgreedPadding(StepPolicy):
    """For "pad" and "short": there is a step as long as any stream has a batch."""

    def __init__(self, agreement: Agreement) -> None:
        super().__init__("pad")
        self._agreement, self._begun, self._final = agreement, False, False

    def note(self, batches: int, *, final: bool) -> None:
        self._agreement.tell(batches)
        self._final = final

    def any_has(self, batches: int) -> bool:
        self._catch_up()
        return self._agreement.any_has(batches)

    def _catch_up(self) -> None:
        """Vote once, so that a rank with nothing to repeat is an error on all of them. Then say if this one is done."""
        if not self._begun:
            self._begun = True
            self._agreement.vote()
            self._agreement.all_voted(0)
        if self._final:
            self._agreement.end()

    def watch(self, steps: Iterator[Step]) -> Iterator[Step]:
        agreement = self._agreement
        for step in steps:
            agreement.tell(step.most)
            self._catch_up()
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
