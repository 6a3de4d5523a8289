"""The loaders: from shards to batches, in worker processes or in this one."""

from __future__ import annotations

import logging
import os
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, Literal, Self

from . import checks, options
from .decode.members import MAX_MEMBER_SIZE, MAX_PIXELS, Codecs
from .decode.recipe import Function, Recipe, Stage
from .device.convert import tonumpy, totorch
from .device.fields import Converters
from .device.transfer import async_gpu_transfer, sync_gpu_transfer
from .engine.crew import Crew, Run, Stopped
from .engine.epoch import Epoch, Step
from .errors import LoaderError, StateError
from .habits import DataLoaderHabits
from .iterators import Guarded, with_last
from .order import state
from .order.ranks import find_rank
from .order.state import Progress
from .order.stream import Plan
from .stats import Stats, Tally
from .storage.access import DEFAULT_TIMEOUT, Access
from .storage.specs import Urls
from .tar.fields import Selection, parse_fields
from .tar.manifest import find_shards
from .trial import loader_test

__all__ = [
    "MultiWebLoader",
    "WebLoader",
    "async_gpu_transfer",
    "loader_test",
    "sync_gpu_transfer",
    "tonumpy",
    "totorch",
]

_UNBATCHED_TASK = 16  # samples; it decides the order, like a batch size
_MOST_IN_STAGES = 1 << 16  # steps that `multi_pipe` may hold before they are no longer told apart


