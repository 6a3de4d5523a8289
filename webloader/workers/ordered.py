"""Run a series of tasks through a pool, and take their results in order."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from .inline import InlinePool
from .pool import Pool


def in_order(pool: Pool | InlinePool, tasks: Iterable[Any], at_once: int) -> Iterator[Any]:
    """At most `at_once` tasks are in the pool, finished or not."""
    for task in tasks:
        pool.submit(task)
        if len(pool) >= at_once:
            yield _oldest(pool)
    while pool:
        yield _oldest(pool)


def _oldest(pool: Pool | InlinePool) -> Any:
    while not pool.ready():
        pool.wait()
    return pool.pop()
