"""The shards and keys of a batch's samples, as bytes that the parent opens only if it is asked for `origins`."""

from __future__ import annotations

from collections.abc import Sequence

from ..common.codec import from_msgpack, to_msgpack
from ..decode.origins import UNKNOWN
from ..decode.sample import Name
from ..tar.table import Layout, text


def encode_names(layouts: Sequence[Layout], keys: Sequence[bytes]) -> bytes:
    numbers = {layout: number for number, layout in enumerate(dict.fromkeys(layouts))}
    shards = [(layout.url, layout.source) for layout in numbers]
    return to_msgpack((shards, list(map(numbers.__getitem__, layouts)), keys))


def decode_names(names: bytes, rows: slice = slice(None)) -> list[Name]:
    shards, numbers, keys = from_msgpack(names)
    layouts = [Layout(url, None, (), source) for url, source in shards]
    return list(zip(map(layouts.__getitem__, numbers[rows]), keys[rows], strict=True))


def origins(names: bytes) -> list[tuple[str, str] | tuple[None, None]]:
    decoded = decode_names(names) if names else []
    return [(None, None) if layout.url == UNKNOWN[0].url else (layout.url, text(key)) for layout, key in decoded]
