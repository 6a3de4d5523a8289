"""The error policy: raise, or skip and list."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Iterable, Iterator

from ..errors import LoaderError, MissingField, SampleError, restated
from ..order.stream import IDLE_PASSES, Plan
from .flow import Result

log = logging.getLogger("webloader")

_SKIP_ADVICE = '{} To pass over bad samples, use errors="skip".'


def police(
    results: Iterable[Result], plan: Plan, max_errors: int | None, skipped: deque[LoaderError], *, fresh: bool
) -> Iterator[Result]:
    """Pass results on, and raise where going on would hide a fault. `fresh` is true at an epoch's start."""
    fruitful_lap, barren = None, fresh
    counted: set[tuple[object, ...]] = set()  # a loss that comes again in the next pass is not a new one
    for result in results:
        if result.errors and not plan.skip:
            yield result  # the rows before the error
            error = result.errors[0]
            raise restated(error, _SKIP_ADVICE) if isinstance(error, SampleError) else error
        for error in result.errors:
            if max_errors is not None:
                counted.add(tuple(getattr(error, name, None) for name in ("url", "key", "field")))
                if len(counted) > max_errors:
                    raise restated(error, f"more than max_errors={max_errors} errors. The last: {{}}")
            log.warning("skipped %s", error)
            skipped.append(error)
        if result.chunk.size:
            fruitful_lap, barren = result.after.lap, False
        elif fruitful_lap is None:
            fruitful_lap = result.before.lap
        patience = 0 if barren and skipped and plan.world_size == 1 else IDLE_PASSES
        if plan.passes is None and result.after.lap - fruitful_lap > patience:
            raise _nothing_to_give(skipped)
        yield result
    if barren and skipped and all(isinstance(error, MissingField) for error in skipped):
        raise _nothing_to_give(skipped)


def _nothing_to_give(skipped: deque[LoaderError]) -> LoaderError:
    if skipped:
        return restated(skipped[-1], "no sample at all can be delivered. The last: {}")
    return LoaderError("Pass after pass gave no sample, so epochs=None would spin. Check the shards and pipeline.")
