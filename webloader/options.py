"""A loader's arguments once they are checked, and the checks that take more than a line."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from . import checks
from .decode import images
from .decode.members import DECODER_NAMES
from .decode.recipe import Recipe, Stage
from .device.convert import NAMED
from .device.fields import Converters
from .device.normalize import is_normalize
from .device.transfer import async_gpu_transfer, sync_gpu_transfer
from .order.deal import share
from .order.state import digest
from .order.stream import Plan
from .storage.urls import label
from .tar.fields import Field

_PIPES = {"sync_gpu_transfer": sync_gpu_transfer, "async_gpu_transfer": async_gpu_transfer}


@dataclass(frozen=True)
class Options:
    plan: Plan
    recipe: Recipe
    converters: Converters
    stages: tuple[Stage, ...]
    batches: int | None
    partial_batches: bool
    max_errors: int | None
    uneven: str
    rank: int | None
    world_size: int | None
    processes: int | None
    queue_size: int | None

    def counted_steps(self, rank: int, world_size: int) -> int | None:
        """How many steps a rank takes, if sample counts say."""
        counts, passes = self.plan.shards.counts, self.plan.passes
        if counts is None or passes is None:
            return None
        decisive = {"pad": 0, "drop": world_size - 1, "allow": rank}[self.uneven]
        samples = len(share(sum(counts), decisive, world_size)) * passes
        steps, rest = divmod(samples, self.recipe.batch_size or 1)
        if rest and self.partial_batches and (world_size == 1 or self.uneven != "drop"):
            steps += 1
        return steps if self.batches is None else min(steps, self.batches)

    @cached_property
    def setup(self) -> dict[str, Any]:
        """The arguments that decide the order, as a state records them."""
        plan, recipe = self.plan, self.recipe
        # Without their queries, so that a state outlives a URL's signature.
        names = [label(url) for url in plan.shards.urls]
        counts = plan.shards.counts
        return {
            "shards": f"{len(names)} from {names[0][-200:]} ({digest(names)})",
            "counts": None if counts is None else f"{sum(counts)} ({digest(counts)})",
            "fields": recipe.fields and " ".join(f"{f}{'?' * f.optional}" for f in recipe.fields),
            "every_member": recipe.sees_everything,
            "pipeline": len(recipe.pipeline),
            "epochs": plan.passes,
            "batch_size": recipe.batch_size,
            "partial_batches": self.partial_batches,
            "shuffle": plan.shuffle,
            "shardshuffle": plan.shardshuffle,
            "seed": plan.seed,
            "uneven": self.uneven,
            "errors": "skip" if plan.skip else "raise",
            "max_memory": plan.max_memory,
            "max_member_size": plan.selection.max_member_size,
        }


def image_mode(decode: Any) -> str | None:
    checks.one_of("decode", decode, (True, False, *images.MODES), or_function=True)
    return "rgb" if decode is True else decode if isinstance(decode, str) else None


def decoder_overrides(decoders: Any) -> dict[str, Any]:
    if decoders is not None and not isinstance(decoders, Mapping):
        raise TypeError(f'decoders={decoders!r} must be a dict, such as {{"mask.png": "raw"}}.')
    return {
        name: checks.one_of(f"decoders[{names!r}]", choice, DECODER_NAMES, or_function=True)
        for names, choice in (decoders or {}).items()
        for name in names.lower().removesuffix("?").lstrip(".").split(";")
    }


def per_field(name: str, value: Any, fields: tuple[Field, ...] | None) -> Any:
    """None, a lone entry, or a tuple with an entry for each field."""
    for entry in checks.as_list(value):
        if is_normalize(entry):  # where torchvision's would go
            raise ValueError(f"normalize(...) is a stage. Move it from {name} to multi_pipe.")
        if entry is not None and name == "converters":
            checks.one_of(name, entry, NAMED, or_function=True)
        elif entry is not None:
            checks.function(name, entry)
    if not isinstance(value, list | tuple):
        return value
    if fields is None or len(value) != len(fields):
        raise ValueError(
            f"{name} has {len(value)} entries, but fields has {len(fields or ())}. "
            "Give one entry for each field, with None for those to leave alone."
        )
    return tuple(value)


def pipe_stage(stage: Any) -> Stage:
    checks.one_of("multi_pipe", stage, _PIPES, or_function=True)
    for name, make in _PIPES.items():
        if stage is make or stage == name:
            return make()
    checked: Stage = stage
    return checked


def shuffle_window(shuffle: Any) -> int:
    if shuffle is True:
        raise ValueError("shuffle=True must be a number of samples to shuffle at a time, such as 10_000.")
    return checks.whole("shuffle", shuffle or 0, 0)
