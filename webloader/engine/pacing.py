"""How many steps a rank takes: as many as it has, as counts say, or as the ranks agree."""

from __future__ import annotations

from collections.abc import Iterator

from ..errors import LoaderError
from ..iterators import ahead
from ..order.ranks import EMPTY, ENDED, Agreement
from .regroup import Group

_PUBLISHED_AHEAD = 2  # so that a rank rarely has to wait for the others' word


class Pacing:
    """One rank on its own."""

    def watch(self, groups: Iterator[Group], step: int) -> Iterator[Group]:
        return groups

    def goes_on(self, step: int, has: bool) -> bool:
        return has

    def saw_rows(self) -> None:
        """Called for a last batch that is too short to count as a step."""

    @property
    def drains(self) -> bool:
        """Whether what is left after the last step should be counted as dropped."""
        return True


class Counted(Pacing):
    def __init__(self, steps: int, *, pad: bool) -> None:
        self._steps, self._pad = steps, pad

    def goes_on(self, step: int, has: bool) -> bool:
        if has and step >= self._steps and self._pad:
            raise LoaderError(
                f"The pipeline gives more than the {self._steps} steps that the manifest implies. "
                'Start a process group so that the ranks can agree, or pass uneven="allow".'
            )
        return step < self._steps


class Agreed(Pacing):
    def __init__(self, agreement: Agreement, *, pad: bool) -> None:
        self._agreement, self._pad = agreement, pad
        self._had_rows = False

    def watch(self, groups: Iterator[Group], step: int) -> Iterator[Group]:
        return ahead(self._published(groups, step), 0 if self._pad else _PUBLISHED_AHEAD)

    def _published(self, groups: Iterator[Group], step: int) -> Iterator[Group]:
        for group in groups:
            step += 1
            self._agreement.publish(step)
            yield group
        self._agreement.publish(step, ENDED if step or self._had_rows else EMPTY)

    def goes_on(self, step: int, has: bool) -> bool:
        if not self._pad:
            return self._agreement.all_have(step)
        if step == 0:
            self._agreement.all_have(0)  # raises on every rank if one has nothing to repeat
        return has or self._agreement.any_has(step)

    def saw_rows(self) -> None:
        self._had_rows = True

    @property
    def drains(self) -> bool:
        return not self._agreement.somebody_left
