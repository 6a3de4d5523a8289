"""The loaders: from shards to batches, in worker processes or in this one."""

from __future__ import annotations

import copy
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Literal, Self

from ..batching.mode import Batching, choose_mode
from ..batching.records import origins
from ..common import checks
from ..decode.members import MAX_MEMBER_SIZE, MAX_PIXELS
from ..decode.recipe import Function, Recipe, Stage
from ..device.convert import Converters
from ..engine.options import Options
from ..engine.stats import Stats
from ..order.plan import Blocks, Plan, Shuffle
from ..sources.source import Source
from ..state.positions import BatchSchedule
from ..storage.access import DEFAULT_CACHE_SIZE, DEFAULT_TIMEOUT, label
from ..storage.specs import Urls
from ..workers.pool import RemoteWorkers
from . import arguments
from .delivery import UNKNOWN_ORIGIN
from .habits import DataLoaderHabits
from .run import Run

if TYPE_CHECKING:
    from PIL.Image import Image

_Entry = Function | Sequence[Function] | None  # a sequence is a chain
_Transforms = Function | Sequence[_Entry] | Mapping[str, _Entry] | None


class WebLoader(DataLoaderHabits):
    """`MultiWebLoader`'s batches, from the same arguments, made in the calling process. That suits a debugger."""

    _has_workers = False

    def __init__(
        self,
        urls: Urls | Source | Mapping[str, Urls | Source],
        batches: int | None = None,
        *,
        epochs: int | None = 1,
        rewind: bool | None = None,
        select: Callable[[Any], object] | None = None,
        exclude: Iterable[str | tuple[str, str]] | None = None,
        map: Function | None = None,
        fields: str | Iterable[str] | Mapping[str, str] | None = None,
        decode: bool | str | Function = True,
        decoders: Mapping[str, str | Callable[[bytes], Any]] | None = None,
        pipeline: Stage | Sequence[Stage] | None = None,
        transforms: _Transforms = None,
        batch_transforms: _Transforms = None,
        collate: Function | None = None,
        batch_size: int | None = None,
        batching: Batching | None = None,
        tensor_batches: bool = True,
        partial_batches: bool = True,
        shuffle: bool | int | Literal["all"] | Blocks = 0,
        shardshuffle: bool | None = None,
        seed: int = arguments.DEFAULT_SEED,
        converters: str | Function | Sequence[Any] | Mapping[str, Any] | None = None,
        multi_pipe: str | Stage | Sequence[str | Stage] | None = None,
        processes: int | RemoteWorkers | None = None,
        queue_size: int | None = None,
        split: bool = True,
        use_torch_mp: bool = False,
        verbose: bool = False,
        max_memory: int = 4 << 30,
        max_member_size: int = MAX_MEMBER_SIZE,
        max_pixels: int = MAX_PIXELS,
        errors: Literal["raise", "skip", "replace"] = "raise",
        max_errors: float | None = arguments.DEFAULT_MAX_ERRORS,
        timeout: float | None = DEFAULT_TIMEOUT,
        rank: int | None = None,
        world_size: int | None = None,
        streams: int | Literal["ranks"] | None = None,
        group: Any = None,
        uneven: Literal["pad", "short", "drop", "allow"] | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_size: int = DEFAULT_CACHE_SIZE,
        storage_options: Mapping[str, Any] | None = None,
        allow_pickle: bool = False,
    ) -> None:
        """Read shards in tar, Parquet or JSON Lines. An iteration is an epoch, in which each sample comes once.

            loader = MultiWebLoader(
                "train/*.tar", fields="jpg cls", transforms=[RandomResizedCrop(224), None],
                shuffle=True, batch_size=64, converters="torch",
            )
            for images, labels in loader: ...

        Args:
            urls: A path, URL, glob, folder or manifest, a list of them, a `Source`, or a dict of sources to mix.
            batches: The most batches in an iteration.
            epochs: Passes over the data in an iteration. None is endless.
            select: A function from a sample to whether it is kept.
            map: A function from a sample to a changed one.
            fields: The members or columns that make up an item: "jpg;png cls txt?" gives tuples, and
                {"image": "jpg"} dicts. `;` separates alternatives, and `?` marks an optional one. None gives them all.
            decode: How images are decoded: "rgb" (floats, the default), "rgb8", "PIL" and others. False leaves bytes.
            decoders: A decoder for a field or an extension, as in {"flac": Audio(16_000), "mask.png": "raw"}.
            transforms: A function for each field, or None, which the workers apply to each sample.
            collate: A function from a list of items to a batch, in place of stacking.
            batch_size: Rows in a batch, on each rank. None gives single samples.
            batching: `Buckets`, `Budget`, `Pack` or `Fit`, for samples of unequal sizes.
            shuffle: True mixes the whole dataset. A number is the size of a window, and "all" a full permutation.
            seed: With the epoch it decides the order and all random transforms, whatever the number of workers.
            converters: "torch" gives tensors, with images channels first.
            multi_pipe: Stages in this process, such as "async_gpu_transfer" and `normalize(...)`.
            processes: Decode workers. The default shares the cores between the ranks, and 0 works in this process.
            errors: "raise", or for bad samples "skip" or "replace".
            rank, world_size: Found by themselves under torchrun. Pass world_size=1 if only one rank uses the loader.
            cache_dir: A folder for copies of remote shards.

        docs/reference.md has the others.
        """
        flags = {"tensor_batches": tensor_batches, "partial_batches": partial_batches}
        flags |= {"verbose": verbose, "split": split, "use_torch_mp": use_torch_mp}
        for name, flag in flags.items():
            checks.flag(name, flag)
        rewind = None if rewind is None else checks.flag("rewind", rewind)
        if rewind is False and epochs is not None:
            raise ValueError("rewind=False goes on through an endless stream. Pass epochs=None with it, and batches.")
        parts, sources = arguments.item_fields(fields), arguments.sources(urls)
        by_size = arguments.weighs_by_size(sources, epochs)
        exclude = list(exclude) if isinstance(exclude, Iterator) else exclude
        mode = choose_mode(
            batching,
            checks.whole_or_none("batch_size", batch_size),
            checks.one_of("errors", errors, ("raise", "skip", "replace")),
            has_pipeline=bool(checks.as_list(pipeline)),
            excludes=isinstance(exclude, Sized) and len(exclude) > 0,
        )
        if not mode.batched and (collate or batch_transforms):
            raise ValueError("collate and batch_transforms work on batches. Pass a batch_size.")
        if group is not None and not (hasattr(group, "rank") and hasattr(group, "size")):
            raise TypeError(f"group={group!r} must be a process group that this process belongs to.")
        for name, function in {"select": select, "map": map, "collate": collate}.items():
            if function is not None:
                checks.function(name, function)
        batch_parts = arguments.item_fields(mode.format.fields) if mode.format.fields else parts
        collated = collate is not None or mode.format.collates
        codecs = arguments.codecs(decode, decoders, parts, allow_pickle, max_member_size, max_pixels)
        on_batches = {
            name: arguments.for_batches(
                arguments.per_field(name, given, batch_parts, collated=collated), mode.batched and tensor_batches
            )
            for name, given in {"converters": converters, "batch_transforms": batch_transforms}.items()
        }
        convert = Converters(on_batches["converters"], *batch_parts, mode.batched, codecs.clips)
        recipe = Recipe(
            *parts,
            codecs=codecs,
            decode=decode if callable(decode) else None,
            maps={name or None: tuple(f for f in (s.map, map) if f is not None) for name, s in sources.items()},
            pipeline=tuple(checks.function("pipeline", stage) for stage in checks.as_list(pipeline)),
            transforms=arguments.per_field("transforms", transforms, parts),
            batch_transforms=on_batches["batch_transforms"],
            collate=collate,
            tensor_batches=tensor_batches,
            raise_on_error=errors == "raise",
            joins=any(source.join is not None for source in sources.values()),
        )
        mode.format.check(recipe)
        if mode.sizes_vary and not partial_batches:
            raise ValueError(
                "partial_batches=False does not go with Budget, whose batches differ in size. Leave it out."
            )
        access = arguments.access(timeout, storage_options, cache_dir, cache_size)
        order = arguments.shuffle(shuffle)
        may_index = shuffle is True and streams != "ranks"  # or else it is a window, which is settled later
        indexed = order.needs_index and not may_index
        source_plans = arguments.source_plans(
            sources, select, recipe, access, sorts=mode.sorts, indexed=indexed, may_index=may_index
        )
        exclusion, convert = arguments.exclusion(exclude, source_plans), arguments.with_media(convert, source_plans)
        planar = not batch_transforms and convert.channels_first()
        recipe = replace(recipe, planar=planar, exclude=None if mode.whole_tasks else exclusion)
        if isinstance(shuffle, str) and any(source.expand for source in source_plans):
            raise ValueError('expand does not go with shuffle="all", which permutes stored samples. Use Blocks().')
        seekable = (
            order.kind == "all"
            and mode.whole_tasks
            and not mode.sorts
            and not any(source.filters for source in source_plans)
        )
        if streams == "ranks" and uneven == "short":
            raise ValueError('streams="ranks" cannot deal again the rows that uneven="short" holds back. Use "pad".')
        by_ranks = arguments.streams_by_ranks(streams, order) and not seekable  # which all ranks share at no cost
        plan = Plan(
            sources=source_plans,
            access=access,
            codecs=recipe.codecs,
            passes=checks.whole_or_none("epochs", epochs),
            shuffle=Shuffle("dealt") if by_ranks and not order.can_be_dealt_again else order,
            shardshuffle=arguments.shardshuffle(shardshuffle, order, default=bool(shuffle)),
            seed=checks.whole("seed", seed, -(1 << 63)),
            schedule=BatchSchedule(1, mode.batch_size),
            max_memory=checks.whole("max_memory", max_memory, 1 << 12),
            window_share=1 / 4 if mode.sorts else 1 / 2,
            raise_on_error=recipe.raise_on_error,
            keeps_lost_places=mode.replaces and not mode.sorts,
            seekable=seekable and not exclusion,
            verbose=bool(verbose),
            named_members=arguments.named_members(recipe, convert, source_plans),
            exclude=exclusion,
        )
        if not isinstance(processes, RemoteWorkers):
            processes = checks.whole_or_none("processes", processes, 0)
        elif not self._has_workers:
            raise ValueError("WebLoader works in this process. For processes=Workers(...), use MultiWebLoader.")
        left_open = {
            "seed": checks.is_default(seed),
            "uneven": uneven is None,
            "shuffle": may_index,
            "weights": by_size,
        }
        options = Options(
            plan=plan,
            recipe=recipe,
            mode=mode,
            converters=convert,
            stages=tuple(arguments.pipe_stage(stage) for stage in checks.as_list(multi_pipe)),
            batches=checks.whole_or_none("batches", batches, 0),
            rewind=rewind,
            partial_batches=bool(partial_batches),
            max_errors=arguments.max_errors(max_errors),
            uneven=arguments.uneven(uneven, plan, mode),
            rank=checks.whole_or_none("rank", rank, 0),
            world_size=checks.whole_or_none("world_size", world_size),
            streams=None if streams == "ranks" else checks.whole_or_none("streams", streams),
            streams_by_ranks=by_ranks,
            group=group,
            processes=processes if self._has_workers else 0,
            queue_size=checks.whole_or_none("queue_size", queue_size),
            left_open=frozenset(name for name, is_open in left_open.items() if is_open),
        )
        self._run = Run(options)
        if verbose:
            _show_log()

    def __iter__(self) -> Iterator[Any]:
        return self._run.iteration(self._check_caller)

    def __len__(self) -> int:
        return self._run.length()

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        options = self._run.options
        plan, recipe = options.plan, options.recipe
        shards = {own.name: f"<{len(own.urls):,} from {label(own.urls[0])}>" for own in plan.sources}
        fields = recipe.fields and [f"{field}{'?' * field.optional}" for field in recipe.fields]
        arguments = {
            "fields": dict(zip(recipe.names, fields, strict=True))
            if recipe.names and fields
            else " ".join(fields or ()),
            "shuffle": "shuffle" in options.left_open or plan.shuffle.setup,
            "batching": options.mode.setup,
            "batch_size": options.mode.batch_size,
            "batches": options.batches,
            "processes": options.processes,
        }
        urls = shards.get("") or "{" + ", ".join(f"{name!r}: {own}" for name, own in shards.items()) + "}"
        given = [f"{name}={value!r}" for name, value in arguments.items() if value]
        return f"{type(self).__name__}({', '.join([urls, *given, *[f'epochs={plan.passes}'] * (plan.passes != 1)])})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_run": copy.copy(self._run)}  # a copy goes its own way, with workers of its own

    @property
    def padding(self) -> int:
        """How many trailing rows of the batch just received are repeats."""
        step = self._run.loop_position.step
        return step.padding if step else 0

    @property
    def origins(self) -> list[tuple[str, str] | tuple[None, None]]:
        """The `(url, key)` of each sample in the batch just received, its padding included."""
        step = self._run.loop_position.step
        found = origins(step.outputs.names) if step else []
        if (None, None) in found:
            self._run.options.warn_once(f"{UNKNOWN_ORIGIN} origins gives (None, None) for them.")
        return found

    @property
    def sampler(self) -> Any:
        """Has `set_epoch`, where training frameworks look for it."""
        return SimpleNamespace(set_epoch=self.set_epoch)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next iteration's epoch. Naming the epoch of a loaded state keeps its position."""
        self._run.set_epoch(checks.whole("epoch", epoch, 0))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that the loop received."""
        return self._run.save()

    def load_state_dict(self, state_dict: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Go on from the list of all ranks' states, on any number of ranks, or from one rank's."""
        self._run.load(state_dict)

    def show(self, path: str | os.PathLike[str] | None = None) -> Image:
        """A contact sheet of one batch as the model gets it, but not normalised. The loader keeps its position."""
        from .showing import sheet_of

        sheet = sheet_of(self._run)
        if path is not None:
            sheet.save(path)
        return sheet

    def stats(self) -> Stats:
        """What the current or last iteration delivered and skipped, and where its time went."""
        return self._run.stats()

    def close(self) -> None:
        """End the iteration and stop the workers. Iterating again starts new ones."""
        self._run.close()

    terminate = close


class MultiWebLoader(WebLoader):
    """Batches from shards, decoded by worker processes, with exact epochs and exact resume.

    `show()` draws a batch, `state_dict()` and `load_state_dict()` save and resume, and `stats()` names the bottleneck.
    """

    _has_workers = True


def run_of(loader: WebLoader) -> Run:
    """For the trainers' adapters."""
    return loader._run


def _show_log() -> None:
    log = logging.getLogger("webloader")
    log.setLevel(min(log.getEffectiveLevel(), logging.INFO))
    if not log.hasHandlers():
        log.addHandler(logging.StreamHandler())
