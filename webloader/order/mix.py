"""The order of a mix: its sources take turns, so that every stretch has their shares."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np

from ..state.positions import SOURCE
from ..tar.table import Table
from .context import ReaderContext
from .shares import Shares, whole_weights


class Mix:
    """`positions` may hold sources that are no longer in the mix. Those are kept for their return."""

    def __init__(self, context: ReaderContext, positions: Mapping[str, Any], served: Mapping[str, int] | None) -> None:
        plan, self._context, self._first_positions = context.plan, context, positions
        self.names = tuple(source.name for source in plan.sources)
        weights = whole_weights([source.weight for source in plan.sources], plan.rules)
        # Half of the window goes by weight and half evenly, so that a light source is still shuffled.
        total = sum(weights)
        shares = [(weight / total + 1 / len(self.names)) / 2 for weight in weights]
        self._orders = [
            plan.shuffle.order(source, context, positions.get(source.name), share)
            for source, share in zip(plan.sources, shares, strict=True)
        ]
        counts = dict.fromkeys(self.names, 0) if served is None else served
        self._shares = Shares(
            weights, {n: counts[name] for n, name in enumerate(self.names) if name in counts}, plan.rules
        )

    @property
    def positions(self) -> dict[str, Any]:
        now = {name: order.position for name, order in zip(self.names, self._orders, strict=True)}
        return {**self._first_positions, **now}

    @property
    def served(self) -> dict[str, int]:
        return {self.names[source]: count for source, count in self._shares.served.items()}

    @property
    def pass_numbers(self) -> list[int]:
        return [order.pass_number for order in self._orders]

    @property
    def ended(self) -> bool:
        return not self._shares.served

    @property
    def at_heads(self) -> bool:
        return any(order.at_heads for order in self._orders)

    def take(self, count: int) -> tuple[Table, np.ndarray]:
        """The next rows, and the source of each."""
        tables, sources = [], [np.zeros(0, SOURCE)]
        while count and self._shares.served and not self._context.interrupted:
            draws = self._shares.draw(count)
            table, given = self.gather(draws)
            tables.append(table)
            sources.append(given)
            count -= len(table)
            # An error cuts a take short too, and a run that resumes past it still needs the source.
            if len(given) < len(draws) and not self._context.halted:
                short = np.bincount(given, minlength=len(self.names)) < np.bincount(draws, minlength=len(self.names))
                left = {n: 0 for n in self._shares.served if not (short[n] and self._orders[n].ended)}
                self._shares = Shares(self._shares.weights, left, self._context.plan.rules)
        return Table.joined(tables), np.concatenate(sources)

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

    def again(self, sources: Sequence[str], numbers: Sequence[int]) -> Table:
        """These samples of indexed sources, in this order."""
        orders: dict[str, Any] = dict(zip(self.names, self._orders, strict=True))
        runs = groupby(zip(sources, numbers, strict=True), itemgetter(0))
        return Table.joined([orders[name].again(np.array([number for _, number in run])) for name, run in runs])

    def jump(self, count: int) -> bool:
        """Pass over unfiltered permutations' samples by arithmetic. False if a source might end among them."""
        shares, orders = self._shares.copy(), list[Any](self._orders)
        steps = shares.skip(count)
        if not steps or any(orders[source].remaining < step for source, step in steps.items()):
            return False
        self._shares = shares
        for source, step in steps.items():
            orders[source].position += step
        return True

    def close(self) -> None:
        for order in self._orders:
            order.close()
