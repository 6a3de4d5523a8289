"""Which source each draw of a mix goes to.

Weights are whole numbers, and a cycle has as many draws as they sum to. A source's sample number `k` is *released* at
draw `k * cycle // weight`, and is *due* where the next would be released, without the rounding. Each draw goes to the
released sample that is due first. That keeps every source within one sample of its share.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from ..state.positions import SOURCE

_LONGEST_CYCLE = 1 << 40  # it decides the order; a share is then wrong by one sample in a trillion at most
_LONGEST_SKIP = 1 << 20  # at a time, which keeps its products within 64 bits


def whole_weights(weights: Sequence[float]) -> list[int]:
    """Simple ratios keep their lowest terms, which makes the cycle short."""
    total = sum(weights)
    shares = [Fraction(weight / total) if total else Fraction(0) for weight in weights]
    simple = [share.limit_denominator(10**6) or share for share in shares]
    cycle = 1
    for share, ratio in zip(shares, simple, strict=True):
        cycle = math.lcm(cycle, ratio.denominator)
        if cycle > _LONGEST_CYCLE or abs(ratio - share) * _LONGEST_CYCLE > 1:
            return [max(round(share * _LONGEST_CYCLE), int(share > 0)) for share in shares]
    return [int(ratio * cycle) for ratio in simple]


def phases(schedules: Sequence[Sequence[tuple[int, float]]]) -> list[tuple[int, list[int]]]:
    """Each number of samples at which a weight changes, with all the sources' whole weights from there on."""
    starts = sorted({start for schedule in schedules for start, _ in schedule})
    weights = ([max(step for step in schedule if step[0] <= start)[1] for schedule in schedules] for start in starts)
    return [(start, whole_weights(own)) for start, own in zip(starts, weights, strict=True)]


class Shares:
    """`served` has the sources that take part, each with its samples in this cycle."""

    def __init__(self, weights: Sequence[int], served: dict[int, int]) -> None:
        self.weights, self.served = weights, served
        self._cycle = sum(weights[source] for source in served)

    def copy(self) -> Shares:
        return Shares(self.weights, dict(self.served))

    def draw(self, count: int) -> np.ndarray:
        """The sources of the next draws."""
        served = self.served
        if len(served) < 2:
            return np.full(count, next(iter(served), 0), SOURCE)
        draws: list[int] = []
        while len(draws) < count:
            now = sum(served.values())
            unreleased = sorted((self._release(source, done), source) for source, done in served.items())
            released: list[tuple[int, int]] = []
            for draw in range(now, min(now + count - len(draws), self._cycle)):
                while unreleased and unreleased[0][0] <= draw:
                    _, source = heapq.heappop(unreleased)
                    heapq.heappush(released, (self._due(source, served[source]), source))
                _, source = heapq.heappop(released)
                draws.append(source)
                served[source] += 1
                heapq.heappush(unreleased, (self._release(source, served[source]), source))
            if sum(served.values()) == self._cycle:
                served.update(dict.fromkeys(served, 0))
        return np.array(draws, SOURCE)

    def skip(self, count: int) -> dict[int, int]:
        """Pass over so many draws without making them. Return how many each source would have had."""
        if len(self.served) < 2:
            return dict.fromkeys(self.served, count)
        before = dict(self.served)
        cycles, target = divmod(sum(before.values()) + count, self._cycle)
        if cycles:
            self.served.update(dict.fromkeys(before, 0))
        while (now := sum(self.served.values())) < target:
            self._advance(now, min(target, now + _LONGEST_SKIP))
        return {source: cycles * self.weights[source] + self.served[source] - done for source, done in before.items()}

    def _release(self, source: int, sample: int) -> int:
        return sample * self._cycle // self.weights[source]

    def _due(self, source: int, sample: int) -> int:
        """A number that sorts as that time does."""
        return ((sample + 1) << 84) // self.weights[source]

    def _advance(self, now: int, end: int) -> None:
        """Every sample that is due by `end` has been drawn by then, so their number is one division for each source.

        The few draws that remain went to sources' next samples, at the moments when no such sample was waiting.
        """
        due = {source: max(end * self.weights[source] // self._cycle, done) for source, done in self.served.items()}
        early = sorted((self._release(source, count), source) for source, count in due.items())
        free_draws = self._free_draws(due, now, max(early[0][0], now), end) if sum(due.values()) < end else []
        released: list[tuple[int, int]] = []
        for draw in free_draws:
            while early and early[0][0] <= draw:
                _, source = heapq.heappop(early)
                heapq.heappush(released, (self._due(source, due[source]), source))
            due[heapq.heappop(released)[1]] += 1
        self.served.update(due)

    def _free_draws(self, due: dict[int, int], now: int, start: int, end: int) -> list[int]:
        """The draws at which none of the due samples waits. There is none before `start`."""
        waiting, releases = now - start, [np.arange(0)]
        for source, last in due.items():
            weight, done = self.weights[source], self.served[source]
            first = min(max(-(-start * weight // self._cycle), done), last)  # to be released from `start` on
            waiting += first - done
            whole, rest = divmod(first * self._cycle, weight)
            if first < last:
                releases.append((np.arange(last - first) * self._cycle + rest) // weight + (whole - start))
        arrivals = np.bincount(np.concatenate(releases), minlength=end - start)
        free_so_far = np.maximum.accumulate(np.maximum(np.cumsum(1 - arrivals) - waiting, 0))
        return [start + draw for draw in np.flatnonzero(np.diff(free_so_far, prepend=0)).tolist()]
