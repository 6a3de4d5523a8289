"""`shuffle=True`: `Blocks()` where the shards can be entered, and elsewhere a window."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ..engine.options import Options
from ..order.plan import Blocks, Shuffle
from ..sources.indexes import why_not_entered, why_not_indexed
from ..sources.plan import SourcePlan

BLOCKS, WINDOW = Shuffle("blocks", Blocks.window, Blocks.size), Shuffle("window", Blocks.window)


def settled(options: Options, indexed: Callable[[], Sequence[SourcePlan]]) -> Options:
    """`indexed` gives the sources with their indexes, which it may have to build."""
    plan = options.plan
    obstacle = why_not_indexed(plan.sources, plan.access) or why_not_entered(indexed(), plan.access, plan.max_memory)
    if obstacle:
        options.warn_once(f"shuffle=True shuffles in a window of {WINDOW.window:,} samples here, since {obstacle}")
    return _with(options, WINDOW if obstacle else BLOCKS)


def as_saved(options: Options, saved: Any) -> Options:
    """A state keeps the choice, though the shards may have got an index since."""
    can_be_indexed = not why_not_indexed(options.plan.sources, options.plan.access)
    if saved == WINDOW.setup or (saved == BLOCKS.setup and can_be_indexed):
        return _with(options, WINDOW if saved == WINDOW.setup else BLOCKS)
    return options


def _with(options: Options, shuffle: Shuffle) -> Options:
    return replace(options, plan=replace(options.plan, shuffle=shuffle), left_open=options.left_open - {"shuffle"})
