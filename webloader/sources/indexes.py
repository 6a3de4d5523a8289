"""Give a source its index, and check that against its manifest."""

from __future__ import annotations

import os
import shlex
from dataclasses import replace

from ..errors import ShardError
from ..index.store import IndexStore
from ..storage.access import Access
from ..storage.specs import Urls
from ..storage.urls import is_web, label, scheme
from ..tar.reader import miscount
from .manifest import Shards
from .plan import SourcePlan


def check_indexed(shards: Shards, given: Urls, key: str) -> None:
    """Indexing reads all of a shard, so a remote one is never indexed unasked."""
    for url in shards.urls:
        summary = shards.summaries.get(url)
        if scheme(url) in ("", "pipe") or (summary and summary.last_dot == (key == "last_dot")):
            continue
        named = shlex.quote(label(os.fspath(given))) if isinstance(given, str | os.PathLike) else "URLS"
        output = "indexed.json" if is_web(url) else f"{label(url).rpartition('/')[0]}/indexed.json"
        raise ShardError(
            label(url),
            "it is remote and has no index, which a true shuffle, Blocks and ShardDataset need. Run `webloader index "
            f"{named} --offsets{' --key last_dot' * (key == 'last_dot')} -o {shlex.quote(output)}`, and pass that "
            "manifest. Or shuffle in a window, as with shuffle=10_000.",
        )


def indexed(source: SourcePlan, access: Access, processes: int, *, raise_on_error: bool) -> SourcePlan:
    """The source with its index and the counts from that. One that it has is kept, unless the shards have changed."""
    store = IndexStore(access, last_dot=source.selection.last_dot, processes=processes)
    index = store.find(source.urls, source.summaries, source.index, source.manifest)
    partners = [store.find(own.urls, source.summaries, own.index, None) for own in source.partners]
    if index is source.index and partners == [own.index for own in source.partners]:
        return source
    for error in [*(index.damage if raise_on_error else ()), *(error for own in partners for error in own.damage)]:
        raise error
    for url, claimed, found in zip(source.urls, source.counts or (), index.summaries, strict=False):
        if claimed != found.samples and not found.damage and source.index is None:
            raise miscount(label(url), claimed, found.samples, last_dot=source.selection.last_dot)
    indexed_partners = tuple(replace(own, index=found) for own, found in zip(source.partners, partners, strict=True))
    return replace(source, counts=index.counts, index=index, partners=indexed_partners)
