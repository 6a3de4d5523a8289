"""Give a source its index, and check that against its manifest."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..errors import ShardError
from ..index.parts import Parts
from ..index.store import IndexStore
from ..index.summary import Summary
from ..index.whole import WholeShards
from ..storage.access import Access
from ..storage.excerpts import Fetcher
from ..storage.files import Archive
from ..storage.specs import Urls
from ..storage.urls import is_web, label, scheme
from ..tar.reader import miscount
from .manifest import Shards
from .plan import SourcePlan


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
    remote = (url for url in urls if scheme(url) not in ("", "pipe"))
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
    indexes = [index for index in found if index is not None]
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
    index = store.find(source.urls, source.summaries, source.index, source.manifest)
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