class WebLoader(DataLoaderHabits):
    """Batches from tar shards, made in the calling process. docs/reference.md explains each argument."""

    _has_workers = False

    def __init__(
        self,
        urls: Urls,
        batches: int | None = None,
        *,
        epochs: int | None = 1,
        fields: str | Iterable[str] | None = None,
        decode: bool | str | Function = True,
        decoders: Mapping[str, str | Callable[[bytes], Any]] | None = None,
        pipeline: Stage | Sequence[Stage] | None = None,
        transforms: Function | Sequence[Function | None] | None = None,
        batch_transforms: Function | Sequence[Function | None] | None = None,
        collate: Function | None = None,
        batch_size: int | None = None,
        tensor_batches: bool = True,
        partial_batches: bool = True,
        shuffle: int = 0,
        shardshuffle: bool | None = None,
        seed: int = 0,
        converters: str | Function | Sequence[str | Function | None] | None = None,
        multi_pipe: str | Stage | Sequence[str | Stage] | None = None,
        processes: int | None = None,
        queue_size: int | None = None,
        split: bool = True,
        use_torch_mp: bool = False,
        verbose: bool = False,
        max_memory: int = 4 << 30,
        max_member_size: int = MAX_MEMBER_SIZE,
        max_pixels: int = MAX_PIXELS,
        errors: Literal["raise", "skip"] = "raise",
        max_errors: int | None = 1000,
        timeout: float | None = DEFAULT_TIMEOUT,
        rank: int | None = None,
        world_size: int | None = None,
        uneven: Literal["pad", "drop", "allow"] = "pad",
        cache_dir: str | os.PathLike[str] | None = None,
        cache_size: int = 100 << 30,
        storage_options: Mapping[str, Any] | None = None,
        allow_pickle: bool = False,
    ) -> None:
        parsed = None if fields is None else parse_fields(fields)
        batch_size = checks.whole_or_none("batch_size", batch_size)
        if batch_size is None and (collate or batch_transforms):
            raise ValueError("collate and batch_transforms work on batches. Pass a batch_size.")
        member_limit = checks.whole("max_member_size", max_member_size)
        convert = Converters(options.per_field("converters", converters, parsed), parsed, batch_size is not None)
        recipe = Recipe(
            fields=parsed,
            codecs=Codecs(
                mode=options.image_mode(decode),
                overrides=options.decoder_overrides(decoders),
                allow_pickle=allow_pickle,
                max_member_size=member_limit,
                max_pixels=checks.whole("max_pixels", max_pixels),
            ),
            decode=decode if callable(decode) else None,
            pipeline=tuple(checks.function("pipeline", stage) for stage in checks.as_list(pipeline)),
            transforms=options.per_field("transforms", transforms, parsed),
            batch_transforms=options.per_field("batch_transforms", batch_transforms, parsed),
            collate=collate and checks.function("collate", collate),
            batch_size=batch_size,
            tensor_batches=tensor_batches,
            planar=not batch_transforms and convert.channels_first(),
            skip=checks.one_of("errors", errors, ("raise", "skip")) == "skip",
        )
        access = Access(
            timeout=checks.seconds("timeout", timeout),
            storage_options=dict(storage_options or {}),
            cache_dir=None if cache_dir is None else os.path.expanduser(cache_dir),
            cache_size=checks.whole("cache_size", cache_size),
        )
        plan = Plan(
            access=access,
            selection=Selection(None if recipe.sees_everything else parsed, member_limit),
            passes=checks.whole_or_none("epochs", epochs),
            shuffle=options.shuffle_window(shuffle),
            shardshuffle=bool(shuffle if shardshuffle is None else shardshuffle),
            seed=checks.whole("seed", seed, -(1 << 63)),
            task_size=batch_size or _UNBATCHED_TASK,
            max_memory=checks.whole("max_memory", max_memory, 1 << 12),
            skip=recipe.skip,
            verbose=verbose,
            shards=find_shards(urls, access),
        )
        processes = checks.whole_or_none("processes", processes, 0)
        self._options = options.Options(
            plan=plan,
            recipe=recipe,
            converters=convert,
            stages=tuple(map(options.pipe_stage, checks.as_list(multi_pipe))),
            batches=checks.whole_or_none("batches", batches, 0),
            partial_batches=bool(partial_batches),
            max_errors=checks.whole_or_none("max_errors", max_errors, 0),
            uneven=checks.one_of("uneven", uneven, ("pad", "drop", "allow")),
            rank=checks.whole_or_none("rank", rank, 0),
            world_size=checks.whole_or_none("world_size", world_size),
            processes=processes if self._has_workers else 0,
            queue_size=checks.whole_or_none("queue_size", queue_size),
        )
        if rank is not None and world_size is not None:
            self._find_rank()
        if verbose:
            _show_log()
        self._crew: Crew | None = None
        self._iteration: weakref.ref[Guarded[Any]] | None = None
        self._next = self._progress = Progress()  # where the next iteration starts, and where the loop is
        self._named = False  # whether set_epoch() has chosen the next epoch
        self._ranks: tuple[int, int] | None = None  # for which `_progress` holds
        self._tally = Tally()
        self._padding = 0
        self._before = self._progress, 0
        # Set by a trainer that has taken the latest batch ahead: its loop is still at the one before.
        self._taken_ahead = False

    def __iter__(self) -> Iterator[Any]:
        def iterate() -> Generator[Any, None, None]:
            self._check_caller()
            self._end_iteration()
            self._iteration = this
            yield from self._iterate()

        iteration = Guarded(iterate())
        this = weakref.ref(iteration)
        return iteration

    def __len__(self) -> int:
        steps = self._options.counted_steps(*self._find_rank())
        if steps is None and (steps := self._options.batches) is None:
            raise TypeError(
                "This loader's length is unknown. Pass a manifest as urls (`webloader index` writes one), "
                "or batches=N with epochs=None."
            )
        return steps

    def __bool__(self) -> bool:
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_crew": None, "_iteration": None}

    @property
    def padding(self) -> int:
        """How many trailing rows of the batch just received are repeats."""
        return self._before[1] if self._taken_ahead else self._padding

    @property
    def sampler(self) -> Any:
        """Has `set_epoch`, where training frameworks look for it."""
        return SimpleNamespace(set_epoch=self.set_epoch)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next iteration's epoch. Naming the epoch of a loaded state keeps its position."""
        epoch = checks.whole("epoch", epoch, 0)
        if epoch != self._next.epoch:
            self._next = Progress(epoch)
        self._progress, self._named = self._next, True

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that the loop received."""
        progress = self._before[0] if self._taken_ahead else self._progress
        return state.save(progress, self._options.setup, *(self._ranks or self._find_rank()))

    def load_state_dict(self, state_dict: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Go on from this rank's state, a list of all ranks' states, or another rank's."""
        ranks = self._find_rank()
        progress = state.restore(state_dict, self._options.setup, *ranks)
        self._end_iteration()
        self._next = self._progress = progress
        self._ranks, self._named = ranks, False

    def stats(self) -> Stats:
        crew = self._crew
        return self._tally.report(crew.restarts if crew else 0, crew.size if crew else 0)

    def close(self) -> None:
        """End the iteration and stop the workers. Iterating again starts new ones."""
        if self._crew is not None:
            self._crew.close()
        self._end_iteration()

    terminate = close

    @property
    def _at_last_batch(self) -> bool:
        """Whether the latest batch taken is known to end the iteration."""
        return self._progress.finished

    @property
    def _batch_size(self) -> int | None:
        return self._options.recipe.batch_size

    def _find_rank(self) -> tuple[int, int]:
        return find_rank(self._options.rank, self._options.world_size)

    def _end_iteration(self) -> None:
        if self._iteration is not None and (iteration := self._iteration()) is not None:
            iteration.close()  # if it is running, it will find that it has been stopped

    def _start_of_epoch(self) -> tuple[Progress, tuple[int, int]]:
        start, ranks = self._next, self._find_rank()
        if start.finished and not self._named:
            start = Progress(start.epoch + 1)
        if start.step and not start.finished and ranks != self._ranks:
            raise StateError(
                f"The state was loaded for (rank, world size) {self._ranks}, but now they are {ranks}. "
                "Load it after the process group has started."
            )
        self._progress, self._next, self._named = start, Progress(start.epoch + 1), False
        self._ranks, self._tally, self._padding = ranks, Tally(), 0
        return start, ranks

    def _hire(self) -> Crew:
        if self._crew is None or self._crew.pid != os.getpid():
            self._crew = Crew(self._options.processes, self._options.queue_size, self._options.plan.access.timeout)
            weakref.finalize(self, self._crew.close)
        return self._crew

    def _iterate(self) -> Iterator[Any]:
        start, ranks = self._start_of_epoch()
        if start.finished:
            return
        crew = self._hire()
        run = crew.claim()
        steps = Guarded(Epoch(self._options, crew, run, start, *ranks, self._tally).steps())
        failure = None
        try:
            with suppress(Stopped):
                yield from self._deliver(steps, start, run)
        except Exception as error:
            failure = LoaderError(f"{type(error).__name__}: {error}")  # for the other ranks to hear
            raise
        finally:
            if crew.pid == os.getpid() and not steps.close(failure):  # a stage runs it in a thread of its own
                crew.close(run)
                steps.close(failure, wait=True)

    def _deliver(self, steps: Iterator[Step], progress: Progress, run: Run) -> Iterator[Any]:
        """Run the converters and stages. The k-th item out of them is taken for the k-th step in."""
        entered: deque[tuple[Step, bool]] = deque(maxlen=_MOST_IN_STAGES)
        stream = _entering(steps, self._options.converters, entered)
        for stage in self._options.stages:
            stream = iter(stage(stream))
        tally, asked = self._tally, time.perf_counter()
        for item in stream:
            if entered:
                step, last = entered.popleft()
                progress = Progress(progress.epoch, progress.step + 1, last, step.place)
                self._before = self._progress, self._padding
                self._progress, self._padding = progress, step.padding
                tally.samples += step.size
                tally.padded += step.padding
            tally.batches += 1
            given = time.perf_counter()
            tally.inside += given - asked
            yield item
            run.check()
            asked = time.perf_counter()
            tally.consumer += asked - given
        run.check()
        if not progress.finished:
            self._progress = progress._replace(finished=True)


class MultiWebLoader(WebLoader):
    """The same stream as `WebLoader`'s, from a reader process and `processes` decode workers."""

    _has_workers = True


def _entering(steps: Iterator[Step], convert: Converters, entered: deque[tuple[Step, bool]]) -> Iterator[Any]:
    # Looking one step ahead lets a state that is saved at the last batch know that the epoch is over.
    for step, last in with_last(steps):
        entered.append((Step(None, *step[1:]), last))
        yield convert(step.item)


def _show_log() -> None:
    log = logging.getLogger("webloader")
    log.setLevel(min(log.getEffectiveLevel(), logging.INFO))
    if not log.hasHandlers():
        log.addHandler(logging.StreamHandler())
