"""Warnings about iterations that are right, but cost more than their user is likely to think."""

from __future__ import annotations

import threading
from collections.abc import Generator

from ..batching.records import Step
from ..engine.options import Options
from ..engine.stats import Tally
from ..order.plan import Plan

_MANY_STREAMS = 8  # for one rank


def before_epoch(options: Options, plan: Plan, world_size: int) -> None:
    streams, held = plan.schedule.streams, plan.streams_per_rank
    sharers = plan.schedule.ranks_per_stream(world_size)
    costs = []
    if sharers > 1 and not plan.seekable:
        work = (
            "reads"
            if options.mode.whole_tasks and options.mode.exact and not options.spreads(plan)
            else "reads and decodes"
        )
        costs.append(f"{work} {sharers} times what it delivers")
    if held > _MANY_STREAMS or (costs and held > 1):
        costs.append(f"holds {held} streams, each with a shuffle window of up to half of max_memory")
    if costs:
        sizes = [size for size in range(1, streams + 1) if streams % size == 0 and streams // size <= _MANY_STREAMS]
        options.warn_once(
            f"With {streams} streams on {world_size} ranks, each rank {' and '.join(costs)}. "
            f"These world sizes avoid that: {sizes}. Between epochs, so does streams={world_size}. "
            'With shuffle=Blocks(), streams="ranks" avoids it on any number of ranks.',
        )


def after_epoch(options: Options, tally: Tally) -> None:
    """For a whole epoch."""
    batches, samples, padded, dropped = (tally.counts[name] for name in ("batches", "samples", "padded", "dropped"))
    if not batches and dropped:
        options.warn_once(
            "The epoch gave no batch: all of this rank's data was dropped, since a full one could not be made. "
            "Use smaller batches, or epochs=None, whose batches run across passes.",
        )
    if padded - len(tally.skipped) > samples and batches > 2:
        options.warn_once(
            f"Most of this rank's epoch was padding: {padded:,} repeated rows beside {samples:,} new ones. "
            "For unequal shards pass a manifest. With a filter, start a process group so that the ranks can agree.",
        )


def in_this_process(steps: Generator[Step, None, None], options: Options, home: int) -> Generator[Step, None, None]:
    """`home` is the thread that built the loader."""
    if not options.recipe.only_crops and threading.get_ident() not in (home, threading.main_thread().ident):
        options.warn_once(
            "Your functions run in a background thread here, where seeding them disturbs the global random generators "
            "of the training loop. Use MultiWebLoader with processes above 0.",
        )
    yield from steps
