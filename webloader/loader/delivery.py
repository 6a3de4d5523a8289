"""The last steps, in the training process: converters, `multi_pipe`, and knowing which batch the loop has."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from ..batching.records import Step
from ..common import Guarded, with_last
from ..engine.options import Options
from ..engine.stats import Tally
from ..engine.workers import CancelToken
from ..errors import LoaderError, SampleError, StateError
from ..state.positions import EpochPosition

UNKNOWN_ORIGIN = "The pipeline reads ahead and gives samples without their __key__, so their origin is unknown."

_MOST_IN_STAGES = 1 << 16  # steps that `multi_pipe` may hold before they are no longer told apart
_MOST_IN_A_THREAD = 64  # a stage's own thread fills its queue gradually, so only more than this is a drift


class Iteration(Guarded[Any]):
    displaced = False  # by a later iteration of the same loader

    def __next__(self) -> Any:
        if self.displaced:
            self.displaced = False
            raise LoaderError(
                "This loop cannot go on, since its loader was iterated again inside it. Build a second one."
            )
        try:
            return super().__next__()
        except SampleError as error:  # the frames that matter are those of its cause
            raise error.with_traceback(None) from error.__cause__


class LoopPosition(NamedTuple):
    """How far the loop has come, and the step that it received last."""

    start: EpochPosition
    steps: int = 0  # since then
    last: bool = False
    step: Step | None = None

    @property
    def in_epoch(self) -> EpochPosition:
        start = (self.step and self.step.order_start) or self.start
        position = replace(start, step=self.start.step + self.steps, finished=start.finished or self.last)
        if self.step is None:
            return position
        step = self.step
        return replace(
            position, turn=step.next_turn, positions=step.positions or {}, longest=step.longest, maybe_finished=False
        )


class Delivery:
    """The stages must yield one item for each batch, since that is how an item's step is known."""

    def __init__(self, start: EpochPosition) -> None:
        self.restart(start)
        self.drifted = False  # whether the stages were seen to break that rule
        self._in_stages: deque[tuple[Step, bool]] = deque(maxlen=_MOST_IN_STAGES)
        self._entering_thread = 0
        self._lead: int | None = None  # how many steps the stages held at their first item

    def restart(self, start: EpochPosition) -> None:
        self.position = self.previous = LoopPosition(start)

    def items(
        self, steps: Iterator[Step], options: Options, token: CancelToken, tally: Tally, recent: deque[LoopPosition]
    ) -> Iterator[Any]:
        """Each position is also added to the `recent` ones."""
        items = self._converted(steps, options)
        for stage in options.stages:
            items = iter(stage(items))
        asked = time.perf_counter()
        for item in items:
            if options.stages:
                self._check_drift()
            if self._in_stages:
                self._advance(*self._in_stages.popleft(), options, tally)
                recent.append(self.position)
            tally.counts["batches"] += 1
            given = time.perf_counter()
            tally.inside += given - asked
            yield item
            token.check()
            asked = time.perf_counter()
            tally.consumer += asked - given
        token.check()
        self.position = self.position._replace(last=True)

    def _converted(self, steps: Iterator[Step], options: Options) -> Iterator[Any]:
        # Looking one step ahead lets a state that is saved at the last batch know that the epoch is over.
        for step, last in with_last(steps):
            self._entering_thread = threading.get_ident()
            self._in_stages.append((step, last))
            yield options.converters(step.hand_over())

    def _advance(self, step: Step, last: bool, options: Options, tally: Tally) -> None:
        self.previous = self.position
        self.position = LoopPosition(self.previous.start, self.previous.steps + 1, last, step)
        tally.counts["samples"] += step.size - step.padding
        tally.counts["padded"] += step.padding
        if step.outputs.sources:
            tally.sources.update(step.outputs.sources)
            if "" in step.outputs.sources:
                options.warn_once(f"{UNKNOWN_ORIGIN} stats().sources leaves them out.")

    def _check_drift(self) -> None:
        held = len(self._in_stages)
        if self._lead is None:
            self._lead = held
        threaded = self._entering_thread != threading.get_ident()
        most = max(self._lead, _MOST_IN_A_THREAD) if threaded else self._lead
        self.drifted = self.drifted or not 0 < held <= most

    def check_position(self) -> None:
        if self.drifted and not self.position.last:
            raise StateError(
                "A stage in multi_pipe merges, splits or drops batches, so no state says where the loop is. "
                "Do that with batching, select or collate instead."
            )
