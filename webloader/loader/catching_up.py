"""Where a fresh loader starts, if `set_epoch` names a later one of epochs that go on from each other."""

from __future__ import annotations

import math
from dataclasses import replace

from ..engine.options import Options
from ..order.plan import Plan
from ..order.window import WIDEST
from ..sources.sizes import sizes_of
from ..state.positions import EpochPosition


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
