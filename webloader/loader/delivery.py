"""The last steps, in the training process: converters, `multi_pipe`, and knowing which batch the loop has."""

from __future__ import annotations

import threading
import time
import warnings
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from ..batching.records import Step
from ..common.iterators import Guarded, with_last
from ..engine.options import Options
from ..engine.stats import Tally
from ..engine.workers import CancelToken
from ..state.positions import EpochPosition

UNKNOWN_ORIGIN = "The pipeline reads ahead and gives samples without their __key__, so their origin is unknown."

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


class LoopPosition(NamedTuple):
    """How far the loop has come, and the step that it received last."""

    start: EpochPosition
    steps: int = 0  # since then
    last: bool = False
    step: Step | None = None

    @property
    def in_epoch(self) -> EpochPosition:
        position = replace(self.start, step=self.start.step + self.steps, finished=self.start.finished or self.last)
        if self.step is None:
            return position
        return replace(position, turn=self.step.next_turn, positions=self.step.positions or {})


class Delivery:
    """The stages must yield one item for each batch, since that is how an item's step is known."""

    def __init__(self, start: EpochPosition) -> None:
        self.restart(start)
        self.length: int | None = None  # what len() said
        self.drifted = False  # whether the stages were seen to break that rule
        self._in_stages: deque[tuple[Step, bool]] = deque(maxlen=_MOST_IN_STAGES)
        self._entering_thread = 0
        self._lead: int | None = None  # how many steps the stages held at their first item

    def restart(self, start: EpochPosition) -> None:
        self.position = self.previous = LoopPosition(start)

    def items(self, steps: Iterator[Step], options: Options, token: CancelToken, tally: Tally) -> Iterator[Any]:
        items = self._converted(steps, options)
        for stage in options.stages:
            items = iter(stage(items))
        asked = time.perf_counter()
        for item in items:
            if options.stages:
                self._check_drift()
            if self._in_stages:
                self._advance(*self._in_stages.popleft(), options, tally)
            tally.batches += 1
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
        tally.samples += step.size - step.padding
        tally.padded += step.padding
        if step.outputs.sources:
            tally.sources.update(step.outputs.sources)
            if "" in step.outputs.sources:
                options.warn_once(f"{UNKNOWN_ORIGIN} stats().sources leaves them out.")
        # This is the last moment at which a trainer that trusts the length still asks for a batch.
        if self.position.start.step + self.position.steps == self.length and not last and not options.mode.exact:
            options.warn_once(
                f"The epoch has more than the {self.length:,} steps that len() estimated, so a trainer that stops "
                "there leaves samples out. Name the shards instead of a manifest, or make the samples with expand."
            )

    def _check_drift(self) -> None:
        held = len(self._in_stages)
        if self._lead is None:
            self._lead = held
        threaded = self._entering_thread != threading.get_ident()
        most = max(self._lead, _MOST_IN_A_THREAD) if threaded else self._lead
        self.drifted = self.drifted or not 0 < held <= most

    def warn_of_drift(self) -> None:
        if self.drifted and not self.position.last:
            warnings.warn(
                "A stage in multi_pipe merges, splits or drops batches, so this state is not where the loop is. "
                "Do that with batching, select or collate instead.",
                RuntimeWarning,
                stacklevel=4,
            )
