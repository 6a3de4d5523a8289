"""The loaders: from shards to batches, in worker processes or in this one."""

from __future__ import annotations

import logging
import os
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, Literal, Self

from . import arguments, cautions, checks
from .decode.functions import Function, Stage
from .decode.members import MAX_MEMBER_SIZE, MAX_PIXELS
from .decode.recipe import Recipe
from .delivery import Delivery, Iteration, Receipt
from .device.convert import tonumpy, totorch
from .device.fields import Converters
from .device.transfer import async_gpu_transfer, sync_gpu_transfer
from .engine.counting import check_countable, counted_length, uncounted_length, with_counted_step
from .engine.epoch import Epoch
from .engine.indexes import check_local, indexed
from .engine.messages import origins
from .engine.workers import Cancelled, WorkerGroup
from .errors import LoaderError, StateError
from .habits import DataLoaderHabits
from .iterators import Guarded
from .options import Options
from .order import formats
from .order.batching import Batching, Pack
from .order.plan import Plan, SourcePlan
from .order.positions import EpochState
from .order.ranks import find_rank, warn_if_unranked
from .order.resume import resume
from .order.source import Source
from .order.turns import Turns
from .stats import Stats, Tally
from .storage.access import DEFAULT_TIMEOUT, Access
from .storage.specs import Urls
from .trial import loader_test
from .workers.cores import default_processes

__all__ = [
    "MultiWebLoader",
    "WebLoader",
    "async_gpu_transfer",
    "loader_test",
    "sync_gpu_transfer",
    "tonumpy",
    "totorch",
]

_Entry = Function | Sequence[Function] | None  # a sequence is a chain
_Transforms = Function | Sequence[_Entry] | Mapping[str, _Entry] | None


