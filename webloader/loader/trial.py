"""A quick look at any loader: its rate, and what a batch holds."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any


def loader_test(loader: Iterable[Any], nbatches: int = 10, skip: int = 10) -> None:
    """Warm up on `skip` batches, time `nbatches` of a new iteration, and print the rate and one batch."""
    warm = deque(islice(loader, skip), maxlen=1)
    started, count = time.perf_counter(), 0
    for batch in islice(loader, nbatches):
        warm.append(batch)
        count += 1
    elapsed = time.perf_counter() - started
    print(f"{count} batches in {elapsed:.3f} s: {count / elapsed:,.1f} batches/s")
    if not warm:
        return
    last = warm[0]
    parts = last.items() if isinstance(last, Mapping) else enumerate(last if isinstance(last, tuple) else [last])
    for name, value in parts:
        print(f"  {name}: {describe(value)}")


def describe(value: Any) -> str:
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        device = "" if str(getattr(value, "device", "cpu")) == "cpu" else f" on {value.device}"
        return f"{type(value).__name__} {str(value.dtype).removeprefix('torch.')} {tuple(value.shape)}{device}"
    if isinstance(value, list | tuple) and value:
        return f"{type(value).__name__} of {len(value)}, such as {describe(value[0])}"
    return type(value).__name__
