"""`derive`: compute new fields for every sample, and store them as partner shards."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..batching.records import origins
from ..common import checks, waiting_for
from ..decode.collate import is_tensor
from ..device.convert import tonumpy
from ..errors import SampleError, ShardError, restated
from ..formats.writer import EncodedMembers, TarWriter, encode
from ..ranks.discovery import find_rank
from ..samples.fields import member_type, split_name
from ..samples.table import encoded
from ..sources.joins import check_derived_from, fingerprint, partner_names
from ..sources.plan import SourcePlan
from ..sources.source import Source
from ..storage.access import label, scheme
from ..storage.files import locked
from ..storage.specs import Urls
from .loaders import MultiWebLoader, run_of
from .run import Run

_REORDERING = "shuffle shardshuffle epochs batches rewind batching partial_batches uneven streams".split()
_REPORT_EVERY = 10.0  # seconds, in a log


def derive(
    urls: Urls | Source,
    out: str | os.PathLike[str],
    function: Callable[[Any], Mapping[str, Any]],
    *,
    batch_size: int,
    **options: Any,
) -> None:
    """Run `function(batch)` over all samples, and store its results so that `Source(urls, join=out)` adds them.

    It returns a dict from a field, such as "emb.npy", "txt" or "score.json", to one value for each row. Ranks share
    the shards, and a second run does only those that are missing. `options` are the loader's.
    """
    checks.function("function", function)
    if given := [name for name in _REORDERING if options.get(name)]:
        raise ValueError(f"derive reads each sample once, in stored order. Leave out {given[0]}.")
    if isinstance(urls, Mapping) or getattr(urls, "expand", None) or scheme(os.fspath(out)):
        raise ValueError("derive takes one source with no expand, and a local folder for its results.")
    rank, world_size = find_rank(*(options.pop(name, None) for name in ("rank", "world_size", "group")))
    loader = MultiWebLoader(urls, batch_size=checks.whole("batch_size", batch_size), world_size=1, **options)
    job = _Derivation(run_of(loader), Path(out).expanduser(), function)
    if not rank and not job.missing(0, 1):
        print(f"derive: {job.folder} has results for every shard. Remove it to compute them again.", file=sys.stderr)
    locks = [job.folder / f".{share}-of-{world_size}.lock" for share in range(world_size)]
    # After its own share, a rank waits for each of the others, and does what a rank that never came has left.
    for share in (*range(rank, world_size), *range(rank)):
        if job.missing(share, world_size):
            with _turn(locks[share], share):
                job.compute(job.missing(share, world_size))
    for lock in locks:
        lock.unlink(missing_ok=True)
    for error in job.unread:
        raise restated(error, "{} The other shards are done. Run derive again, or leave this one out.")


def _turn(lock: Path, share: int) -> ExitStack:
    """The lock only saves work, so a file system may do without."""
    stack = ExitStack()
    with waiting_for(lambda: f"the process that derives rank {share}'s shards"), suppress(OSError):
        stack.enter_context(locked(lock))
    return stack


class _Derivation:
    def __init__(self, run: Run, folder: Path, function: Callable[[Any], Mapping[str, Any]]) -> None:
        self._run, self.folder, self._function = run, folder, function
        (self._source,) = run.options.plan.sources
        self._paths = [folder / name for name in partner_names(self._source.urls)]
        if len(set(self._paths)) < len(self._paths):
            raise ValueError("Two of the shards have one name, so their results would too. Rename one.")
        if folder.resolve() in {Path(url).parent.resolve() for url in self._source.urls}:
            raise ValueError(f"{folder} holds the shards themselves. Give the results a folder of their own.")
        for url, path in zip(self._source.urls, self._paths, strict=True):
            check_derived_from(url, str(path))
        self.unread: list[ShardError] = []
        folder.mkdir(parents=True, exist_ok=True)

    def missing(self, share: int, shares: int) -> list[int]:
        return [shard for shard in range(share, len(self._paths), shares) if not self._paths[shard].exists()]

    def compute(self, shards: list[int]) -> None:
        """One loader reads them all, so a shard is finished when a row of a later one comes."""
        if not shards:
            return
        plan, progress = self._run.options.plan, _Progress(len(shards))
        run = self._run.alone(
            plan=replace(plan, sources=(_only(self._source, shards),)), processes=self._run.options.processes
        )
        with closing(run), closing(self._rows(run)) as rows:
            row = next(rows, None)
            for shard in shards:
                url = self._source.urls[shard]
                with TarWriter(self._paths[shard], overwrite=True) as writer:
                    comment = fingerprint(url)
                    while row and row[0] == label(url):
                        if row[2] and comment:
                            writer._comment(comment)
                            comment = None
                        if row[2]:
                            writer._add(*row[1:])
                        row = next(rows, None)
                        progress.add(samples=1)
                    self._finish(writer, label(url), run)
                progress.add(shards=1)

    def _finish(self, writer: TarWriter, url: str, run: Run) -> None:
        """A shard that was skipped may have met a passing outage, so it stays missing."""
        if lost := [error for error in run.stats().skipped if isinstance(error, ShardError) and error.url == url]:
            self.unread += lost
            writer._discard()
        with suppress(FileExistsError):  # where locks do not reach all nodes, another may have been quicker
            writer.close()

    def _rows(self, run: Run) -> Generator[tuple[str, str, EncodedMembers], None, None]:
        for batch in run.iteration(lambda **_: None):
            step = run.loop_position.step
            assert step is not None
            names, made = origins(step.outputs.names), self._function(batch)
            if not isinstance(made, Mapping) or not made or not all(isinstance(field, str) for field in made):
                raise TypeError('The function must return a dict of fields, as in {"emb.npy": embeddings}.')
            columns = {field.lower(): _column(field, values, len(names)) for field, values in made.items()}
            for row, (url, key) in enumerate(names[: len(names) - step.padding]):
                if url is None or key is None:
                    raise ValueError("derive needs each row's key, so a pipeline must keep __key__.")
                present = {field: values[row] for field, values in columns.items() if values[row] is not None}
                yield url, key, [self._member(url, key, *pair) for pair in sorted(present.items())]

    def _member(self, url: str, key: str, field: str, value: Any) -> tuple[str, bytes]:
        if split_name(encoded(f"{key}.{field}"), self._source.selection.last_dot)[0] != encoded(key):
            raise SampleError(url, key, field, "a tar's member of this key and field would read back as another key.")
        if member_type(field) is None and not isinstance(value, str | bytes):
            example = f"{field}.npy" if getattr(value, "ndim", 0) else f"{field}.json"
            raise ValueError(f"The field {field!r} needs an extension that says how it is stored, as in {example!r}.")
        try:
            return field, encode(field, value.clone() if is_tensor(value) else value)  # a view would be saved whole
        except (TypeError, ValueError) as error:
            raise SampleError(url, key, field, f"it cannot be written: {error}") from error


def _only(source: SourcePlan, shards: list[int]) -> SourcePlan:
    def own(values: Sequence[Any]) -> list[Any]:
        return [values[shard] for shard in shards]

    partners = tuple(replace(joined, urls=own(joined.urls)) for joined in source.partners)
    return replace(source, urls=own(source.urls), counts=source.counts and own(source.counts), partners=partners)


def _column(field: str, values: Any, rows: int) -> Any:
    if not (isinstance(values, list | tuple) or getattr(values, "ndim", 0) > 0) or len(values) != rows:
        raise ValueError(f"The function must give {field!r} one value for each of the batch's {rows} rows.")
    to_numpy = tonumpy(transpose=False)
    if member_type(field) == "torch":
        return values.detach().cpu() if is_tensor(values) else values
    return to_numpy(values) if is_tensor(values) else list(map(to_numpy, values))


class _Progress:
    def __init__(self, total: int) -> None:
        self._total, self._shards, self._samples = total, 0, 0
        self._started = self._shown = time.monotonic()
        self._in_terminal = sys.stderr.isatty()

    def add(self, samples: int = 0, shards: int = 0) -> None:
        self._samples, self._shards, now = self._samples + samples, self._shards + shards, time.monotonic()
        if (is_last := self._shards == self._total) or now - self._shown > (
            0.2 if self._in_terminal else _REPORT_EVERY
        ):
            self._shown, rate = now, self._samples / (now - self._started)
            line = (
                f"derive: {self._shards:,} of {self._total:,} shards, {self._samples:,} samples, {rate:,.0f} a second"
            )
            print(line, end="  \r" if self._in_terminal and not is_last else "  \n", file=sys.stderr, flush=True)
