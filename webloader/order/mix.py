"""The order of a mix: its sources take turns, so that every stretch has their shares."""

from __future__ import annotations

import heapq
import math
import sys
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, Protocol

import numpy as np

from ..samples.table import Table
from ..sources.plan import SourcePlan
from ..state.positions import SOURCE, ReaderPosition
from .context import ReaderContext


class Order(Protocol):
    """One source's samples for one stream."""

    def take(self, count: int) -> Table:
        """The next samples. There are fewer only at the end, or if the reader's context is `interrupted`."""

    @property
    def position(self) -> Any:
        """From which a new order would go on."""

    @property
    def pass_number(self) -> int: ...

    @property
    def ended(self) -> bool: ...

    def close(self) -> None: ...


def open_order(source: SourcePlan, context: ReaderContext, position: Any, share: float) -> Order:
    """`share` is the source's part of the window and the memory. Orders are imported late, since workers need none."""
    kind, window, _ = context.plan.shuffle
    if kind == "window":
        from .window import WindowOrder

        return WindowOrder(source, context, position, window, share)
    from .blocks import BlockOrder, ExpandedBlockOrder, PieceOrder
    from .permutation import PermutationOrder

    if kind == "blocks":
        order = ExpandedBlockOrder if source.expand else BlockOrder
        return order(source, context, position, window, share)
    return (PieceOrder if kind == "dealt" else PermutationOrder)(source, context, position)


class Mix:
    """The position may hold sources that are no longer in the mix. Those are kept for their return."""

    def __init__(self, context: ReaderContext, position: ReaderPosition) -> None:
        plan, self._context, self._first_positions = context.plan, context, position.sources
        self.names, self.drawn = tuple(source.name for source in plan.sources), position.drawn
        self._phases = [  # the streams take turns, so each reaches a change after its own part of those samples
            (len(range(plan.stream, start, plan.schedule.streams)), weights)
            for start, weights in phases([source.weights for source in plan.sources])
        ]
        # Half of the window goes by weight and half evenly, so that a light source is still shuffled.
        by_weight = np.mean([[weight / sum(weights) for weight in weights] for _, weights in self._phases], 0).tolist()
        self._orders = [
            open_order(source, context, position.sources.get(source.name), (share + 1 / len(self.names)) / 2)
            for source, share in zip(plan.sources, by_weight, strict=True)
        ]
        counts = dict.fromkeys(self.names, 0) if position.served is None else position.served
        self._share_between({n: counts[name] for n, name in enumerate(self.names) if name in counts})

    def _share_between(self, served: dict[int, int]) -> None:
        """The sources that have not ended. If only ones of weight 0 are left, they are read, for a whole epoch."""
        weights = next(weights for start, weights in reversed(self._phases) if start <= self.drawn)
        weights = weights if any(weights[source] for source in served) else [1] * len(weights)
        self._resting = [source for source in served if not weights[source]]
        self._shares = Shares(weights, {n: count for n, count in served.items() if weights[n]})
        self._next_change = next((start for start, _ in self._phases if start > self.drawn), sys.maxsize)

    @property
    def positions(self) -> dict[str, Any]:
        now = {name: order.position for name, order in zip(self.names, self._orders, strict=True)}
        return {**self._first_positions, **now}

    @property
    def served(self) -> dict[str, int]:
        return {self.names[n]: count for n, count in (dict.fromkeys(self._resting, 0) | self._shares.served).items()}

    @property
    def pass_numbers(self) -> list[int]:
        return [order.pass_number for order in self._orders]

    @property
    def pass_number(self) -> int:
        """That every source which is being read has reached."""
        return min(order.pass_number for n, order in enumerate(self._orders) if n not in self._resting)

    @property
    def ended(self) -> bool:
        return not self._shares.served

    def take(self, count: int) -> tuple[Table, np.ndarray]:
        """The next rows, and the source of each."""
        tables, sources = [], [np.zeros(0, SOURCE)]
        while count and self._shares.served and not self._context.interrupted:
            draws = self._shares.draw(min(count, self._next_change - self.drawn))
            table, given = self.gather(draws)
            tables.append(table)
            sources.append(given)
            count, self.drawn = count - len(table), self.drawn + len(table)
            # An error cuts a take short too, and a run that resumes past it still needs the source.
            if len(given) < len(draws) and not self._context.halted:
                short = np.bincount(given, minlength=len(self.names)) < np.bincount(draws, minlength=len(self.names))
                self._share_between({n: 0 for n in self._unended() if not (short[n] and self._orders[n].ended)})
            elif self.drawn == self._next_change:
                self._share_between(dict.fromkeys(self._unended(), 0))
        return Table.joined(tables), np.concatenate(sources)

    def _unended(self) -> list[int]:
        return sorted([*self._shares.served, *self._resting])

    def gather(self, draws: np.ndarray) -> tuple[Table, np.ndarray]:
        """A row from the source of each draw, as far as it has any, and the draws that got one."""
        if len(self._orders) == 1:
            table = self._orders[0].take(len(draws))
            return table, draws[: len(table)]
        wanted = np.bincount(draws).tolist()
        grouped, tables, places = np.argsort(draws, kind="stable"), [], []
        for order, count in zip(self._orders, wanted, strict=False):
            if count:
                tables.append(order.take(count))
                places.append(grouped[: len(tables[-1])])
                grouped = grouped[count:]
        filled = np.concatenate(places)
        return Table.joined(tables)[np.argsort(filled)], draws[np.sort(filled)]

    def again(self, sources: Sequence[str], numbers: Sequence[int]) -> tuple[Table, np.ndarray]:
        """These samples of indexed sources in this order, and whether each is still there."""
        tables: list[Table] = []
        rows, wanted = np.full(len(numbers), -1), np.array(numbers, np.int64)
        for name, order in zip(self.names, list[Any](self._orders), strict=True):
            if (own := np.array([source == name for source in sources], bool)).any():
                found = (table := order.again(wanted[own])).rows_numbered(wanted[own])
                rows[own] = np.where(found < 0, -1, found + sum(map(len, tables)))
                tables.append(table)
        return Table.joined(tables)[rows[rows >= 0]], rows >= 0

    def jump(self, count: int) -> bool:
        """Pass over unfiltered permutations' samples by arithmetic. False if a source might end, or a weight change."""
        shares, orders = self._shares.copy(), list[Any](self._orders)
        steps = shares.skip(count)
        if self.drawn + count >= self._next_change:
            return False
        if not steps or any(orders[source].remaining < step for source, step in steps.items()):
            return False
        self._shares, self.drawn = shares, self.drawn + count
        for source, step in steps.items():
            orders[source].position += step
        return True

    def close(self) -> None:
        for order in self._orders:
            order.close()


# Which source each draw of a mix goes to.
#
# Weights are whole numbers, and a cycle has as many draws as they sum to. A source's sample number `k` is *released* at
# draw `k * cycle // weight`, and is *due* where the next would be released, without the rounding. Each draw goes to the
# released sample that is due first. That keeps every source within one sample of its share.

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
