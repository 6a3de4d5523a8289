"""From a loader's arguments to its batching mode."""

from __future__ import annotations

from typing import Any

from .buckets import BucketBatches, Buckets
from .budget import Budget, BudgetBatches
from .fit import Fit, FittedRows
from .mode import BatchingMode
from .pack import Pack, PackedTokens
from .regrouped import RegroupedRows, SingleSamples
from .whole_tasks import FixedBatches

Batching = Buckets | Budget | Pack | Fit

MODES: dict[type, type[BatchingMode]] = {
    Buckets: BucketBatches,
    Budget: BudgetBatches,
    Pack: PackedTokens,
    Fit: FittedRows,
}


def choose_mode(
    batching: Any, batch_size: int | None, errors: str, *, has_pipeline: bool, excludes: bool
) -> BatchingMode:
    settings = batching, batch_size, errors, has_pipeline, excludes
    if batching is None:
        if batch_size is None:
            return SingleSamples(*settings)
        fixed = FixedBatches(*settings)
        return fixed if fixed.exact else RegroupedRows(*settings)
    for kind, mode in MODES.items():
        if isinstance(batching, kind):
            return mode(*settings)
    *others, last = (f"a {kind.__name__}" for kind in MODES)
    raise TypeError(f"batching={batching!r} must be {', '.join(others)} or {last}.")
