"""A loader's *setup*: the arguments that decide the order, as plain values that states and ranks can compare."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from ..order.plan import Plan
from ..sources.plan import SourcePlan
from ..state.formats import digest
from ..storage.urls import label, without_account
from .options import Options


def setup_of(options: Options) -> dict[str, Any]:
    """Arguments that are not used are absent."""
    plan, recipe, mode = options.plan, options.recipe, options.mode
    if plan.is_mix:
        data: dict[str, Any] = {
            "shards": "a mix",
            "sources": {source.name: _source_setup(source) for source in plan.sources},
            "weights": {source.name: source.weight for source in plan.sources},
        }
    else:
        data = _source_setup(plan.sources[0])
    return {
        **data,
        **({"batching": mode.setup} if mode.setup else {}),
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


def with_indexes(setup: dict[str, Any], sources: Sequence[SourcePlan]) -> dict[str, Any]:
    """And what the sources' indexes hold, of which a true shuffle is a permutation."""
    indexed = {
        source.name: f"{len(index)} samples ({digest([index.counts, [file.size for file in index.files]])})"
        for source in sources
        if (index := source.index) is not None
    }
    return {**setup, "indexed": indexed} if indexed else setup


def shards_in_version_1(options: Options) -> str:
    """The setup's "shards" in a state of version 1, whose listings left Azure's account out."""
    return _names(map(without_account, options.plan.sources[0].urls))


def common_to_ranks(options: Options, plan: Plan, step: int, world_size: int, *, counted: bool) -> dict[str, Any]:
    """What all ranks must have alike. With streams of their own they may differ in much, if they deal alike."""
    setup = with_indexes(setup_of(options), plan.sources)
    if plan.schedule.streams != world_size or plan.shuffle.needs_index:
        names = list(setup)
    else:
        names = ["shards", "counts", "sources", "epochs", "uneven", "shardshuffle"]
        names += ["seed"] if plan.shardshuffle else []
        names += ["batch_size", "partial_batches"] if counted else []
    return {
        "epoch": plan.epoch,
        "step": step,
        "batches": options.batches,
        **{name: setup.get(name) for name in names},
        "streams": plan.schedule.streams,
        "rules": plan.rules.version,
        "counted": counted,
    }


def _source_setup(source: SourcePlan) -> dict[str, Any]:
    joined = source.table_join.urls if source.table_join else source.partners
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


def _names(urls: Iterable[str]) -> str:
    """Without their queries, so that a state outlives a URL's signature."""
    names = [label(url) for url in urls]
    return f"{len(names)} from {names[0][-200:]} ({digest(names)})"
