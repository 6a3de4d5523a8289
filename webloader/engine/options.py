"""A loader's arguments once they are checked, and the plan that follows from them for one epoch."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from ..batching.mode import BatchingMode
from ..decode.functions import Stage
from ..decode.recipe import Recipe
from ..device.fields import Converters
from ..order.plan import Plan
from ..sources.plan import SourcePlan
from ..state.positions import EpochPosition
from ..workers.pool import RemoteWorkers


@dataclass(frozen=True)
class Options:
    plan: Plan  # for the reader
    recipe: Recipe  # for the decode workers
    mode: BatchingMode
    converters: Converters
    stages: tuple[Stage, ...]
    batches: int | None
    rewind: bool | None
    partial_batches: bool
    max_errors: float | None
    uneven: str
    rank: int | None
    world_size: int | None
    streams: int | None
    streams_by_ranks: bool  # whether what is unread is dealt again when the world size changes
    group: Any
    processes: int | RemoteWorkers | None
    queue_size: int | None
    left_open: frozenset[str] = frozenset()  # of seed, uneven, shuffle and weights, those that the user left to us
    warned: set[str] = field(default_factory=set)

    def warn_once(self, message: str) -> None:
        """In this loader's life, whatever numbers the message holds."""
        kind = "".join(filter(str.isalpha, message))
        if kind not in self.warned:
            self.warned.add(kind)
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    @property
    def names_ranks(self) -> bool:
        return self.rank is not None or self.world_size is not None or self.group is not None

    @property
    def may_go_on(self) -> bool:
        """Whether an iteration may begin where the one before stopped."""
        if self.rewind is not None:
            return not self.rewind
        return self.plan.passes is None or (self.plan.shuffles and bool(self.batches))

    def goes_on_from(self, position: EpochPosition) -> bool:
        """A finite loader does so once `batches` has cut it short, and from then on."""
        is_cut = position.order_epoch is not None or position.step >= (self.batches or 0)
        return self.may_go_on and position.begun and (self.plan.passes is None or is_cut)

    def spreads(self, plan: Plan) -> bool:
        """Whether a stream's last rows may be spread over several steps. A lone stream is always the longest."""
        return self.uneven == "short" and plan.schedule.streams > 1 and plan.passes is not None

    def uneven_for(self, streams: int, world_size: int) -> str:
        """One stream on one rank has nothing to be even with."""
        return self.uneven if max(streams, world_size) > 1 else "allow"

    def streams_for(self, position: EpochPosition, world_size: int) -> int:
        if position.begun and position.streams:
            return position.streams
        if self.plan.seekable:
            return 1
        return world_size if self.streams_by_ranks else position.streams or self.streams or world_size

    def plan_for(self, position: EpochPosition, sources: tuple[SourcePlan, ...], world_size: int) -> Plan:
        streams = self.streams_for(position, world_size)
        schedule = replace(self.plan.schedule, streams=streams, resize_points=position.resize_points)
        drops_short = self.uneven_for(streams, world_size) == "drop"
        if streams == 1 and self.mode.sorts:
            drops_short = False  # they come anywhere in the stream, which must not depend on the world size
        return replace(
            self.plan,
            sources=sources,
            access=replace(self.plan.access, checked=set()),
            schedule=schedule,
            keeps_short=self.partial_batches and not drops_short,
            epoch=position.seeding_epoch,
            streams_per_rank=schedule.streams_per_rank(world_size),
        )

    def functions(self) -> Iterator[tuple[str, Any]]:
        """All that is sent to other processes, each with the argument that it came in."""
        yield from self.recipe.functions()
        yield "batching", self.mode.argument
        for source in self.plan.sources:
            yield from (("select", function) for function in source.selects)
            yield from (("on", table_join.on) for table_join in source.table_joins)
            yield "expand", source.expand
