"""What a loader settles for itself before an epoch, and its warnings about what that costs."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from typing import Any

from ..batching.records import Step
from ..engine.options import Options
from ..engine.stats import Tally
from ..order.plan import Blocks, Plan, Shuffle
from ..order.window import WIDEST
from ..sources.indexes import sizes_of, why_not_entered, why_not_indexed
from ..sources.plan import SourcePlan
from ..state.positions import EpochPosition

# `shuffle=True`: `Blocks()` where the shards can be entered, and elsewhere a window.

BLOCKS, WINDOW = Shuffle("blocks", Blocks.window, Blocks.size), Shuffle("window", Blocks.window)


def with_settled_shuffle(options: Options, indexed: Callable[[], Sequence[SourcePlan]]) -> Options:
    """`indexed` gives the sources with their indexes, which it may have to build."""
    plan = options.plan
    obstacle = why_not_indexed(plan.sources, plan.access) or why_not_entered(indexed(), plan.access, plan.max_memory)
    if obstacle:
        options.warn_once(f"shuffle=True shuffles in a window of {WINDOW.window:,} samples here, since {obstacle}")
    return _with_shuffle(options, WINDOW if obstacle else BLOCKS)


def with_saved_shuffle(options: Options, saved: Any) -> Options:
    """A state keeps the choice, though the shards may have got an index since."""
    can_be_indexed = not why_not_indexed(options.plan.sources, options.plan.access)
    if saved == WINDOW.setup or (saved == BLOCKS.setup and can_be_indexed):
        return _with_shuffle(options, WINDOW if saved == WINDOW.setup else BLOCKS)
    return options


def _with_shuffle(options: Options, shuffle: Shuffle) -> Options:
    return replace(options, plan=replace(options.plan, shuffle=shuffle), left_open=options.left_open - {"shuffle"})


# Where a fresh loader starts, if `set_epoch` names a later one of epochs that go on from each other.


def caught_up(options: Options, start: EpochPosition, plan: Plan, rank: int, world_size: int) -> EpochPosition:
    """A new seed is enough if it brings other samples.

    If every order begins with the heads of the same shards, the loader goes to where the earlier epochs would have
    left it. For a finite one with no counts, that place is an estimate.
    """
    if options.rewind is not None or not options.may_go_on or start.begun or not (start.epoch and options.batches):
        return start
    if plan.shuffle.needs_index or (plan.shardshuffle and max(len(own.urls) for own in plan.sources) > WIDEST):
        return start
    order, steps = 0, start.epoch * options.batches
    if plan.passes is not None:
        samples = sum(sizes_of(plan.sources, plan.access)) * plan.passes
        steps_of_an_order = math.ceil(samples / ((options.mode.batch_size or 1) * world_size))
        if steps_of_an_order < options.batches:  # each epoch has all the data
            return start
        order, steps = divmod(steps, steps_of_an_order)
    if steps:
        options.warn_once(
            f"To begin at epoch {start.epoch}, the loader reads past {steps:,} batches. "
            "load_state_dict goes straight to its place."
        )
    turn = steps * world_size
    return replace(start, streams=plan.schedule.streams, turn=turn + rank, order_epoch=order, first_turn=turn)


# Warnings about iterations that are right, but cost more than their user is likely to think.

_MANY_STREAMS = 8  # for one rank


def warn_before_epoch(options: Options, plan: Plan, world_size: int) -> None:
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


def warn_after_epoch(options: Options, tally: Tally) -> None:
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


def warn_of_a_thread(steps: Generator[Step, None, None], options: Options, home: int) -> Generator[Step, None, None]:
    """`home` is the thread that built the loader."""
    if not options.recipe.only_crops and threading.get_ident() not in (home, threading.main_thread().ident):
        options.warn_once(
            "Your functions run in a background thread here, where seeding them disturbs the global random generators "
            "of the training loop. Use MultiWebLoader with processes above 0.",
        )
    yield from steps
