"""Give a source its index, and check that against its manifest and its partners."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from ..index.store import beside, find_index
from ..storage.access import Access
from ..tar.reader import miscount
from .partners import out_of_line
from .plan import SourcePlan


def indexed(
    source: SourcePlan, manifest: str | None, access: Access, processes: int, *, raise_on_error: bool
) -> SourcePlan:
    """The source with its index and the counts from that. One that it has is kept, unless the shards have changed."""
    find = partial(find_index, access=access, last_dot=source.selection.last_dot, processes=processes)
    index = find(source.urls, source.index, beside(manifest) if manifest else None)
    partners = find(source.partners, source.partner_index, None) if source.partners else None
    if index is source.index and partners is source.partner_index:
        return source
    for error in [*(index.damage if raise_on_error else ()), *(() if partners is None else partners.damage)]:
        raise error
    damaged = {error.url for error in index.damage}
    for url, claimed, found in zip(source.urls, source.counts or (), index.counts, strict=False):
        if claimed != found and url not in damaged and source.index is None:
            raise miscount(url, claimed, found, last_dot=source.selection.last_dot)
    if partners is not None:
        theirs, numbers = partners.fingerprints()
        for number in np.sort(numbers[~np.isin(theirs, index.fingerprints()[0])])[:1, None]:
            shard = partners.shards(number)[0]
            raise out_of_line(partners.urls[shard], partners.keys(number)[0], source.urls[shard])
    return replace(source, counts=index.counts, index=index, partner_index=partners)
