"""A loader's arguments once they are checked, and what follows from them."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from .decode.functions import Stage
from .decode.recipe import Recipe
from .device.fields import Converters
from .order.batching import Buckets, Budget, Pack
from .order.formats import digest
from .order.plan import Plan, SourcePlan
from .order.positions import EpochState
from .storage.urls import label, without_account


@dataclass(frozen=True)
class Options:
    plan: Plan
    recipe: Recipe
    converters: Converters
    stages: tuple[Stage, ...]
    batches: int | None
    partial_batches: bool
    errors: str
    max_errors: float | None
    uneven: str
    rank: int | None
    world_size: int | None
    streams: int | None
    group: Any
    processes: int | None
    queue_size: int | None
    manifests: tuple[str | None, ...]  # by source, beside which an index may lie
    warned: set[str] = field(default_factory=set)

    def warn_once(self, message: str) -> None:
        """In this loader's life, whatever numbers the message holds."""
        if (kind := "".join(filter(str.isalpha, message))) not in self.warned:
            self.warned.add(kind)
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def uneven_for(self, streams: int, world_size: int) -> str:
        return self.uneven if max(streams, world_size) > 1 else "allow"

    def streams_for(self, state: EpochState, world_size: int) -> int:
        if state.slot is not None and state.streams:
            return state.streams
        return 1 if self.plan.one_sequence else state.streams or self.streams or world_size

    def plan_for(self, state: EpochState, sources: tuple[SourcePlan, ...], world_size: int) -> Plan:
        turns = replace(self.plan.turns, streams=self.streams_for(state, world_size), stops=state.stops)
        short = self.partial_batches and self.uneven_for(turns.streams, world_size) != "drop"
        facts = {"epoch": state.epoch, "version": state.version, "lanes": turns.sharing(world_size)[0]}
        return replace(self.plan, sources=sources, turns=turns, keeps_short=short, **facts)  # type: ignore[arg-type]

    def functions(self) -> Iterator[tuple[str, Any]]:
        """All that is sent to other processes, each with the argument that it came in."""
        yield from self.recipe.functions()
        yield "batching", self.plan.batching
        for source in self.plan.sources:
            yield from (("select", function) for function in source.selects)
            yield "on", source.table and source.table.on

    @cached_property
    def setup(self) -> dict[str, Any]:
        """The arguments that decide the order, as a state records them. Those that are not used are absent."""
        plan, recipe, first = self.plan, self.recipe, self.plan.sources[0]
        mix = {
            "shards": "a mix",
            "sources": {source.name: _source_setup(source) for source in plan.sources},
            "weights": {source.name: source.weight for source in plan.sources},
        }
        return {
            **(mix if first.name else _source_setup(first)),
            **({"batching": _batching_setup(plan.batching)} if plan.batching else {}),
            "fields": recipe.fields and " ".join(f"{f}{'?' * f.optional}" for f in recipe.fields),
            "pipeline": len(recipe.pipeline),
            "epochs": plan.passes,
            "batch_size": plan.turns.batch_size,
            "partial_batches": self.partial_batches,
            "shuffle": "all" if plan.permutes else plan.shuffle,
            "shardshuffle": plan.shardshuffle,
            "seed": plan.seed,
            "uneven": self.uneven,
            "errors": self.errors,
            "max_memory": plan.max_memory,
            "max_member_size": first.selection.max_member_size,
        }

    @property
    def former_shards(self) -> str:
        """The setup's "shards" in a state of version 1, whose listings left Azure's account out."""
        return _names(map(without_account, self.plan.sources[0].urls))

    def setup_with(self, sources: tuple[SourcePlan, ...]) -> dict[str, Any]:
        """And what their indexes hold, of which a true shuffle is a permutation."""
        indexed = {
            source.name: f"{len(index)} samples ({digest([index.counts, [file.size for file in index.files]])})"
            for source in sources
            if (index := source.index) is not None
        }
        return {**self.setup, "indexed": indexed} if indexed else self.setup


def _source_setup(source: SourcePlan) -> dict[str, Any]:
    joined = source.table.urls if source.table else source.partners
    optional = {
        "select": len(source.selects),
        "subset": source.subset and list(map(float, source.subset)),
        "join": joined and _names(joined),
        "key": source.selection.last_dot and "last_dot",
    }
    return {
        "shards": _names(source.urls),
        "counts": None if source.counts is None else f"{sum(source.counts)} ({digest(source.counts)})",
        "every_member": source.selection.fields is None,
        **{name: value for name, value in optional.items() if value},
    }


def _names(urls: Any) -> str:
    """Without their queries, so that a state outlives a URL's signature."""
    names = [label(url) for url in urls]
    return f"{len(names)} from {names[0][-200:]} ({digest(names)})"


def _batching_setup(batching: Buckets | Budget | Pack) -> str:
    if isinstance(batching, Budget):
        return f"Budget({float(batching.total):g})"
    return "Buckets" if isinstance(batching, Buckets) else f"Pack({batching.length}, {batching.separator})"