class WebLoader(DataLoaderHabits):
    """Batches from tar shards, made in the calling process. docs/reference.md explains each argument."""

    _has_workers = False

    def __init__(
        self,
        urls: Urls | Source | Mapping[str, Urls | Source],
        batches: int | None = None,
        *,
        epochs: int | None = 1,
        select: Callable[[Any], object] | None = None,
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
        shuffle: int | Literal["all"] = 0,
        shardshuffle: bool | None = None,
        seed: int = 0,
        converters: str | Function | Sequence[Any] | Mapping[str, Any] | None = None,
        multi_pipe: str | Stage | Sequence[str | Stage] | None = None,
        processes: int | None = None,
        queue_size: int | None = None,
        split: bool = True,
        use_torch_mp: bool = False,
        verbose: bool = False,
        max_memory: int = 4 << 30,
        max_member_size: int = MAX_MEMBER_SIZE,
        max_pixels: int = MAX_PIXELS,
        errors: Literal["raise", "skip", "replace"] = "raise",
        max_errors: float | None = 1000,
        timeout: float | None = DEFAULT_TIMEOUT,
        rank: int | None = None,
        world_size: int | None = None,
        streams: int | None = None,
        group: Any = None,
        uneven: Literal["pad", "drop", "allow"] = "pad",
        cache_dir: str | os.PathLike[str] | None = None,
        cache_size: int = 100 << 30,
        storage_options: Mapping[str, Any] | None = None,
        allow_pickle: bool = False,
    ) -> None:
        parts, sources = arguments.outputs(fields), arguments.sources(urls)
        batch_size = checks.whole_or_none("batch_size", batch_size)
        batching = arguments.batching(batching, batch_size, parts.fields)
        batched, packs = bool(batch_size or batching), isinstance(batching, Pack)
        if not batched and (collate or batch_transforms):
            raise ValueError("collate and batch_transforms work on batches. Pass a batch_size.")
        if group is not None and not (hasattr(group, "rank") and hasattr(group, "size")):
            raise TypeError(f"group={group!r} must be a process group that this process belongs to.")
        for name, function in {"select": select, "map": map, "collate": collate}.items():
            if function is not None:
                checks.function(name, function)
        batch_parts, collated = arguments.PACKED if packs else parts, collate is not None
        convert = Converters(
            arguments.per_field("converters", converters, batch_parts, collated=collated), *batch_parts, batched
        )
        recipe = Recipe(
            *parts,
            codecs=arguments.codecs(decode, decoders, allow_pickle, max_member_size, max_pixels),
            decode=decode if callable(decode) else None,
            maps={name or None: tuple(f for f in (s.map, map) if f is not None) for name, s in sources.items()},
            pipeline=tuple(checks.function("pipeline", stage) for stage in checks.as_list(pipeline)),
            transforms=arguments.per_field("transforms", transforms, parts),
            batch_transforms=arguments.per_field("batch_transforms", batch_transforms, batch_parts, collated=collated),
            collate=collate,
            tensor_batches=tensor_batches,
            planar=not batch_transforms and convert.channels_first(),
            halts=checks.one_of("errors", errors, ("raise", "skip", "replace")) == "raise",
            joins=any(source.join is not None for source in sources.values()),
        )
        access = Access(
            timeout=checks.seconds("timeout", timeout),
            storage_options=dict(storage_options or {}),
            cache_dir=None if cache_dir is None else os.path.expanduser(cache_dir),
            cache_size=checks.whole("cache_size", cache_size),
        )
        one_for_one = not (recipe.pipeline or packs)
        needed = None if recipe.reshapes or (batching and not packs) else parts.fields
        plan = Plan(
            access=access,
            codecs=recipe.codecs,
            passes=checks.whole_or_none("epochs", epochs),
            shuffle=arguments.shuffle_window(shuffle),
            permutes=shuffle == "all",
            shardshuffle=bool(shuffle if shardshuffle is None else shardshuffle),
            seed=checks.whole("seed", seed, -(1 << 63)),
            batching=batching,
            max_memory=checks.whole("max_memory", max_memory, 1 << 12),
            errors="skip" if errors == "replace" and not one_for_one else errors,
            exact=one_for_one and errors != "skip",
            verbose=verbose,
            turns=Turns(1, batch_size),
            sources=arguments.source_plans(sources, select, needed, recipe.codecs.max_member_size, access),
        )
        processes = checks.whole_or_none("processes", processes, 0)
        self._options = Options(
            plan=plan,
            recipe=recipe,
            converters=convert,
            stages=tuple(arguments.pipe_stage(stage) for stage in checks.as_list(multi_pipe)),
            batches=checks.whole_or_none("batches", batches, 0),
            partial_batches=bool(partial_batches),
            errors=errors,
            max_errors=arguments.max_errors(max_errors),
            uneven=checks.one_of("uneven", uneven, ("pad", "drop", "allow")),
            rank=checks.whole_or_none("rank", rank, 0),
            world_size=checks.whole_or_none("world_size", world_size),
            streams=checks.whole_or_none("streams", streams),
            group=group,
            processes=processes if self._has_workers else 0,
            queue_size=checks.whole_or_none("queue_size", queue_size),
            manifests=tuple(arguments.manifest(source) for source in sources.values()),
        )
        if rank is not None and world_size is not None:
            self._find_rank()
        for source in plan.sources:
            check_local([*source.urls, *(source.partners or ())] if plan.permutes else ())
            if source.table:
                weakref.finalize(self, source.table.forget)
        if verbose:
            _show_log()
        self._sources = plan.sources  # with their indexes, once those are needed
        self._workers: WorkerGroup | None = None
        self._iteration: weakref.ref[Iteration] | None = None
        self._next = EpochState()  # where the next iteration starts
        self._delivery = Delivery(self._next)  # where the loop is
        self._named = False  # whether set_epoch() has chosen the next epoch
        self._ranks: tuple[int, int] | None = None  # for which those places hold
        self._tally = Tally()
        self._promised: int | None = None  # what len() said
        self._home = threading.get_ident()
        self._in_use: Receipt | None = None  # set by a trainer that has taken batches ahead of the one it works on

    def __iter__(self) -> Iterator[Any]:
        def iterate() -> Generator[Any, None, None]:
            self._check_caller()
            if (outer := self._iteration and self._iteration()) and not self._delivery.receipt.last:
                outer.displaced = True
            self._end_iteration()
            self._iteration = this
            yield from self._iterate()

        iteration = Iteration(iterate())
        this = weakref.ref(iteration)
        return iteration

    def __len__(self) -> int:
        options = self._options
        if options.plan.passes is None and options.batches is not None:
            return options.batches
        check_countable(options)
        rank, world_size = self._find_rank()
        plan = self._plan(EpochState(streams=self._next.streams), world_size)
        self._promised = counted_length(options, plan, rank, world_size)
        return uncounted_length(options) if self._promised is None else self._promised

    def __bool__(self) -> bool:
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_workers": None, "_iteration": None}

    @property
    def padding(self) -> int:
        """How many trailing rows of the batch just received are repeats."""
        step = self._receipt.step
        return step.padding if step else 0

    @property
    def origins(self) -> list[tuple[str, str]]:
        """The `(url, key)` of each sample in the batch just received, its padding included."""
        step = self._receipt.step
        return origins(step.batch.names) if step else []

    @property
    def sampler(self) -> Any:
        """Has `set_epoch`, where training frameworks look for it."""
        return SimpleNamespace(set_epoch=self.set_epoch)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next iteration's epoch. Naming the epoch of a loaded state keeps its position."""
        epoch = checks.whole("epoch", epoch, 0)
        if epoch != self._next.epoch:
            self._next = EpochState(epoch, self._next.streams)
        self._delivery, self._named = Delivery(self._next), True

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that the loop received."""
        self._delivery.warn_of_drift()
        (rank, world_size), state = self._ranks or self._find_rank(), self._receipt.state
        state = replace(state, streams=self._options.streams_for(state, world_size))
        return formats.encode(formats.Saved(self._options.setup_with(self._sources), rank, world_size, state))

    def load_state_dict(self, state_dict: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Go on from the list of all ranks' states, on any number of ranks, or from one rank's."""
        options, ranks = self._options, self._find_rank()
        setup = options.setup_with(self._indexed())
        streams = None if options.plan.one_sequence else options.streams
        state = resume(state_dict, setup, options.former_shards, *ranks, streams)
        state = with_counted_step(options, options.plan_for(state, self._sources, ranks[1]), state, *ranks)
        self._end_iteration()
        self._next, self._delivery = state, Delivery(state)
        self._ranks, self._named = ranks, False

    def stats(self) -> Stats:
        workers, names = self._workers, [source.name for source in self._sources]
        return self._tally.report(workers.restarts if workers else 0, workers.size if workers else 0, names)

    def close(self) -> None:
        """End the iteration and stop the workers. Iterating again starts new ones."""
        if self._workers is not None:
            self._workers.close()
        self._end_iteration()

    terminate = close

    @property
    def _receipt(self) -> Receipt:
        return self._in_use or self._delivery.receipt

    @property
    def _at_last_batch(self) -> bool:
        """Whether the latest batch taken is known to end the iteration."""
        return self._delivery.receipt.last or self._delivery.receipt.start.finished

    @property
    def _batch_size(self) -> int | None:
        return self._options.plan.turns.batch_size

    def _find_rank(self) -> tuple[int, int]:
        return find_rank(self._options.rank, self._options.world_size, self._options.group)

    def _plan(self, state: EpochState, world_size: int) -> Plan:
        return self._options.plan_for(state, self._indexed(), world_size)

    def _indexed(self) -> tuple[SourcePlan, ...]:
        options, plan = self._options, self._options.plan
        if plan.permutes:
            processes = default_processes() if options.processes is None else options.processes
            self._sources = tuple(
                indexed(source, manifest, plan.access, processes, halts=plan.errors == "raise")
                for source, manifest in zip(self._sources, options.manifests, strict=True)
            )
        return self._sources

    def _end_iteration(self) -> None:
        if self._iteration is not None and (iteration := self._iteration()) is not None:
            iteration.close()  # if it is running, it will find that it has been cancelled

    def _iterate(self) -> Iterator[Any]:
        start, ranks, named = self._next, self._find_rank(), self._named
        if start.finished and not named:
            start = EpochState(start.epoch + 1, start.streams)
        if start.slot is not None and ranks != self._ranks:
            raise StateError(
                f"The state was loaded for (rank, world size) {self._ranks}, but now they are {ranks}. "
                "Load it after the process group has started."
            )
        if ranks[1] == 1 and self._options.rank is self._options.world_size is self._options.group is None:
            warn_if_unranked()
        self._next, self._named, self._ranks = EpochState(start.epoch + 1, start.streams), False, ranks
        self._tally, self._delivery = tally, delivery = Tally(), Delivery(start)
        if start.finished:
            return
        plan = self._plan(start, ranks[1])
        delivery.receipt = delivery.before = Receipt(replace(start, streams=plan.turns.streams))
        cautions.before_epoch(self._options, plan, ranks[1])
        yield from self._epoch(plan, start, ranks, delivery)
        if start.maybe_finished and not tally.batches and not named and delivery.receipt.last:
            yield from self._iterate()
        elif delivery.receipt.last and not delivery.drifted and start.slot is None:
            cautions.after_epoch(self._options, tally, self._promised)

    def _epoch(self, plan: Plan, start: EpochState, ranks: tuple[int, int], delivery: Delivery) -> Iterator[Any]:
        options = self._options
        if self._workers is None or self._workers.pid != os.getpid():
            self._workers = WorkerGroup(options.processes, options.queue_size, plan.access.timeout)
            weakref.finalize(self, self._workers.close)
        workers, token = self._workers, self._workers.claim()
        epoch = Epoch(options, plan, start, ranks, workers, token, self._tally).steps()
        steps = Guarded(epoch if workers.size else cautions.in_this_process(epoch, options, self._home))
        failure = None
        try:
            with suppress(Cancelled):
                yield from delivery.items(steps, options, token, self._tally)
        except Exception as error:
            failure = LoaderError(f"{type(error).__name__}: {error}")  # for the other ranks to hear
            raise
        finally:
            if workers.pid == os.getpid() and not steps.close(failure):  # a stage runs it in a thread of its own
                workers.close(token)
                steps.close(failure, wait=True)


class MultiWebLoader(WebLoader):
    """The same stream as `WebLoader`'s, from a reader process and `processes` decode workers."""

    _has_workers = True


def _show_log() -> None:
    log = logging.getLogger("webloader")
    log.setLevel(min(log.getEffectiveLevel(), logging.INFO))
    if not log.hasHandlers():
        log.addHandler(logging.StreamHandler())
