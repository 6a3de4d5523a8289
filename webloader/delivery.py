"""The last steps, in the training process: converters, `multi_pipe`, and knowing which batch the loop has."""

from __future__ import annotations

import threading
import time
import warnings
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from .engine.epoch import Step
from .engine.workers import CancelToken
from .iterators import Guarded, with_last
from .options import Options
from .order.positions import EpochState
from .stats import Tally

_MOST_IN_STAGES = 1 << 16  # steps that `multi_pipe` may hold before they are no longer told apart
_MOST_IN_A_THREAD = 64  # a stage's own thread fills its queue gradually, so only more than this is a drift


class Iteration(Guarded[Any]):
    displaced = False  # by a later iteration of the same loader

    def __next__(self) -> Any:
        if self.displaced:
            self.displaced = False
            warnings.warn(
                "This loop ends early, since the same loader was iterated again inside it. Build a second loader.",
                RuntimeWarning,
                stacklevel=2,
            )
        return super().__next__()


class Receipt(NamedTuple):
    """The loop's place, and what is known of the batch that it received last."""

    start: EpochState
    steps: int = 0  # since then
    last: bool = False
    step: Step | None = None

    @property
    def state(self) -> EpochState:
        start, step = self.start, self.step
        slot, places = (step.slot, step.places) if step else (start.slot, start.places)
        return replace(
            start, step=start.step + self.steps, finished=start.finished or self.last, slot=slot, places=places
        )


class Delivery:
    """The k-th item out of the stages is taken for the k-th step in."""

    def __init__(self, start: EpochState) -> None:
        self.receipt = self.before = Receipt(start)
        self.drifted = False
        self._entered: deque[tuple[Step, bool]] = deque(maxlen=_MOST_IN_STAGES)
        self._entering_thread = 0

    def items(self, steps: Iterator[Step], options: Options, token: CancelToken, tally: Tally) -> Iterator[Any]:
        stream = self._entering(steps, options)
        for stage in options.stages:
            stream = iter(stage(stream))
        asked, lead = time.perf_counter(), None
        for item in stream:
            if options.stages:
                threaded = self._entering_thread != threading.get_ident()
                lead = len(self._entered) if lead is None else lead
                self.drifted |= not 0 < len(self._entered) <= (max(lead, _MOST_IN_A_THREAD) if threaded else lead)
            if self._entered:
                step, last = self._entered.popleft()
                self.before, self.receipt = (
                    self.receipt,
                    Receipt(self.receipt.start, self.receipt.steps + 1, last, step),
                )
                tally.samples += step.size
                tally.padded += step.padding
                if step.batch.sources:
                    tally.sources.update(step.batch.sources)
            tally.batches += 1
            given = time.perf_counter()
            tally.inside += given - asked
            yield item
            token.check()
            asked = time.perf_counter()
            tally.consumer += asked - given
        token.check()
        self.receipt = self.receipt._replace(last=True)

    def _entering(self, steps: Iterator[Step], options: Options) -> Iterator[Any]:
        # Looking one step ahead lets a state that is saved at the last batch know that the epoch is over.
        for step, last in with_last(steps):
            self._entering_thread = threading.get_ident()
            self._entered.append((Step(step.batch._replace(item=None), *step[1:]), last))
            yield options.converters(step.batch.item)

    def warn_of_drift(self) -> None:
        if self.drifted and not self.receipt.last:
            warnings.warn(
                "A stage in multi_pipe merges, splits or drops batches, so this state is not where the loop is. "
                "Do that with batching, select or collate instead.",
                RuntimeWarning,
                stacklevel=3,
            )
