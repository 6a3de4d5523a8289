"""`uneven="short"`: a stream with fewer batches than the longest spreads its last rows over the steps that are left.

Nobody may know how many steps those are until they have passed. So the stream keeps a batch's worth of rows back, gives
one of them at each step, and gives all that remain at the last. Each piece follows from its number and from how long
the longest stream is, so a state needs to hold only where the last batches begin.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from ..batching.records import Part, Step, outputs_between
from ..errors import LoaderError, SampleError, ShardError
from ..state.positions import StreamPosition
from .dispatcher import Dispatcher
from .streams import StreamSteps

LOOK_AHEAD = 3  # batches: the two that may be spread, and one more, which shows that another stream is longer

AnyHas = Callable[[int], bool]  # whether some stream, on any rank, has so many batches


class SpreadSteps:
    """Takes the place of a `StreamSteps`. The batches before number `whole_until` were delivered whole."""

    def __init__(
        self, dispatcher: Dispatcher, number: int, position: StreamPosition, first: int, stride: int, whole_until: int
    ) -> None:
        self._mode, self._number, self._whole_until = dispatcher.mode, number, whole_until
        # A batch that lies further back than this can have no row left to give.
        earliest = first - dispatcher.mode.batch_size - 2 if dispatcher.mode.batch_size else 0
        self._next = max(position.batch, earliest)
        self._stream = StreamSteps(dispatcher, number, position, first, stride, all_from=self._next)
        self._seen: deque[tuple[StreamPosition, Step]] = deque()  # each with the position before it
        self._before = position
        self._failure: LoaderError | None = None
        self.ended = False  # whether all its batches have been seen

    @property
    def had_rows(self) -> bool:
        return self._stream.had_rows

    @property
    def known(self) -> int:
        return self._stream.known

    def close(self) -> None:
        self._seen.clear()
        self._failure = None
        self._stream.close()

    def has_more(self) -> bool:
        return not self.ended

    def look_ahead(self, batches: int) -> int:
        """Read on to so many batches, and return how many it has of those. An error waits for its turn."""
        while self._next < batches and not self.ended and not self._failure:
            try:
                step = self._stream.take(self._next)
            except (SampleError, ShardError) as error:
                self._failure = error
                break
            self.ended = step.ended
            if not step.ended:
                self._seen.append((self._before, step))
                self._before, self._next = step.position, step.index + 1
        return batches if self._failure else self.known

    def take(self, index: int, any_has: AnyHas) -> Step:
        """It must have looked LOOK_AHEAD batches beyond `index`."""
        while self._seen and self._seen[0][1].index < min(index, self.known - 2):
            self._seen.popleft()
        # The rows of two buckets cannot share a batch.
        first = max(self.known - (1 if self._mode.sorts else 2), self._whole_until)
        tail = [entry for entry in self._seen if entry[1].index >= first] if self.ended else []
        if tail and index >= tail[0][1].index and any_has(self.known + 1):
            return self._piece(index, tail, any_has)
        if whole := next((step for _, step in self._seen if step.index == index), None):
            return whole
        if self._failure:
            raise self._failure
        return self._stream.take(index)

    def _piece(self, index: int, tail: list[tuple[StreamPosition, Step]], any_has: AnyHas) -> Step:
        (before, first), row_length = tail[0], self._mode.format.row_length
        rows = sum(step.size - step.padding for _, step in tail)
        parts = [part for _, step in tail for part in _real_parts(step, row_length)]

        def given_by(batch: int) -> int:
            if batch < first.index:
                return 0
            at_first = max(rows - (self._mode.batch_size or rows), 1)
            return min(at_first + batch - first.index, rows) if any_has(batch + 2) else rows

        start, stop = given_by(index - 1), given_by(index)
        after_the_end = self._stream.take(index)
        if start == stop:
            return after_the_end
        own = outputs_between(parts, start * row_length, stop * row_length)
        return Step(self._number, index, before if stop < rows else after_the_end.position, stop - start, 0, own)

    def fill_with_padding(self, step: Step) -> None:
        self._stream.fill_with_padding(step)


def _real_parts(step: Step, row_length: int) -> list[Part]:
    parts = step.parts or ([Part(step.outputs, 0, step.size)] if step.reply else [])
    return outputs_between(parts, 0, (step.size - step.padding) * row_length)


def without_rows(batch: Any, *, outermost: bool = True) -> Any:
    """A batch of the same form with no rows, for a step at which a rank has nothing left."""
    if isinstance(batch, Mapping):
        return type(batch)({name: without_rows(part, outermost=False) for name, part in batch.items()})  # type: ignore[call-arg]
    if isinstance(batch, tuple) or (outermost and isinstance(batch, list) and all(map(_has_rows, batch))):
        parts = [without_rows(part, outermost=False) for part in batch]
        return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)
    if _has_rows(batch):
        return batch[:0]
    if outermost or not isinstance(batch, int | float | str | None):
        raise LoaderError(
            f"This rank has no rows left for a step, and cannot make an empty {type(batch).__name__}. "
            'Pass uneven="allow" to let it end early, or uneven="pad" and leave out loader.padding rows.'
        )
    return batch


def _has_rows(value: Any) -> bool:
    return isinstance(value, list) or getattr(value, "ndim", 0) > 0
