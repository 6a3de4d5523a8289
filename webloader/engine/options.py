"""A loader's arguments once they are checked, and the plan that follows from them for one epoch."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..batching.mode import BatchingMode
from ..decode.recipe import Recipe, Stage
from ..device.convert import Converters
from ..index.format import Index
from ..order.mix import phases
from ..order.plan import Plan
from ..sources.plan import SourcePlan
from ..state.compatibility import shard_names
from ..state.formats import State, digest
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

    def collating(self, collate: Callable[[Any], Any] | None) -> Options:
        return replace(self, recipe=replace(self.recipe, collate=collate))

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


# A loader's *setup*: the arguments that decide the order, as plain values that states and ranks can compare.


def setup_of(options: Options, sources: Sequence[SourcePlan]) -> dict[str, Any]:
    """Arguments that are not used are absent."""
    plan, recipe, mode = options.plan, options.recipe, options.mode
    setups = {now.name: _source_setup(now, given.counts) for now, given in zip(sources, plan.sources, strict=True)}
    data = {"shards": "a mix", "sources": setups, "weights": _weights(sources)} if plan.is_mix else setups[""]
    if indexed := {source.name: _contents(source.index) for source in sources if source.index is not None}:
        data["indexed"] = indexed
        data["keys"] = {source.name: _keys(source.index) for source in sources if source.index is not None}
    return {
        **data,
        **({"batching": mode.setup} if mode.setup else {}),
        **({"exclude": digest(plan.exclude.entries)} if plan.exclude else {}),
        "fields": recipe.fields and " ".join(f"{field}{'?' * field.optional}" for field in recipe.fields),
        "pipeline": len(recipe.pipeline),
        "epochs": plan.passes,
        "batch_size": mode.batch_size,
        "partial_batches": options.partial_batches,
        "shuffle": plan.shuffle.setup,
        "shardshuffle": plan.shardshuffle,
        "seed": plan.seed,
        "uneven": options.uneven,
        "errors": mode.errors,
        "max_memory": plan.max_memory,
        "max_member_size": plan.sources[0].selection.max_member_size,
    }


def with_saved_members(sources: Sequence[SourcePlan], saved: State) -> tuple[SourcePlan, ...]:
    """Read of each source the members that the saved run did, where that will do, since their sizes enter the order.

    One source's `map` has all sources read every member, and that source may have come or gone.
    """
    setups = {**saved.position.retired, **saved.setup.get("sources", {"": saved.setup})}
    adapted = []
    for source in sources:
        every_member = setups.get(source.name, {}).get("every_member")
        fields = source.selection.fields if every_member is None else None if every_member else source.own_fields
        adapted.append(replace(source, selection=replace(source.selection, fields=fields)))
    return tuple(adapted)


def with_saved_weights(sources: Sequence[SourcePlan], saved: State) -> tuple[SourcePlan, ...] | None:
    """A finite mix ends its epoch with the weights that it began with. None if its sources have changed."""
    weights = saved.setup.get("weights", {})
    if set(weights) != {source.name for source in sources}:
        return None
    schedules = {name: own if isinstance(own, list) else [[0, own]] for name, own in weights.items()}
    return tuple(
        replace(source, weights=tuple((n, weight) for n, weight in schedules[source.name])) for source in sources
    )


def common_to_ranks(
    options: Options, plan: Plan, start: EpochPosition, world_size: int, *, counted: bool
) -> dict[str, Any]:
    """What all ranks must have alike. With streams of their own they may differ in much, if they deal alike."""
    setup = setup_of(options, plan.sources)
    is_apart = plan.passes is None and plan.schedule.streams == world_size  # no rank's place concerns another
    if plan.schedule.streams != world_size or plan.shuffle.needs_index:
        names = [name for name in setup if name != "keys"]  # which some may not know
    else:
        names = ["shards", "counts", "sources", "epochs", "uneven", "shardshuffle"]
        names += ["seed"] if plan.shardshuffle else []
        names += ["batch_size", "partial_batches"] if counted else []
    return {
        "epoch": start.epoch,
        "step": start.step,
        "batches before it left its last loop": None if is_apart else start.first_turn // world_size,
        "rewind": options.rewind,
        "dealt again": start.dealt and list(start.dealt),
        "batches": options.batches,
        **{name: setup.get(name) for name in names},
        "streams": plan.schedule.streams,
        "counted": counted,
    }


def _source_setup(source: SourcePlan, counts: Sequence[int] | None) -> dict[str, Any]:
    """`counts` are the manifest's."""
    optional = {
        "select": len(source.selects),
        "subset": source.subset and list(map(float, source.subset)),
        "join": _joins(source),
        "expand": source.expand and ("join" if source.expand == "join" else "a function"),
        "key": source.selection.last_dot and "last_dot",
        "key_column": source.selection.key_column,
    }
    return {
        "shards": shard_names(source.urls),
        "counts": None if counts is None else f"{sum(counts)} ({digest(counts)})",
        "every_member": source.selection.fields is None,
        **{name: value for name, value in optional.items() if value},
    }


def _joins(source: SourcePlan) -> str | dict[str, str]:
    named = {join.name: shard_names(join.urls) for join in source.joins}
    return named[""] if list(named) == [""] else named


def _weights(sources: Sequence[SourcePlan]) -> dict[str, Any]:
    """By name a whole number, or with a schedule a list of starts and such numbers."""
    steps = phases([source.weights for source in sources])
    schedules = {source.name: [[start, weights[n]] for start, weights in steps] for n, source in enumerate(sources)}
    return {name: schedule if len(steps) > 1 else schedule[0][1] for name, schedule in schedules.items()}


def _contents(index: Index) -> str:
    return f"{len(index)} samples ({digest([index.counts, [summary.size for summary in index.summaries]])})"


def _keys(index: Index) -> str | None:
    """None if a manifest of an earlier release does not tell."""
    keys = [summary.keys for summary in index.summaries if summary.samples]
    return None if None in keys else digest(keys)
