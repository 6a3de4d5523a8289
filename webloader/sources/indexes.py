"""How many samples a source has: exactly from its index, or about from a look at its first shard."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace

from ..errors import ShardError
from ..formats.json_lines import LineWalker
from ..formats.reader import miscount
from ..formats.tar_headers import walk
from ..index.format import Index, Summary
from ..index.store import IndexStore, Parts
from ..index.tables import WholeShards
from ..samples.fields import Selection, split_name
from ..storage.access import CHUNK, PARQUET, TAR, Access, Unreadable, format_of, is_web, label, scheme
from ..storage.compression import decompressed
from ..storage.excerpts import Fetcher
from ..storage.fetch import fetch_ahead, identify
from ..storage.files import Archive, ChunkBuffer
from ..storage.specs import Urls
from .manifest import Shards
from .plan import SourcePlan

# Give a source its index, and check that against its manifest.


def check_indexed(shards: Shards, given: Urls, key: str) -> None:
    if url := _without_index(shards.urls, shards.summaries, last_dot=key == "last_dot"):
        named = shlex.quote(label(os.fspath(given))) if isinstance(given, str | os.PathLike) else "URLS"
        raise ShardError(
            label(url),
            "it is remote and has no index, which a true shuffle, Blocks and ShardDataset need. "
            f"{_how_to_index(named, url, last_dot=key == 'last_dot')} Or shuffle in a window, as with shuffle=10_000.",
        )


def _without_index(urls: Sequence[str], summaries: Mapping[str, Summary], *, last_dot: bool) -> str | None:
    """Indexing reads all of a shard, so a remote one is never indexed unasked."""
    remote = (url for url in urls if scheme(url) not in ("", "pipe") and format_of(url) != PARQUET)
    return next((url for url in remote if url not in summaries or summaries[url].last_dot != last_dot), None)


def _how_to_index(named: str, url: str, *, last_dot: bool) -> str:
    output = "indexed.json" if is_web(url) else f"{label(url).rpartition('/')[0]}/indexed.json"
    options = f"--offsets{' --key last_dot' * last_dot} -o {shlex.quote(output)}"
    return f"Run `webloader index {named} {options}`, and pass that manifest."


def why_not_indexed(sources: Sequence[SourcePlan], access: Access) -> str | None:
    for source in sources:
        urls = [*source.urls, *(url for partners in source.partners for url in partners.urls)]
        if url := _without_index(urls, source.summaries, last_dot=(last_dot := source.selection.last_dot)):
            return f"{label(url)} has no index. {_how_to_index('URLS', url, last_dot=last_dot)}"
        if url := next((url for url in urls if scheme(url) == "pipe" or _is_named_pipe(url, access)), None):
            return f"{label(url)} is a stream. Under their URLs, `webloader index --offsets` can index the shards."
    return None


def _is_named_pipe(url: str, access: Access) -> bool:
    path = os.path.join(access.folder, url)
    return not scheme(url) and os.path.exists(path) and not os.path.isfile(path)


def why_not_entered(sources: Sequence[SourcePlan], access: Access, memory: int) -> str | None:
    """Of indexed sources. Shards that cannot be entered are no obstacle if they can all be held whole."""
    found = [*(source.index for source in sources), *(own.index for source in sources for own in source.partners)]
    indexes = [index for index in found if index is not None and format_of(index.urls[0]) != PARQUET]
    if sum(index.archive_size for index in indexes) <= memory // 8:
        return None
    fetcher = Fetcher(access)
    whole = WholeShards(fetcher, memory, int)  # type: ignore[arg-type]
    for index in indexes:
        # The largest shard of each kind stands for the others.
        by_size = sorted(range(len(index.urls)), key=lambda shard: index.summaries[shard].archive_size)
        kinds = {label(index.urls[shard]).rpartition(".")[2]: shard for shard in by_size if index.counts[shard]}
        for part in Parts(index, fetcher, int).of(list(kinds.values())):  # type: ignore[arg-type]
            archive = Archive(index.urls[part.shard], None, part.head.compression)
            if obstacle := whole.obstacle(archive, part.head):
                remedy = "`webloader index` can enter what `webloader repack` writes."
                return f"{label(archive.url)} cannot be entered: {obstacle}. {remedy}"
    return None


def indexed(source: SourcePlan, access: Access, processes: int, *, raise_on_error: bool) -> SourcePlan:
    """The source with its index and the counts from that. One that it has is kept, unless the shards have changed."""
    store = IndexStore(access, last_dot=source.selection.last_dot, processes=processes)
    if source.format != PARQUET:
        index = store.find(source.urls, source.summaries, source.index, source.manifest)
    elif (index := source.index) is None:  # type: ignore[assignment]
        index = Index(source.urls, [source.summaries[url] for url in source.urls])
    partners = [store.find(own.urls, source.summaries, own.index, None) for own in source.partners]
    if index is source.index and partners == [own.index for own in source.partners]:
        return source
    for error in (error for own in (index, *partners) for error in own.damage) if raise_on_error else ():
        raise error
    for url, claimed, found in zip(source.urls, source.counts or (), index.summaries, strict=False):
        if claimed != found.samples and not found.damage and source.index is None:
            raise miscount(label(url), claimed, found.samples, last_dot=source.selection.last_dot)
    indexed_partners = tuple(replace(own, index=found) for own, found in zip(source.partners, partners, strict=True))
    return replace(source, counts=index.counts, index=index, partners=indexed_partners)


# How many samples sources have, about. A finite mix is weighed by that, so that its sources end together.

_CYCLE = 100_000  # what the weights add up to, about; as whole numbers they come out of a state as they went in
_PROBED_BYTES, _PROBED_SAMPLES = 8 * CHUNK, 20  # of a source's first shard, both at least
_PROBED_SHARDS = 8  # remote ones whose sizes stand for all
_PATIENCE = 30.0  # seconds; an estimate is not worth waiting out an outage


def sizes_of(sources: Sequence[SourcePlan], access: Access) -> list[float]:
    access = replace(access, timeout=min(access.timeout, _PATIENCE))
    return [_samples(own, access) * (own.subset[1] - own.subset[0] if own.subset else 1) for own in sources]


def weighed_by_size(sources: Sequence[SourcePlan], access: Access) -> tuple[SourcePlan, ...]:
    sizes = sizes_of(sources, access)
    weights = (max(round(size * _CYCLE / (sum(sizes) or 1)), 1) for size in sizes)
    return tuple(replace(source, weights=((0, weight),)) for source, weight in zip(sources, weights, strict=True))


def _samples(source: SourcePlan, access: Access) -> float:
    """Where nothing has counted them, an estimate from the start of the first shard and the sizes of the others."""
    if source.counts is not None:
        return sum(source.counts)
    urls = source.urls
    if not scheme(urls[0]) and not os.path.isfile(os.path.join(access.folder, urls[0])):
        return len(urls)  # a named pipe can be read only once
    samples, stored = _probe(urls[0], access, source.selection.last_dot)
    sizes = []
    for url in urls[:: -(-len(urls) // _PROBED_SHARDS) if scheme(urls[0]) else 1]:
        with suppress(Unreadable):  # the reader will report it
            sizes.append(stored if scheme(url) == "pipe" else identify(url, access, int)[0] or stored)  # type: ignore[arg-type]
    return samples / stored * sum(sizes) / len(sizes) * len(urls) if samples and sizes else len(urls)


def _probe(url: str, access: Access, last_dot: bool) -> tuple[float, int]:
    """How many samples lie in so many of the shard's first bytes, as they are stored."""
    keys: set[object] = set()
    stored = 0

    def first_bytes() -> Iterator[bytes]:
        """Up to a whole megabyte, so that the result does not depend on how the bytes arrive."""
        nonlocal stored
        with closing(fetch_ahead(url, CHUNK, access, int)) as chunks:  # type: ignore[arg-type]
            for chunk in chunks:
                while chunk:
                    piece, chunk = chunk[: CHUNK - stored % CHUNK], chunk[CHUNK - stored % CHUNK :]
                    stored += len(piece)
                    yield piece
                    if stored % CHUNK == 0 and stored >= _PROBED_BYTES and len(keys) >= _PROBED_SAMPLES:
                        return

    with suppress(Unreadable), closing(first_bytes()) as chunks:  # type: ignore[type-var]
        buffer = ChunkBuffer(decompressed(chunks)[1], 0)
        if format_of(url) == TAR:
            for _, name, *_ in walk(buffer):
                keys.add(name and split_name(name, last_dot)[0])
        else:
            for lines in LineWalker(url, buffer, Selection(None, 0), int).lines(0, CHUNK):  # type: ignore[arg-type]
                keys.update(lines.offsets.tolist())
    return len(keys - {None}), stored
